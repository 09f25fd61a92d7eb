"""Fixtures for the tests of torch.compile."""

import pytest


@pytest.fixture
def fresh_compiler():
    pytest.importorskip("torch").compiler.reset()


@pytest.fixture(params=["aot_eager", "inductor"])
def backend(request):
    return request.param
