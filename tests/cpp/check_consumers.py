"""Builds the three kinds of C++ consumer and runs them. `make test-cpp` runs this file.

They share cargo's work with the rest of `make test`, and are built in build/cpp-tests.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HERE = ROOT / "tests/cpp"
BUILD = ROOT / "build/cpp-tests"
STANDIN = ROOT / "build/standin"
HAS_GPU = any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))
ON_STANDIN = {"LD_LIBRARY_PATH": str(STANDIN)}
ON_CUDA = {} if HAS_GPU else ON_STANDIN
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SHARED_CARGO = {"HOSTLINE_CARGO_PROFILE": "dev", "HOSTLINE_CARGO_TARGET_DIR": ROOT / "target"}

# What some of the C++ tests need in their environment, and what some must print.
VARIABLES = {"max_stall_defaults_to_the_environments": {"HOSTLINE_MAX_STALL": "0.25"}}
PRINTED = {
    "the_exit_names_the_done_callbacks_that_need_the_driver": "drops 1 done callback",
    "done_callbacks_see_the_outcome": "this is only printed",
    "the_exit_gives_a_function_that_never_returns_its_max_stall": "max_stall",
    "the_exit_gives_up_on_a_wait_that_nobody_ends": "test_exit.cpp",
}

pytestmark = pytest.mark.timeout(1800)


def run(*command, env=None, status=0, timeout=None):
    result = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


def build(source, name, env=None, **variables):
    """Returns the build folder and what CMake said."""
    folder = BUILD / name
    variables["CMAKE_CXX_COMPILER_LAUNCHER"] = shutil.which("ccache") or ""
    definitions = [f"-D{key}={value}" for key, value in variables.items()]
    # Unlike --fresh, this keeps the objects.
    (folder / "CMakeCache.txt").unlink(missing_ok=True)
    log = run("cmake", "-G", "Ninja", "-S", source, "-B", folder, *definitions, env=env)
    run("cmake", "--build", folder, env=env)
    return folder, log


def fresh(path):
    shutil.rmtree(path, ignore_errors=True)
    return path


def write_snippets():
    """Makes a test of each C++ example in the guide."""
    blocks = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)
    assert blocks
    headers = "algorithm", "cassert", "iostream", "thread", "harness.hpp"
    lines = [f"#include <{name}>" for name in headers]
    for number, block in enumerate(blocks):
        includes, _, body = block.rpartition(".h>\n\n")
        lines += [includes and includes + ".h>", f"TEST(guide_example_{number}) {{\n{body}}}\n"]
    path, text = BUILD / "snippets.cpp", "\n".join(lines)
    if not path.exists() or path.read_text() != text:
        BUILD.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def list_cases():
    pattern = r'^TEST(?:\(|_ON\("([a-z ]+)", )(\w+)\)'
    for source in [*sorted(HERE.glob("test_*.cpp")), write_snippets()]:
        for devices, name in re.findall(pattern, source.read_text(), re.MULTILINE):
            yield from ((name, device) for device in (devices or "cpu cuda").split())


@pytest.fixture(scope="module")
def sanitized():
    """The C++ tests, which use add_subdirectory."""
    return build(HERE, "subdirectory", SNIPPETS=write_snippets(), **SHARED_CARGO)[0] / "tests"


@pytest.mark.parametrize(("name", "device"), list(list_cases()))
def test_under_sanitizers(sanitized, name, device, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    drivers = {"cpu": WITHOUT_GPU, "cuda": ON_CUDA, "standin": ON_STANDIN}
    # A real driver maps memory where AddressSanitizer keeps a gap.
    env = drivers[device] | {"ASAN_OPTIONS": "protect_shadow_gap=0:allocator_may_return_null=1"}
    env |= VARIABLES.get(name, {})
    output = run(sanitized, name, device.replace("standin", "cuda"), env=env, timeout=180)
    assert PRINTED.get(name, "") in output


def test_every_test_is_run(sanitized):
    assert set(run(sanitized).split()) == {name for name, _ in list_cases()}


def check_consumer(app):
    assert run(app, env=ON_CUDA) == "42 on cuda:0\nbridge: cuda:0\n"
    assert run(app, env=WITHOUT_GPU).startswith("42 on cpu\nbridge: Device: ")
    assert not re.search("libcuda|libpython", run("ldd", app))
    # Weak symbols are inline functions that the plug-in has compiled for itself.
    exports = run("nm", "--dynamic", "--defined-only", "--demangle", app.with_name("libplugin.so"))
    assert re.findall(r"^\w+ [^WVu] (.*)", exports, re.MULTILINE) == ["report()"]


# `prefix` has had cargo build these very sources, which the consumer counts on.
@pytest.mark.usefixtures("prefix")
def test_fetch_content():
    repository = fresh(BUILD / "repository")
    git = ["git", f"--git-dir={repository}"]
    run(*git, "init", "--bare", "--initial-branch=main")
    run(*git, "-C", ROOT, f"--work-tree={ROOT}", "add", "--all")
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run(*git, f"--work-tree={ROOT}", *identity, "commit", "--message=The working tree")
    fresh(BUILD / "fetch")
    folder, _ = build(HERE / "consumer", "fetch", REPOSITORY=repository.as_uri(), **SHARED_CARGO)
    check_consumer(folder / "app")

    prefix = fresh(BUILD / "fetch-prefix")
    run("cmake", "--install", folder, "--prefix", prefix)
    assert [path.name for path in prefix.rglob("*")] == ["bin", "app"]


def install_and_move(env=None, **variables):
    folder, log = build(ROOT, "library", env, **SHARED_CARGO, **variables)
    first, moved = fresh(BUILD / "prefix"), fresh(BUILD / "moved prefix")
    run("cmake", "--install", folder, "--prefix", first)
    return first.rename(moved), log


@pytest.fixture(scope="module")
def prefix():
    return install_and_move()[0]


@pytest.fixture(scope="module")
def examples(prefix):
    # nvcc from PyPI looks for its libraries in lib64, and has them in lib.
    env = {"LIBRARY_PATH": str(Path(os.environ["CUDACXX"]).parents[1] / "lib")}
    return build(ROOT / "examples/cpp", "examples", env, CMAKE_PREFIX_PATH=prefix)[0]


def test_find_package(prefix):
    check_consumer(build(HERE / "consumer", "find", CMAKE_PREFIX_PATH=prefix)[0] / "app")
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT) not in file.read_text()


@pytest.mark.parametrize(("env", "uri"), [(WITHOUT_GPU, "cpu"), (ON_CUDA, "cuda:0")])
def test_the_tour(examples, env, uri):
    output = run(examples / "main", env=env)
    assert output.startswith(f"on {uri}, ")
    assert output.endswith("ok: the timing\n")


def test_the_graph_example_says_that_it_needs_a_gpu(examples):
    assert run(examples / "graph", env=WITHOUT_GPU, status=1).startswith("Device: ")


@pytest.mark.skipif(not HAS_GPU, reason="needs a real GPU")
def test_the_graph_example(examples):
    assert run(examples / "graph").startswith("ok: ")


# Last, as it has cargo build the runtime again.
def test_a_build_without_nvcc():
    # A machine that has a toolkit can only be told to leave it out.
    has_toolkit = shutil.which("nvcc") or Path("/usr/local/cuda").exists()
    unset = dict.fromkeys(["CUDACXX", "CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH"], "")
    prefix, log = install_and_move(unset, **({"HOSTLINE_NVCC": "OFF"} if has_toolkit else {}))
    assert "no nvcc, so building the CPU device alone" in log
    app = build(HERE / "consumer", "find", CMAKE_PREFIX_PATH=prefix)[0] / "app"
    warning, result, refusal = run(app, env=ON_STANDIN).splitlines()
    assert re.search("default device is the CPU, because .*found no nvcc", warning)
    assert result == "42 on cpu"
    assert re.match("bridge: .*found no nvcc", refusal)
