"""Fixtures for the tests of torch.compile."""

import importlib

import pytest


@pytest.fixture
def fresh_compiler():
    pytest.importorskip("torch").compiler.reset()
    # These take Inductor longer than the tests' kernels do.
    slow = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with importlib.import_module("torch._inductor.config").patch(slow):
        yield


@pytest.fixture(params=["aot_eager", "inductor"])
def backend(request):
    return request.param
