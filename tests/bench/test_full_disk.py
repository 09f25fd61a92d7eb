"""A write that fails harms nothing that was in the file, and one line names the file."""

import contextlib
import resource
from pathlib import Path
from unittest import mock

import pytest

from hostline import bench
from hostline.bench.results import BenchmarkResult

FIRST_VERSION = Path(__file__).parent / "data" / "format1.json"


@contextlib.contextmanager
def files_of_at_most(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        # Python would cache half of the bytecode of a module that is first imported meanwhile.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def register(states):
    benchmark = bench.register(lambda state: state.exec(id)).set_name("b").set_is_cpu_only(True)
    benchmark.add_int64_axis("N", range(states))


@pytest.mark.parametrize(
    ("flag", "samples", "limit"),
    [
        ("--jsonbin", 1000, 2000),  # In the first file of samples.
        ("--jsonbin", 10, 2000),  # In the first state.
        ("--jsonbin", 10, 100_000),  # After many, once drafts are reused.
        ("--json", 10, 20_000),
        ("--csv", 10, 1000),
        ("--md", 10, 2000),
    ],
)
def test_an_earlier_result_is_put_back(run, tmp_path, capsys, flag, samples, limit):
    register(2)
    run("-q", flag, tmp_path / "out")
    before = contents(tmp_path)
    register(60)
    with pytest.raises(bench.NVBenchRuntimeError) as failure, files_of_at_most(limit):
        run("-q", flag, tmp_path / "out", samples=samples)
    assert contents(tmp_path) == before
    assert (
        capsys.readouterr().err == f"hostline bench: cannot write {tmp_path}/out: File too large\n"
    )
    assert 0 < len(failure.value.results["b"]) < 60


def test_other_outputs_go_on_and_a_new_file_keeps_what_fitted(run, tmp_path, capsys):
    register(20)
    with pytest.raises(bench.NVBenchRuntimeError, match="r.json"), files_of_at_most(20_000):
        run("--jsonbin", tmp_path / "r.json", "--csv", tmp_path / "r.csv")
    assert len((tmp_path / "r.csv").read_text().splitlines()) == 21
    assert "| 19 |" in capsys.readouterr().out
    assert set(BenchmarkResult.from_json(tmp_path / "r.json")["b"].centers(len).values()) == {10}
    assert not list(tmp_path.rglob(".*"))


def test_a_script_ends_with_one_line_and_status_2(run_script):
    def child():
        bench.register(lambda state: state.exec(id)).set_is_cpu_only(True)
        bench.run_all_benchmarks(["-q", "--profile", "--json", "/dev/full"])

    printed = run_script(child, status=2).stderr
    assert printed == "hostline bench: cannot write /dev/full: No space left on device\n"


def test_an_earlier_plot_stays(command, tmp_path):
    pytest.importorskip("matplotlib.figure")
    (path := tmp_path / "p.svg").write_text("earlier")
    with files_of_at_most(1000):
        status, _, err = command("plot", FIRST_VERSION, "-o", path, "-b", "host")
    assert (status, err) == (2, f"hostline plot: cannot write {path}: File too large\n")
    assert contents(tmp_path) == {path: b"earlier"}
