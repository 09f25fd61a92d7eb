"""A C++ extension that links the package's library shares its runtime with Python."""

import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE

EXAMPLE = Path(__file__).parents[2] / "examples/extension"
# Optimising would only make the builds slower.
DEFINITIONS = [f"hostline_DIR={hl.get_cmake_dir()}", "CMAKE_BUILD_TYPE=None"]

pytestmark = [
    pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake"),
    pytest.mark.timeout(600),
]


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def with_path(folder):
    return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


@pytest.fixture(scope="session")
def probe_folder(tmp_path_factory):
    build, folder = tmp_path_factory.mktemp("build"), tmp_path_factory.mktemp("probe")
    definitions = [f"-D{it}" for it in (*DEFINITIONS, f"Python_EXECUTABLE={sys.executable}")]
    run("cmake", "-S", Path(__file__).with_name("extension"), "-B", build, *definitions)
    run("cmake", "--build", build)
    run("cmake", "--install", build, "--prefix", folder)
    return folder


@pytest.fixture
def probe(probe_folder, monkeypatch):
    monkeypatch.syspath_prepend(probe_folder)
    return importlib.import_module("probe")


def test_the_example_is_one_stream_one_graph_and_one_trace(run_script, tmp_path):
    for module in ("nanobind", "pip", "scikit_build_core"):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    pytest.importorskip("torch")
    options = ["--no-build-isolation", "--no-deps", "--no-index", f"--target={tmp_path}"]
    settings = [f"cmake.define.{DEFINITIONS[0]}", "cmake.build-type=None"]
    options += [f"--config-settings={it}" for it in settings]
    run(sys.executable, "-m", "pip", "install", *options, EXAMPLE)
    # From the example's own folder, Python would import the package that is not built.
    script, trace = Path(shutil.copy(EXAMPLE / "decode.py", tmp_path)), tmp_path / "trace.json"
    for env, text in ({}, [1, 3, 0]), ({"CUDA_VISIBLE_DEVICES": ""}, [1, 3, 4]):
        result = run_script(script, trace, env=env)
        assert (result.stdout, result.stderr) == (f"{text}\nat exit: 1\n", "")
        spans = [it for it in json.loads(trace.read_text())["traceEvents"] if it["ph"] == "X"]
        names = [it["name"] for it in spans]
        assert all(names.count(name) >= 3 for name in ("add_bias", "pick_token", "ban_repeats"))


def test_a_failure_in_cpp_reaches_pythons_synchronize(probe, stream):
    with hl.span("decode"):
        probe.fail(stream)
    with pytest.raises(hl.CallbackError, match="probe.cpp.*thrown in C") as caught:
        stream.synchronize(PATIENCE)
    assert "decode" in str(caught.value)


def test_cpp_waits_without_the_gil_and_raises_pythons_failure(probe, device):
    stream = probe.new_stream(device)
    hl.call(lambda: 1 / 0, stream=stream, max_stall=PATIENCE)
    with pytest.raises(hl.CallbackError) as caught:
        probe.synchronize(stream)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_errors_keep_their_classes(probe):
    assert probe.read_fourth(np.arange(4, dtype=np.int32)) == 3
    with pytest.raises(IndexError, match="index 3"):
        probe.read_fourth(np.arange(3, dtype=np.int32))
    with pytest.raises(TypeError, match="float64"):
        probe.read_fourth(np.zeros(4))
    with pytest.raises(TypeError, match="to_view.*must be an array"):
        probe.read_fourth([1, 2, 3, 4])
    with pytest.raises(TypeError, match="to_stream.*must be a Stream"):
        probe.synchronize("default")


def test_a_cpp_function_runs_without_the_gil_and_can_be_fed(probe, device, stream):
    out = hl.zeros(1, "int32", device=device)
    commands = device.create_command_buffer()
    task = commands.call(probe.writer(True), out=out)
    unfed = device.create_command_buffer()
    with pytest.raises(TypeError, match="read_feed"):
        unfed.call(probe.writer(False), out=out).feed(number=1, stream=stream)
    commands.end()
    for number in 5, 6:
        task.feed(number=number, stream=stream)
        stream.execute(commands)
        stream.synchronize(PATIENCE)
        assert out.numpy().tolist() == [number]
    with pytest.raises(TypeError, match="integer"):
        task.feed(number="seven", stream=stream)
    with pytest.raises(TypeError, match="number is missing"):
        task.feed(word=7, stream=stream)
    with pytest.raises(TypeError, match="argument 0"):
        hl.call(probe.writer(True), "text", out=out, stream=stream)


@pytest.mark.parametrize("uri", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.standin)])
def test_the_first_use_of_a_gpu_in_cpp_stalls_no_python_call(run_script, probe_folder, uri):
    def program(uri):
        import probe

        # From here on, this thread gives up the GIL only where it asks to.
        sys.setswitchinterval(1000)
        stream = hl.device("cuda:0").create_stream()
        tasks = [hl.call(time.sleep, 0.01, stream=stream, max_stall=10) for _ in range(5)]
        assert probe.zeros_on(uri).numpy().tolist() == [0, 0, 0]
        probe.synchronize(stream)
        assert all(task.done() for task in tasks)

    run_script(program, uri, env=with_path(probe_folder))


def test_ctrl_c_ends_a_wait_in_cpp(run_script, probe_folder):
    def program():
        import probe

        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            probe.wait_for_one(hl.device("cpu").create_semaphore())
        except KeyboardInterrupt:
            print("interrupted")

    assert run_script(program, env=with_path(probe_folder)).stdout == "interrupted\n"


def test_the_exit_finishes_cpp_work_whose_owners_need_the_gil(run_script, probe_folder, device):
    def program(uri):
        import probe

        probe.hold_in_slow_calls(np.zeros(3), hl.device(uri).create_stream())

    for _ in range(3):
        result = run_script(program, device.uri, env=with_path(probe_folder))
        assert (result.stdout, result.stderr) == ("the last call ran\n", "")


def test_an_extension_may_be_imported_before_hostline(run_script, probe_folder, tmp_path):
    def program():
        import probe

        assert "hostline" in sys.modules
        print(probe.zeros_on("cpu").shape)

    # As in site-packages, the extension lies beside hostline's folder.
    shutil.copy(probe_folder / "probe.so", tmp_path)
    (tmp_path / "hostline").symlink_to(Path(hl.get_cmake_dir()).parents[2])
    assert run_script(program, env=with_path(tmp_path)).stdout == "(3,)\n"


def test_an_extension_of_another_release_is_refused_at_load(run_script, probe_folder, tmp_path):
    other = "9" + hl.__version__[1:]
    built = (probe_folder / "probe.so").read_bytes()
    renamed = built.replace(f"hostline_{hl.__version__}".encode(), f"hostline_{other}".encode())
    (tmp_path / "probe.so").write_bytes(renamed)
    errors = run_script("import hostline, probe", env=with_path(tmp_path), status=1).stderr
    assert "ImportError" in errors and f"{other}.install_that_release_or_rebuild" in errors


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_the_library_exports_only_the_cpp_api():
    library = Path(hl.get_cmake_dir()).parents[1] / "libhostline.so"
    names = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    assert any(name.startswith("_ZNK8hostline6Device13create_stream") for name in names)
    # Those of cxx and Rust begin otherwise. The one that is left names the release.
    others = [it for it in names if not re.match(r"_ZNK?8hostline(?!6bridge)|Py(Init|Mod)", it)]
    assert len(others) == 1 and others[0].startswith(f"hostline_{hl.__version__}")
