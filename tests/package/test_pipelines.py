"""The examples that take several processes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cuda_driver as cu

EXAMPLES = Path(__file__).parents[2] / "examples"

pytest.importorskip("torch")


def test_two_ranks_under_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    if cu.standin.active:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # NCCL needs its kernels.
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    command = [*torchrun, EXAMPLES / "distributed.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    report = r"rank (\d) on \S+ has tokens (\[.*?\]) and the writes of rank (\d)"
    first, second = sorted(re.findall(report, result.stdout))
    assert (first[::2], second[::2]) == (("0", "1"), ("1", "0"))
    assert first[1] == second[1]


def test_the_video_pipeline(run_script, tmp_path):
    trace = tmp_path / "trace.json"
    result = run_script(EXAMPLES / "video_pipeline.py", "--frames=7", f"--trace={trace}")
    assert result.stdout.count("all correct") == 2
    events = json.loads(trace.read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X"]
    assert min(sum(step in name for name in names) for step in ("copy", "convert")) >= 7
