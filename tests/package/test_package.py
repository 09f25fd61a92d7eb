"""The package as a whole: its import, command line, stubs and promise of compatibility."""

import ast
import re
import sys
from pathlib import Path

import pytest

import hostline as hl
import public_api


def test_info_describes_the_machine(run_script):
    output = run_script("import runpy; runpy.run_module('hostline')", "info").stdout
    facts = dict(line.split(maxsplit=1) for line in output.splitlines())
    assert facts["hostline"] == hl.__version__
    assert facts["cpu"] == hl.device("cpu").name
    assert facts["cuda:0"].startswith(hl.device("cuda:0").name)
    assert facts["simd"] and int(facts["threads"]) >= 1


def test_info_explains_a_bad_setting(run_script):
    script = "import runpy; runpy.run_module('hostline')"
    result = run_script(script, "info", status=1, env={"HOSTLINE_THREADS": "many"})
    assert "HOSTLINE_THREADS" in result.stderr and "Traceback" not in result.stderr


def test_importing_starts_no_thread_and_loads_no_framework_or_driver(run_script):
    def child():
        import os

        threads = os.listdir("/proc/self/task")

        assert os.listdir("/proc/self/task") == threads
        lazy = {"torch", "jax", "cupy", "ml_dtypes", "cloudpickle", "asyncio"}
        assert not lazy & set(sys.modules)
        assert "libcuda" not in Path("/proc/self/maps").read_text()

    run_script(child)


def test_errors_have_the_documented_classes():
    assert issubclass(hl.Error, RuntimeError) and issubclass(hl.CallbackTimeout, hl.CallbackError)
    for error in (hl.DeviceError, hl.CallbackError, hl.SemaphoreError):
        assert issubclass(error, hl.Error)


def test_every_public_name_has_a_docstring():
    missing = [
        name for name, value in public_api.members() if public_api.lacks_docstring(name, value)
    ]
    assert missing == []


def test_the_stub_has_every_native_signature():
    def check(body, scope):
        for name, value in vars(scope).items():
            stubs = [node for node in body if getattr(node, "name", None) == name]
            if isinstance(value, type) and not name.startswith("__") and stubs:
                check(stubs[0].body, value)
            elif signatures := public_api.native_signatures(value):
                assert len(stubs) == len(signatures), f"run `make dev` to write the stub of {name}"
                for stub, signature in zip(stubs, signatures, strict=True):
                    assert public_api.parameters(stub) == public_api.parameters(signature)

    check(ast.parse(Path(hl.__file__).with_name("_core.pyi").read_text()).body, hl._core)


def test_stubtest_finds_the_same_names_in_stub_and_module(run_script, tmp_path):
    pytest.importorskip("mypy")
    script = "import os, sys, mypy.stubtest as s; os.chdir(sys.argv.pop()); sys.exit(s.main())"
    # The project's settings keep mypy from analysing torch and JAX.
    options = ["--concise", "--mypy-config-file", Path(__file__).parents[2] / "pyproject.toml"]
    output = run_script(script, "hostline._core", *options, tmp_path, status=None).stdout
    # stubtest cannot see into nanobind's functions and classes; the test above covers those.
    opaque = r"is not a function|metaclass differs|@final|@disjoint_base|__init__ is inconsistent"
    opaque += "|stub is a staticmethod"
    # Only the modules `copy` and `pickle` call these, so the stub leaves them out.
    opaque += r"|\.__(copy|deepcopy|reduce)__ is not present in stub"
    if sys.version_info < (3, 12):
        opaque += "|buffer__ is not present at runtime"
    assert "hostline._core.copy is not a function" in output
    assert [line for line in output.splitlines() if not re.search(opaque, line)] == []


def test_nothing_that_was_public_has_changed():
    """Additions pass. `make api` records them, and any break that is meant."""
    promised = public_api.SNAPSHOT.read_text().splitlines()
    present = set(public_api.describe())
    assert len(promised) > 100
    modules = tuple(f"{name}." for name in public_api.unavailable_modules())
    assert [line for line in promised if line not in present and not line.startswith(modules)] == []


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        ("def f(a, b=1, c=None, *, k=2, m=3): ...", False),
        ("def f(a, b=2, *, k=2): ...", True),
        ("def f(b, a=1, *, k=2): ...", True),
        ("def f(a, /, b=1, *, k=2): ...", True),
        ("def f(a, b=1, *, k=2, m): ...", True),
    ],
)
def test_the_snapshot_tells_a_break_from_an_addition(changed, breaks):
    old, new = ast.parse(f"def f(a, b=1, *, k=2): ...\n{changed}").body
    assert bool(set(public_api.parameters(old)) - set(public_api.parameters(new))) == breaks
