"""The GPU's benchmarks, and the tool that runs them. No typing error should spend a GPU's time."""

import importlib.util
import re
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.standin
def test_every_peer_of_a_call_gives_the_right_answer_and_no_figure(run_script):
    for peer in "cuda.core", "cupy", "jax", "torch":
        pytest.importorskip(peer)
    env = {"STANDIN_DRIVER_VERSION": "13020"}
    printed = run_script(ROOT / "benchmarks/calls_gpu.py", env=env).stdout
    assert re.search(r"spin-wait host node.* checked", printed)
    assert "skipped" not in printed and "median" not in printed


@pytest.mark.parametrize(
    ("name", "peer"),
    [("layout", "torch "), ("transfers", "cuMemcpyBatchAsync"), ("timelines", "raw events")],
)
def test_a_benchmark_runs_in_small_sizes(run_script, name, peer):
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    assert peer in run_script(ROOT / f"benchmarks/{name}_gpu.py", "--quick").stdout


@pytest.fixture
def tool(monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location("check_on_gpu", ROOT / "tools/check_on_gpu.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(module, "KIT", tmp_path / "kit")
    return module


def endings(folder):
    return [it.partition(" s  ")[2] for it in (folder / "summary.txt").read_text().splitlines()]


def test_the_parts_name_every_gpu_benchmark_and_no_missing_file(tool):
    named = set(re.findall(r"\S+\.py\b", " ".join(part.command for part in tool.PARTS.values())))
    assert [name for name in named if not (ROOT / name).exists()] == []
    assert {f"benchmarks/{path.name}" for path in ROOT.glob("benchmarks/*_gpu.py")} <= named


def test_by_default_the_most_telling_parts_come_first_within_nine_minutes(tool):
    options = tool.parse([])
    assert (options.parts[:3], options.total) == (["selftest", "calls", "gpu-tests"], 540)
    assert sum(tool.PARTS[name].limit for name in options.parts[:3]) < options.total


def test_a_part_that_hangs_or_fails_hides_no_other(tool, tmp_path):
    tool.PARTS = {
        "hangs": tool.Part("sh -c 'trap \"\" INT; echo so far; sleep 100'", 1.1),
        "fails": tool.Part("false"),
        "missing": tool.Part("no-such-program"),
        "passes": tool.Part("echo {pytest}"),
        "long": tool.Part("sh -c 'echo 3 passed; exec sleep 100'", 1, may_be_cut=True),
        "long-and-wrong": tool.Part("sh -c 'echo ..F.; exec sleep 100'", 1, may_be_cut=True),
    }
    start = time.monotonic()
    assert tool.main(["--out", str(tmp_path), "--total", "540", "--", "a  b"]) == 1
    assert time.monotonic() - start < 90
    log, summary = ((tmp_path / name).read_text() for name in ("log.txt", "summary.txt"))
    assert "\nso far\n" in log and "\na  b\n" in log and log.endswith(summary)
    assert endings(tmp_path) == [
        "FAILED: stopped at the limit of 1 s",
        "FAILED with status 1",
        "FAILED: no-such-program is not installed",
        "ok",
        "CUT SHORT: nothing had failed",
        "FAILED, and was then cut short",
    ]


def test_parts_for_which_there_is_no_time_are_named_and_do_not_fail(tool, tmp_path):
    tool.PARTS = {"late": tool.Part("false")}
    assert tool.main([f"--out={tmp_path}", "--total=5"]) == 0
    assert endings(tmp_path) == ["NOT RUN: no time left"]
