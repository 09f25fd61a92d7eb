"""Installs hostline in clean environments, away from the checkout. `make test-installs` runs it."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHONS = os.environ["PYTHONS"].split()
DIST = ROOT / "dist"
WHEELS = sorted(DIST.glob("*.whl"))
CORE_TESTS = [
    "devices/test_devices.py",
    "memory/test_memory.py",
    "arrays/test_dlpack.py",
    "arrays/test_stream_choice.py",
    "package/test_package.py",
    "package/test_exit.py",
    "package/test_selftest.py",
]

pytestmark = pytest.mark.timeout(3600)

SMOKE = """
import sys, sysconfig, ml_dtypes, numpy as np, hostline as hl
x = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3)
assert (hl.transpose(x) == x.T).all()
out = np.empty_like(x)
hl.call(lambda x: x + x, x, out=out, stream=hl.device("cpu").stream).result()
assert (out == x + x).all()
assert hl.__file__.startswith(sys.prefix)
assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command with none of the checkout's paths, and gives its output."""

    def run(*command, cwd=tmp_path, **variables):
        hidden = ("PYTHONPATH", "CUDACXX")
        env = {name: value for name, value in os.environ.items() if name not in hidden}
        result = subprocess.run(
            command, cwd=cwd, env=env | variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
        return result.stdout

    return run


def check_installed(run, folder):
    run(folder / "bin/python", "-W", "error", "-c", SMOKE)
    assert "threads" in run(folder / "bin/hostline", "info")


def oldest(*packages):
    """Pins each package to the oldest version that the wheel's metadata allows."""
    with zipfile.ZipFile(WHEELS[0]) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        metadata = wheel.read(name).decode()
    versions = dict(re.findall(r"^Requires-Dist: ([\w-]+).*?>=([\d.]+)", metadata, re.MULTILINE))
    return [f"{package}=={versions[package]}" for package in packages]


def install_wheel(run, python, folder, *others):
    run(python, "-m", "venv", folder)
    pip = [folder / "bin/pip", "install", "--only-binary=:all:"]
    run(*pip, "--no-index", "--no-deps", "--find-links", DIST, "hostline")
    run(*pip, "hostline", *others)
    check_installed(run, folder)
    run(*pip, "hypothesis", "pytest", "pytest-timeout")


def run_tests(run, folder, names):
    tests = [f"tests/{name}" for name in names]
    return run(
        folder / "bin/python", "-m", "pytest", "-q", "-o", "pythonpath=tests", *tests, cwd=ROOT
    )


@pytest.mark.parametrize("python", PYTHONS)
def test_a_wheel_passes_the_core_tests(run, tmp_path, python):
    pins = oldest("cloudpickle", "ml_dtypes", "numpy") if python == PYTHONS[0] else []
    install_wheel(run, python, tmp_path, *pins)
    run_tests(run, tmp_path, CORE_TESTS)


@pytest.mark.parametrize("source", [["{}"], ["git+file://{}"], ["--editable", "{}"]], ids=" ".join)
def test_pip_builds_from_source(run, tmp_path, source):
    clone, folder = (
        tmp_path / "a clone" if len(source[0]) < 3 else tmp_path / "clone",
        tmp_path / "env",
    )
    run("git", "clone", ROOT, clone)
    run(sys.executable, "-m", "venv", folder)
    # The wheels prove the full build. This one only has to find its tools and files.
    quick = "--config-settings=cmake.define.HOSTLINE_CARGO_PROFILE=dev"
    arguments = [argument.format(clone) for argument in source]
    run(folder / "bin/pip", "install", quick, *arguments, HOSTLINE_CUDA_ARCHITECTURES="90")
    if "--editable" in source:
        assert run(
            folder / "bin/python", "-c", "import hostline; print(hostline.__file__)"
        ).startswith(str(clone))
    else:
        check_installed(run, folder)


@pytest.mark.parametrize("path", WHEELS, ids=lambda path: path.name)
def test_a_wheel_holds_the_package_alone(run, tmp_path, path):
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        (library,) = (wheel.extract(name, tmp_path) for name in names if name.endswith(".so"))
    assert "manylinux" in path.name
    assert all(name.startswith(("hostline/", "hostline-")) for name in names)
    for needed in ("/LICENSE", "/py.typed", "/_core.pyi"):
        assert any(name.endswith(needed) for name in names)
    assert "cuda" not in run("readelf", "--dynamic", library).replace(str(tmp_path), "")
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", library)
    assert exported.split() == ["PyInit__core"]


def test_the_sdist_has_the_licence_and_nothing_built():
    (path,) = DIST.glob("*.tar.gz")
    with tarfile.open(path) as sdist:
        names = [name.partition("/")[2] for name in sdist.getnames()]
    assert {"LICENSE", "Cargo.lock", "scikit-build.toml", "README.md"} <= set(names)
    assert not [name for name in names if name.endswith(".so") or name.startswith("target/")]
