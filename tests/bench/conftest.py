import os
import subprocess
from pathlib import Path

import pytest

import cuda_driver as cu
from hostline import _cli, bench
from hostline.bench._benchmark import registry


@pytest.fixture(autouse=True)
def harness(request):
    request.applymarker(pytest.mark.times_gpu)
    registry.clear()


@pytest.fixture
def run():
    """Runs what is registered on GPU 0, quickly unless the flags choose a criterion."""

    def run(*flags, samples=10):
        quick = ["--stopping-criterion", "sample-count", "--target-samples", str(samples)]
        quick = [] if "--stopping-criterion" in flags else quick
        rest = ["-d", "0", "--min-samples", "1", "--batch-target-time", "1e-4"]
        return bench.run_all_benchmarks(["program", *quick, *rest, *flags])

    return run


@pytest.fixture
def command(capsys):
    """Runs the `hostline` command here, and gives its exit status, stdout and stderr."""

    def command(*words):
        capsys.readouterr()
        try:
            status = _cli.main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def virtual_clock():
    """Has the stand-in's clock move only as kernels spend time."""
    if not cu.standin.active:
        pytest.skip("needs the stand-in driver")
    with cu.standin.virtual_time():
        yield


@pytest.fixture
def spin():
    """Queues a kernel of so many microseconds on a `Launch`, a `State` or a stream."""

    def spin(on, microseconds, device=0):
        stream = on.get_stream() if hasattr(on, "get_stream") else on
        wrapped = cu.Stream(device, handle=stream.__cuda_stream__()[1])
        cu.spin(wrapped, round(1000 * microseconds))

    return spin


@pytest.fixture(scope="session")
def mock_library(tmp_path_factory):
    """Builds one of the C++ files here as a library, and gives the environment that finds it."""

    def build(source, soname, *flags):
        folder = tmp_path_factory.mktemp("mock")
        arguments = ["-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", folder / soname, *flags]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, Path(__file__).with_name(source), *arguments], check=True)
        return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}

    return build
