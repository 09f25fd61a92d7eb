"""The pytest plugin, loaded through its entry point in a pytest of its own."""

import importlib.metadata
import importlib.util
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from hostline.bench.results import BenchmarkResult
from support.programs import source_of

ROOT = Path(__file__).parents[2]


def sweep_suite():
    quick = {"device": "cpu", "min_time": 0, "max_time": 0}

    @pytest.mark.parametrize("n", [1, np.int8(2)])
    @pytest.mark.parametrize(
        "kind", [None, 0.5, np.float32, (3, "é"), pytest.param(object(), id="opaque")]
    )
    def test_sweep(hostline_benchmark, n, kind):
        assert len(hostline_benchmark(int, **quick).samples) == 6

    class TestSleep:
        def test_twice(self, hostline_benchmark):
            seconds = float(os.environ.get("SLEEP", 1e-4))
            hostline_benchmark(lambda: time.sleep(seconds), **quick)
            hostline_benchmark(int, **quick)
            hostline_benchmark(int, name="named", **quick)


@pytest.fixture(scope="module")
def entry_point(tmp_path_factory):
    """The environment in which pytest finds the plugin, also where hostline is not installed."""
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": None}
    if importlib.metadata.entry_points(group="pytest11", name="hostline"):
        return env
    declared = re.search(r"pytest11\]\n(.*)", (ROOT / "pyproject.toml").read_text())[1]
    (info := tmp_path_factory.mktemp("site") / "hostline-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: hostline\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[pytest11]\n" + declared.replace('"', ""))
    return env | {"PYTHONPATH": f"{info.parent}{os.pathsep}{os.environ['PYTHONPATH']}"}


@pytest.fixture(scope="module")
def run_pytest(run_script, entry_point):
    def run(folder, *flags, status=0, **env):
        script = "import os, sys, pytest; os.chdir(sys.argv.pop(1)); sys.exit(pytest.main())"
        flags = "-p", "hostline", "-p", "no:cacheprovider", "-q", *flags
        done = run_script(script, folder, *flags, status=status, env=entry_point | env)
        return done.stdout + done.stderr

    return run


def write_suite(folder, suite):
    """Writes the body of the function `suite` as the folder's test file."""
    (folder / "test_it.py").write_text(source_of(suite), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def first_run(run_pytest, tmp_path_factory):
    """The folder of a suite, the result file of a run of it, and what that run printed."""
    folder = write_suite(tmp_path_factory.mktemp("suite"), sweep_suite)
    ref = tmp_path_factory.mktemp("elsewhere") / "ref.json"
    return folder, ref, run_pytest(folder, "--hostline-json", ref)


def test_parameters_become_axes_in_a_table_and_a_result_file(first_run, command):
    _, ref, printed = first_run
    results = BenchmarkResult.from_json(ref)
    twice = [f"test_it.py::TestSleep::test_twice{end}" for end in ("", " #2", "/named")]
    assert list(results) == ["test_it.py::test_sweep", *twice]
    points = {(s.parameters["kind"], s.parameters["n"]) for s in results["test_it.py::test_sweep"]}
    assert points == {(k, n) for k in ("None", 0.5, "float32", "(3, é)", "opaque") for n in (1, 2)}
    assert results[twice[0]][0].summaries["nv/cpu_only/time/cpu/min"].value >= 1e-4
    assert re.search(r"\| +kind +\| n \| +Median +\|", printed)
    assert "13 unchanged" in command("compare", ref, ref)[1]
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bench"):
        theirs = importlib.import_module("cuda.bench.results").BenchmarkResult.from_json(ref)
        assert [len(states) for states in theirs.values()] == [10, 1, 1, 1]


def test_a_slowdown_fails_the_run_and_spares_the_reference(first_run, run_pytest):
    folder, ref, _ = first_run
    before = ref.read_bytes()
    flags = "--hostline-compare", ref, "--hostline-json", ref, "--hostline-threshold", "2000%"
    printed = run_pytest(folder, *flags, status=1, SLEEP="0.1")
    assert re.findall(r"^(?:SLOW|MISSING) \S+", printed, re.M) == [
        "SLOW test_it.py::TestSleep::test_twice:"
    ]
    assert ref.read_bytes() == before


def test_a_vanished_benchmark_fails_the_run_unless_that_is_allowed(first_run, run_pytest):
    folder, ref, _ = first_run
    flags = "--hostline-compare", ref, "--hostline-threshold=1e9", "-k", "not Sleep"
    assert run_pytest(folder, *flags, status=1).count("MISSING test_it.py::TestSleep") == 3
    assert "10 unchanged" in run_pytest(folder, *flags, "--hostline-allow-missing")


def test_functions_of_one_name_keep_their_own_rows(run_pytest, tmp_path):
    def suite():
        @pytest.fixture(params=[{}], ids=["plain-old"])
        def config(request): ...

        @pytest.mark.parametrize("fn", [np.sum, sum], ids=["numpy", "builtin"])
        @pytest.mark.parametrize("other, n", [(np.max, 1), (max, 1), (min, 2)])
        def test(hostline_benchmark, config, fn, other, n):
            hostline_benchmark(int, device="cpu", min_time=0, max_time=0)

    run_pytest(write_suite(tmp_path, suite), "--hostline-json", "r.json")
    (states,) = BenchmarkResult.from_json(tmp_path / "r.json").values()
    points = [state.parameters for state in states]
    assert len({tuple(point.values()) for point in points}) == 6
    assert {"config": "plain-old", "fn": "builtin", "other": "min", "n": 2} in points


def test_a_doubt_stays_with_its_figure_and_a_failed_test_spares_the_reference(run_pytest, tmp_path):
    def suite():
        def test(hostline_benchmark):
            hostline_benchmark(lambda: map(abs, [1]), device="cpu", min_time=0, max_time=0)
            assert "WRONG" not in os.environ

    flags = "--disable-warnings", "--hostline-json", "r.json", "--hostline-threshold=1e9"
    doubt = "The function returned an unfinished map"
    assert re.search(f"^Warn: .*{doubt}", run_pytest(write_suite(tmp_path, suite), *flags), re.M)
    before = (tmp_path / "r.json").read_bytes()
    printed = run_pytest(tmp_path, *flags, "--hostline-compare", "r.json", status=1, WRONG="1")
    assert re.search(f"had a warning in REF: .*{doubt}", printed)
    assert (tmp_path / "r.json").read_bytes() == before


def test_the_results_of_xdists_workers_are_gathered(first_run, run_pytest, tmp_path):
    pytest.importorskip("xdist")
    folder, ref, _ = first_run
    flags = "--hostline-compare", ref, "--hostline-threshold=1e9", "--hostline-json", tmp_path / "x"
    assert "13 unchanged, 0 unmatched" in run_pytest(folder, "-p", "xdist", "-n", "1", *flags)
    assert len(json.loads((tmp_path / "x").read_text())["benchmarks"]) == 4


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--hostline-compare", "absent.json", "No such file.*absent.json"),
        ("--hostline-compare", "test_it.py", "test_it.py is not JSON"),
        ("--hostline-json", ".", "is a folder"),
        ("--hostline-threshold", "-1", "-1 is negative"),
    ],
)
def test_a_bad_option_ends_the_run_before_any_test(run_pytest, tmp_path, option, value, cause):
    def suite():
        def test():
            pytest.fail("no test should run")

    printed = run_pytest(write_suite(tmp_path, suite), f"{option}={value}", status=4)
    assert re.fullmatch(f"ERROR: {option}: .*{cause}.*", printed.strip())


def test_other_runs_import_nothing_and_registered_benchmarks_do_not_leak(run_pytest, tmp_path):
    def suite():
        def test_nothing_is_imported():
            assert not {"hostline", "numpy"} & set(sys.modules)

        def run(name):
            from hostline import bench

            bench.register(lambda state: state.exec(id)).set_name(name).set_is_cpu_only(True)
            return list(bench.run_all_benchmarks(["-q", "--profile"]))

        @pytest.mark.parametrize("name", ["a", "b"])
        def test_alone(name):
            assert run(name) == [name]

        @pytest.fixture(scope="module")
        def shared():
            run("shared")

        @pytest.mark.parametrize("name", ["c", "d"])
        def test_with_a_fixtures(shared, name):
            assert run(name) == ["shared", name]

    printed = run_pytest(write_suite(tmp_path, suite))
    assert "5 passed" in printed and "hostline" not in printed


def test_the_example_of_a_gate(run_pytest, tmp_path):
    flags = "-c", os.devnull, "-k", "4000", "--hostline-json", tmp_path / "main.json"
    run_pytest(ROOT / "examples" / "benchmark_gate", *flags)
    (states,) = BenchmarkResult.from_json(tmp_path / "main.json").values()
    assert [state.parameters for state in states] == [{"scores": 4000, "k": k} for k in (1, 50)]


def test_files_of_one_name_in_two_folders_are_not_mixed_up(run_pytest, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test_speed.py").write_text(
            "def test_x(hostline_benchmark): hostline_benchmark(int, min_time=0, max_time=0)"
        )
    flags = "--import-mode=importlib", "--hostline-json=new.json"
    assert "a/test_speed.py and b/test_speed.py both have" in run_pytest(tmp_path, *flags, status=1)
    assert not (tmp_path / "new.json").exists()
