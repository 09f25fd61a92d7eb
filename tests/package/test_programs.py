"""Runs the quick start, the soak and the benchmarks of calls, each of which checks itself."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("env", [{}, {"LD_LIBRARY_PATH": None, "CUDA_VISIBLE_DEVICES": ""}])
def test_quickstart(run_script, env):
    assert run_script(ROOT / "examples/quickstart.py", env=env).stdout == "[1 0]\n"


def test_soak(run_script):
    counts = run_script(ROOT / "tests/soak.py", "--seconds", 5, timeout=250).stdout
    assert re.search(r"'successes': [1-9]", counts) and re.search(r"'good signals': [1-9]", counts)


def test_cpu_benchmark(run_script):
    pytest.importorskip("jax")
    assert "jax.pure_callback" in run_script(ROOT / "benchmarks/calls.py", "--quick").stdout


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torch_benchmark(run_script, device):
    pytest.importorskip("torch")
    script = ROOT / "benchmarks/torch_callback.py"
    printed = run_script(script, "--quick", "--device", device, timeout=280).stdout
    assert "custom_op" in printed


@pytest.mark.parametrize(("device", "lines"), [("cpu", 7), ("cuda", 1)])
def test_host_layers_benchmark(run_script, tmp_path, device, lines):
    pytest.importorskip("torch"), pytest.importorskip("transformers", minversion="5")
    options = ["--quick", "--device", device, "--folder", tmp_path]
    printed = run_script(ROOT / "benchmarks/host_layers.py", *options, timeout=280).stdout
    assert printed.count("checked") == lines


def test_steps_benchmark(run_script, device):
    printed = run_script(ROOT / "benchmarks/steps.py", "--quick", "--device", device).stdout
    assert all(name in printed for name in ("a skipped call", "live rows", "feed"))
