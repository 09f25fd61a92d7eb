"""Fixtures that run one suite on every back end. CUDA is a real GPU, or else the stand-in."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of its types)
import pytest
from hypothesis import HealthCheck, settings

import cuda_driver
import hostline as hl
from cuda_driver.journal import Journal
from support.call_tools import take_failures
from support.peers import Peer
from support.programs import source_of

TESTS = Path(__file__).parent
# These keep other libraries from spending more time than the tests do: on threads that spin while
# idle, and on Inductor's trial compilations and precompiled headers.
ECONOMIES = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--standin", action="store_true", help="use the stand-in driver even with a GPU"
    )
    parser.addoption(
        "--list-affected",
        metavar="FILE",
        type=Path,
        help="list there the tests that the stand-in's other choices could change",
    )


def uses_gpu(config):
    # Asking the driver would load it, and a process can load only one.
    has_gpu = any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))
    return has_gpu and not config.getoption("--standin")


def pytest_configure(config):
    # A background job ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Child processes import the same hostline, and the same helpers.
    paths = [*config.getini("pythonpath"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ.update(ECONOMIES)
    if not uses_gpu(config):
        config.pluginmanager.register(Journal(config))
        cuda_driver.use_standin()


def pytest_collection_finish():
    # Each `gc.collect` of a test would otherwise visit every object of torch and JAX.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


def pytest_report_header(config):
    cuda = "a real GPU" if uses_gpu(config) else "the stand-in driver"
    return f"hostline {hl.__version__} from {Path(hl.__file__).parent}; CUDA is {cuda}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not uses_gpu(item.config):
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("standin") and uses_gpu(item.config):
        pytest.skip("needs the stand-in driver")


@pytest.fixture(autouse=True)
def no_driver_violations(request):
    """Fails a test that misuses the driver, unless it takes `standin.violations()` itself."""
    yield
    if not uses_gpu(request.config):
        assert cuda_driver.standin.violations() == []


@pytest.fixture(params=["cpu", "cuda"], scope="session")
def device(request):
    """Each back end in turn."""
    return hl.device(request.param)


@pytest.fixture
def stream(device):
    """A new stream on each back end in turn."""
    return device.create_stream()


@pytest.fixture(autouse=True)
def no_unseen_failures():
    """Fails a test that leaves a failed call for a later one to find."""
    yield
    assert take_failures() == []


@pytest.fixture(scope="session")
def cuda():
    """The CUDA device."""
    return hl.device("cuda")


@pytest.fixture
def peers():
    """Starts a `Peer` at each call, with those variables, and kills them all after the test."""
    started = []
    yield lambda **env: started.append(Peer(**env)) or started[-1]
    for peer in started:
        peer.process.kill()
        peer.process.communicate()


@pytest.fixture(scope="session")
def run_script():
    """Runs a function or a file in a new process, and checks its exit status.

    `support.programs` says how a function becomes a program. One line may be given as a string.
    `status=None` accepts any status. `env` adds variables, and removes those given as None.
    """

    def run(script, *args, timeout=120, status=0, env=None):
        if callable(script):
            script, args = source_of(script, *args), ()
        program = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
        variables = os.environ | (env or {})
        result = subprocess.run(
            [sys.executable, "-X", "faulthandler", *program, *map(str, args)],
            capture_output=True,
            text=True,
            timeout=timeout,
            env={name: value for name, value in variables.items() if value is not None},
        )
        assert status in (None, result.returncode), (
            f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
        )
        return result

    return run
