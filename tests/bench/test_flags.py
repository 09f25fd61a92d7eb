"""NVBench's command line, and `hostline bench`."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from hostline import bench
from hostline.bench import _options
from hostline.bench._benchmark import registry
from support.programs import source_of


@pytest.fixture
def seen():
    """Registers two benchmarks, and lists the states that they are called with."""
    states = []
    first = bench.register(lambda state: states.append(state.get_axis_values())).set_name("first")
    first.add_int64_power_of_two_axis("N", [3]).add_float64_axis("Q", [1])
    first.add_string_axis("Type name", ["a"]).set_is_cpu_only(True).set_timeout(1)
    bench.register(lambda state: states.append(state.get_device())).set_name("second")
    return states


def selected(*flags):
    selections = _options.select(_options.parse(flags), registry.benchmarks())
    return [selection.benchmark._settings for selection in selections]


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ("N=7", [7]),
        (" N = [ -7 ] ", [-7]),
        ("N=[3, 1,2]", [3, 1, 2]),
        ("N=[2:4]", [2, 3, 4]),
        ("N=[2:11:4]", [2, 6, 10]),
        ("N=[3:1:-1]", [3, 2, 1]),
        ("N[pow2]=[0:63:63]", [1, 2**63]),
        ("N [pow2] = 4", [16]),
        ("Q=[0.1:0.3:0.1]", [0.1, 0.2, 0.1 + 0.1 + 0.1]),
        ("Q=[0:0.8:0.5]", [0.0, 0.5, 1.0]),
        ("Q=[1:2]", [1.0, 2.0]),
        ("Type name=[I32, cuda::std::plus,a=b]", ["I32", "cuda::std::plus", "a=b"]),
    ],
)
def test_axis_syntax(seen, spec, values):
    bench.run_all_benchmarks(["-b", "first", "-a", spec])
    name = spec.split("=")[0].removesuffix(" ").removesuffix("[pow2]").strip()
    assert [(type(state[name]), state[name]) for state in seen] == [(type(v), v) for v in values]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-b first -a N=[1:9:0]", "-a N=.*stride is zero"),
        ("-b first -a Q=[1:9:0.0]", "-a Q=.*stride is zero"),
        ("-b first -a N=12abc", "-a N=12abc.*not an integer"),
        ("-b first -a Q=1.5x", "not a number"),
        ("-b first -a N=[9:1]", "never leads"),
        ("-b first -a N=[1,,2]", "missing"),
        ("-b first -a N=[1,2", "bracket"),
        ("-b first -a N", "Name=value"),
        ("-b first -a M=1", "no axis 'M'.*'N', 'Q'"),
        ("-a N=1", "benchmark 'second'.*no axis 'N'"),
        ("-b first -a Q[pow2]=1", r"does not take the flag \[pow2\]"),
        ("-b first -a N[pow2]=64", "outside 0 to 63"),
        ("-b first -a N=[0:9000000000000000000]", "-a N=.*100,000"),
        ("-b first -a Q=[0:1e308:1e-308]", "-a Q=.*100,000"),
        ("-b first -a N=[1:2000] -a Q=[1:2000]", r"N \(2,000\) x Q \(2,000\).*1,000,000"),
        ("-b third", r"-b third.*\[0\] first, \[1\] second"),
        ("-d 99", "-d 99.*no GPU 99"),
        ("--min-samples 12abc", "--min-samples 12abc"),
        ("--timeout nan", "--timeout nan.*not finite"),
        ("--batch-target-time 0", "--batch-target-time 0.*positive"),
        ("--max-angle 1", "--max-angle 1.*select 'entropy' first"),
        ("--stopping-criterion entropy --min-time 1", "--min-time 1.*select 'stdrel'"),
        ("--stopping-criterion sample-count --target-samples 0", "positive"),
        ("--min-time 1 --stopping-criterion entropy", "undo --min-time 1"),
        ("--stopping-criterion entropy --stopping-criterion stdrel", "choose it once"),
        ("--min-sample 3", "unrecognized.*--min-sample"),
        ("--json", "--json"),
        ("--jsonbin stdout", "--jsonbin stdout.*path"),
        ("--json file/out.json", "--json file/out.json"),
        ("--csv .", "--csv .*directory"),
        ("--json file --csv ./file", "same file"),
        ("--lgc fast", "--lgc fast.*base"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(seen, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("earlier results")
    with pytest.raises(bench.NVBenchRuntimeError, match=message):
        bench.run_all_benchmarks(["program", "--md", "file.md", *flags.split()])
    assert seen == []
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "file": "earlier results"
    }


def test_local_flags_beat_global_ones_which_beat_registration(seen):
    assert [settings.timeout for settings in selected()] == [1, 15]
    flags = ("--timeout", "2", "-b", "first", "-b", "1", "--timeout", "3", "-b", "second")
    assert [settings.timeout for settings in selected(*flags)] == [2, 3, 2]


def test_percentages_become_fractions_and_a_criterion_resets_its_parameters(seen):
    flags = "--max-noise 2 --throttle-threshold 50 --skip-time -1 -b 0 -b 0 --stopping-criterion"
    kept, reset = selected(*flags.split(), "stdrel")
    assert (kept.max_noise, kept.throttle_threshold, reset.max_noise) == (0.02, 0.5, 0.005)


@pytest.mark.standin
@pytest.mark.parametrize(("ids", "devices"), [("all", [0, 1]), ("1", [1]), ("[0:1]", [0, 1])])
def test_devices(seen, ids, devices):
    bench.run_all_benchmarks(["-b", "second", "-d", ids])
    assert seen == devices


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        (
            "-l",
            "## [0] first (1 configurations)\n\n### Axes\n\n* N : int64 [pow2]\n  * 3 (2^3 = 8)",
        ),
        ("-h", "--throttle-recovery-delay"),
        ("--help-axes", "[pow2]"),
        ("--version", "hostline 0."),
        ("--jsonlist-benches", '"description": "2^3 = 8"'),
        ("--jsonlist-devices", '"l2_cache_size"'),
    ],
)
def test_questions_are_answered_without_a_run(seen, capsys, flag, text):
    assert len(bench.run_all_benchmarks([flag])) == 0
    assert text in capsys.readouterr().out
    assert seen == []


def test_stdout_holds_one_output_at_most(seen, capsys, monkeypatch):
    bench.run_all_benchmarks(["-q"])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("NVBENCH_COLOR", "1")
    bench.run_all_benchmarks(["--json", "stdout", "--md", "stderr"])
    out, err = capsys.readouterr()
    assert [node["name"] for node in json.loads(out)["benchmarks"]] == ["first", "second"]
    assert "\033[1;33mWarn:" in err


def register_divide():
    def divide(state):
        n = state.get_int64("N")
        state.exec(lambda _: 1 / n)

    bench.register(divide).set_is_cpu_only(True).set_run_once(True).add_int64_axis("N", [1, 2])


def benchmark_file(runs_with):
    """A user's script. It runs its benchmark with the flags `runs_with`, unless that is None."""
    if __name__ == "__main__":
        register_divide()
        if runs_with is not None:
            bench.run_all_benchmarks(sys.argv if runs_with == "argv" else runs_with)


@pytest.mark.parametrize("runs_with", [None, "argv", []])
@pytest.mark.parametrize(("flags", "status"), [("-a N=3", 0), ("-a N=0", 1), ("-a N=x", 2)])
def test_the_bench_command_runs_a_file_once(
    command, tmp_path, monkeypatch, runs_with, flags, status
):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "b.py").write_text(source_of(benchmark_file, runs_with))
    result, out, err = command("bench", tmp_path / "b.py", *flags.split())
    assert (result, out.count("Run: "), bool(err)) == (status, int(status < 2), status > 0)


def test_the_bench_command_needs_a_file(command, tmp_path):
    assert command("bench", "--help")[0] == 0
    assert command("bench", "-q")[::2] == (
        2,
        "hostline bench: name the file first: hostline bench FILE [options]\n",
    )
    assert "is not a file" in command("bench", tmp_path / "absent.py")[2]


@pytest.mark.standin
def test_cpu_benchmarks_need_no_driver_and_a_failure_shows_in_the_status(run_script):
    def program():
        register_divide()
        bench.run_all_benchmarks(["-q"])
        assert bench.measure(int, min_time=0).device == "cpu"
        assert "libcuda" not in Path("/proc/self/maps").read_text()
        bench.register(lambda state: state.exec(print)).set_name("kernel")
        bench.run_all_benchmarks()

    result = run_script(program, status=1, env={"LD_LIBRARY_PATH": None, "HOSTLINE_STANDIN": None})
    assert result.stdout.count("Pass: CpuOnly") == 2
    assert "1 of 3 states failed" in result.stderr
    assert "set_is_cpu_only" in result.stderr


def test_registered_functions_let_go_of_their_arrays_at_exit(run_script):
    def child():
        import hostline.bench

        x = hostline.zeros(1, "int8")
        hostline.bench.register(lambda _: x)

    assert run_script(child).stderr == ""


def test_a_terminal_shows_progress_and_the_time_left():
    screen, terminal = pty.openpty()
    script = source_of(benchmark_file, ["-q"])
    subprocess.run([sys.executable, "-c", script], stderr=terminal, check=True, timeout=120)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while data := file.read(4096):
            shown += data
    assert b"[1/2] time left unknown: divide [N=1]" in shown
    assert b" left: divide [N=2]" in shown
    assert shown.endswith(b"\r\033[K\r")


@pytest.mark.standin
def test_clock_flags_act_on_the_latest_devices_and_run_nothing(run_script, mock_library):
    env = mock_library("mock_nvml.cpp", "libnvidia-ml.so.1")
    script = source_of(benchmark_file, "argv")
    flags = "-d 1 --pm 1 --lgc max -d 0 --lgc base --lgc reset"
    result = run_script(script, *flags.split(), env=env)
    calls = [line.split() for line in result.stderr.splitlines()]
    assert [call[1:] for call in calls] == [
        ["persistence", "1"],
        ["lock", "1980", "1980"],
        ["lock", str(0xFFFFFF01), str(0xFFFFFF01)],
        ["reset"],
    ]
    assert calls[0][0] == calls[1][0] != calls[2][0] == calls[3][0]
    assert "Run:" not in result.stdout
    assert "as root" in run_script(script, "--pm", "0", env=env, status=1).stderr
