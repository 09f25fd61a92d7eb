"""Installs hostline in clean environments, away from the checkout. `make test-installs` runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import wheel_tools

ROOT = Path(__file__).parents[2]
VERSIONS = os.environ["PYTHONS"].split()
DIST = ROOT / "dist"
WHEELS = sorted(DIST.glob("*.whl"))
ARM_WHEELS = [path for path in WHEELS if "aarch64" in path.name]
CORE_TESTS = [
    "devices/test_devices.py",
    "memory/test_memory.py",
    "arrays/test_dlpack.py",
    "arrays/test_stream_choice.py",
    "calls/test_gil_holder.py",
    "package/test_package.py",
    "package/test_exit.py",
    "package/test_extension.py",
    "package/test_selftest.py",
]
TENSOR_TESTS = [
    "arrays/test_frameworks.py",
    "arrays/test_meaning.py",
    "arrays/test_storage.py",
    "package/test_examples.py",
]
# The tests of calls, copies, memory and timelines, which have a case for the GPU.
GPU_TESTS = ["calls", "copies", "memory", "timelines"]
EXTRA_TESTS = ["frameworks", "arrays/test_stream_choice.py", "bench/test_commands.py"]

pytestmark = pytest.mark.timeout(3600)

SMOKE = Path(__file__).with_name("smoke.py")


@pytest.fixture
def run(tmp_path):
    """Runs a command with none of the checkout's paths, and gives its output."""

    def run(*command, cwd=tmp_path, status=0, **variables):
        hidden = ("PYTHONPATH", "CUDACXX")
        env = {name: value for name, value in os.environ.items() if name not in hidden}
        result = subprocess.run(
            command, cwd=cwd, env=env | variables, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout[-6000:] + result.stderr[-6000:]
        return result.stdout

    return run


def check_installed(run, folder):
    run(folder / "bin/python", "-W", "error", SMOKE)
    assert "threads" in run(folder / "bin/hostline", "info")


def oldest(*packages):
    """Pins each package to the oldest version that the wheel's metadata allows."""
    with zipfile.ZipFile(WHEELS[0]) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        metadata = wheel.read(name).decode()
    versions = dict(re.findall(r"^Requires-Dist: ([\w-]+).*?>=([\d.]+)", metadata, re.MULTILINE))
    return [f"{package}=={versions[package]}" for package in packages]


def install_wheel(run, version, folder, *others):
    run(wheel_tools.python_folder(version) / "bin/python", "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-index", "--no-deps", "--find-links", DIST, "hostline")
    # uv links the frameworks' gigabytes from its cache, where pip would copy them.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", folder, "--only-binary=:all:"]
    run(*uv, "hostline", *others, UV_SYSTEM_CERTS="1")
    check_installed(run, folder)
    run(*uv, "hypothesis", "pytest", "pytest-timeout", UV_SYSTEM_CERTS="1")


def run_tests(run, folder, names, *options, **variables):
    pytest = [folder / "bin/python", "-m", "pytest", "-q", "-o", "pythonpath=tests", *options]
    return run(*pytest, *(f"tests/{name}" for name in names), cwd=ROOT, **variables)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_wheel_passes_the_core_tests(run, tmp_path, version):
    pins = oldest("cloudpickle", "ml_dtypes", "numpy") if version == VERSIONS[0] else []
    install_wheel(run, version, tmp_path, *pins)
    run_tests(run, tmp_path, CORE_TESTS)


def test_the_gpu_tests_pass_on_a_cuda_12_0_driver(run, tmp_path):
    install_wheel(run, VERSIONS[-1], tmp_path)
    run_tests(
        run, tmp_path, GPU_TESTS, "--standin", "-k", "not cpu", STANDIN_DRIVER_VERSION="12000"
    )


@pytest.mark.skipif(not ARM_WHEELS, reason="no wheel was built for aarch64")
@pytest.mark.parametrize("version", VERSIONS)
def test_the_arm_wheel_passes_the_self_test_under_qemu(run, tmp_path, version):
    # The same version of Python for this machine picks the wheels, which is much quicker.
    pip = [wheel_tools.python_folder(version) / "bin/python", "-m", "pip", "install"]
    pip += ["--only-binary=:all:", "--target", tmp_path]
    pip += ["--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
    run(*pip, "--no-index", "--no-deps", "--find-links", DIST, "hostline")
    run(*pip, "cloudpickle", "ml_dtypes", "numpy")
    selftest = ["-m", "hostline", "selftest", "--device=cpu", "--timeout=300", "--json=report.json"]
    run(wheel_tools.emulated_python(version), *selftest, status=1, PYTHONPATH=str(tmp_path))
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    # A shareable semaphore needs the system call set_robust_list, which qemu-user does not have.
    (failed,) = (check for check in checks if check["status"] != "ok")
    assert failed["name"] == "sharing.semaphores" and "not implemented" in failed["note"]


def test_pip_builds_the_example_extension_with_no_rust(run, tmp_path):
    install_wheel(run, VERSIONS[-1], tmp_path, "torch")
    example = ROOT / "examples/extension"
    # With this as its compiler, any use of cargo would fail.
    run(tmp_path / "bin/pip", "install", example, RUSTC="false")
    script = shutil.copy(example / "decode.py", tmp_path)
    printed = run(ROOT / "tests/standin/run", tmp_path / "bin/python", script)
    assert printed == "[1, 3, 0]\nat exit: 1\n"


def demo_needs():
    (group,) = re.findall(r"^demo = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    return json.loads(group)


def test_the_oldest_extras_work(run, tmp_path):
    install_wheel(run, VERSIONS[-1], tmp_path, *oldest("torch", "jax", "matplotlib"))
    run_tests(run, tmp_path, EXTRA_TESTS)


def test_tensors_and_the_demo_work_with_the_oldest_torch(run, tmp_path):
    """It is older than the extra's, which is for torch.compile, and too old for the stand-in."""
    pins = [need.replace(">=", "==") for need in demo_needs()]
    install_wheel(run, VERSIONS[-1], tmp_path, *pins, *oldest("jax"))
    left_out = ["cuda", "gpu", "pinned", "streams_and_graphs", "readmes_example"]
    run_tests(run, tmp_path, TENSOR_TESTS, "-k", " and ".join(f"not {it}" for it in left_out))


def test_the_newest_frameworks_work(run, tmp_path):
    install_wheel(run, VERSIONS[-1], tmp_path, "hostline[jax,plot,torch]", *demo_needs())
    run_tests(run, tmp_path, EXTRA_TESTS + TENSOR_TESTS)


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
        libraries = [wheel.extract(name, tmp_path) for name in names if name.endswith(".so")]
    assert re.search(r"-manylinux_2_28_(x86_64|aarch64)\.whl$", path.name)
    assert all(name.startswith(("hostline/", "hostline-", "pytest_hostline/")) for name in names)
    for needed in ("LICENSE", "py.typed", "_core.pyi", "python.hpp", "hostlineConfig.cmake"):
        assert any(name.endswith(f"/{needed}") for name in names)
    assert len(libraries) == 2
    dynamic = "".join(run("readelf", "--dynamic", library) for library in libraries)
    assert "cuda" not in dynamic
    assert re.findall(r"r(?:un)?path: \[(.*)\]", dynamic) == ["$ORIGIN/lib"]


def test_the_sdist_has_the_licence_and_nothing_built():
    (path,) = DIST.glob("*.tar.gz")
    with tarfile.open(path) as sdist:
        names = [name.partition("/")[2] for name in sdist.getnames()]
    assert {"LICENSE", "Cargo.lock", "scikit-build.toml", "README.md"} <= set(names)
    assert not [name for name in names if name.endswith(".so") or name.startswith("target/")]
