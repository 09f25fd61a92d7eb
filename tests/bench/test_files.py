"""The outputs, and reading them back."""

import csv
import importlib
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from hostline import bench
from hostline.bench._files import GrowingFile
from hostline.bench.results import BenchmarkResult

FIRST_VERSION = Path(__file__).parent / "data" / "format1.json"
AWKWARD = ["=1+1", "@SUM(A1)", 'a,"b"', "x|y", "<b>*_é_*</b>", "two\n```\nlines", "007"]


@pytest.fixture
def written(run, spin, virtual_clock, tmp_path):
    """Writes every output of a GPU benchmark and a CPU-only one, into a folder of that name."""

    def write(name, slowdown=1.0):
        def kernel(state):
            n, jitter = state.get_int64("N") // 8, itertools.cycle([0, 0.1])
            if n == 8:
                return state.skip("unsupported")
            state.add_element_count(n, "Items")
            state.add_global_memory_reads(1024 * n, "Size")
            state.exec(lambda launch: spin(launch, 50 * n * slowdown + next(jitter)))

        gpu = bench.register(kernel).add_int64_power_of_two_axis("N", [4, 5, 6])
        gpu.add_float64_axis("Q", [1.0])
        bench.register(lambda state: state.exec(id)).set_name("host").set_is_cpu_only(True)
        out = tmp_path / name / "out"
        run("--jsonbin", f"{out}.json", "--csv", f"{out}.csv", "--md", f"{out}.md", samples=60)
        return out.with_suffix(".json")

    return write


@pytest.fixture
def nvbench_tool(monkeypatch, capsys):
    """Runs one of NVBench's own commands, and gives its status and output."""
    pytest.importorskip("cuda.bench.results")

    def run_tool(module, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        status = importlib.import_module(f"cuda.bench.scripts.{module}").main()
        return status or 0, capsys.readouterr().out

    return run_tool


def test_json_has_nvbenchs_layout(written):
    root = json.loads(written("a").read_text())
    assert root["meta"]["version"]["json"]["string"] == "1.0.0"
    assert root["meta"]["version"]["hostline"]["format"] == 1
    assert len(root["devices"][0]) == 19
    assert root["devices"][0]["ecc_state"] is True
    kernel, host = root["benchmarks"]
    assert kernel["axes"][0]["values"][0] == {
        "input_string": "4",
        "description": "2^4 = 16",
        "value": 16,
    }
    assert kernel["states"][0]["name"] == "Device=0 N=2^4 Q=1"
    assert kernel["states"][0]["axis_values"] == [
        {"name": "N", "type": "int64", "value": "16"},
        {"name": "Q", "type": "float64", "value": "1"},
    ]
    assert [state.get("skip_reason") for state in kernel["states"]] == [None, None, "unsupported"]
    assert (host["devices"], host["axes"], host["states"][0]["axis_values"]) == ([], [], [])


def test_csv_and_markdown_have_nvbenchs_columns(written):
    path = written("a")
    header, *rows = csv.reader(path.with_suffix(".csv").read_text().splitlines())
    assert ",".join(header) == (
        "Benchmark,Device,Device Name,N (pow2),N,Q,Skipped,Items,Size (bytes),Samples,"
        "CPU Time (sec),Noise,GPU Time (sec),Noise,Elem/s (elem/sec),GlobalMem BW (bytes/sec),"
        "BWUtil,Samples,Batch GPU (sec),Samples,CPU Time (sec),Noise"
    )
    assert {len(row) for row in rows} == {len(header)}
    assert rows[1][3:10] == ["2^5", "32", "1.0", "No", "4", "4096", "60"]
    assert rows[2][6] == "Yes"
    text = path.with_suffix(".md").read_text()
    assert text.index("# Devices") < text.index("# Log") < text.index("# Benchmark Results")
    cells = [cell.strip() for cell in text.split("| 2^5 = 32 |")[1].split("|")]
    assert cells[:4] == ["1", "4", "4.000 KiB", "60x"]
    assert (cells[6][:4], cells[6][-3:], cells[7]) == ("200.", " us", "0.03%")
    assert "2^6 = 64" not in text


def test_nvbenchs_reader_and_ours_agree(written):
    path = written("a")
    theirs = pytest.importorskip("cuda.bench.results").BenchmarkResult.from_json(path)
    ours = BenchmarkResult.from_json(path)
    assert ours["kernel"].centers(max) == theirs["kernel"].centers(max)
    assert ours["kernel"].centers(max)["N[pow2]=5 Q=1"] == pytest.approx(200e-6, rel=0.01)
    assert ours["host"].centers(len) == {"": 60}
    assert ours["kernel"][0].center_with_frequencies(lambda t, f: len(t) + len(f)) == 120
    for mine, other in zip(ours["kernel"], theirs["kernel"], strict=True):
        assert (mine.frequencies, mine.bw, mine.point) == (other.frequencies, other.bw, other.point)
        assert {tag: s.data for tag, s in mine.summaries.items()} == {
            tag: s.data for tag, s in other.summaries.items()
        }


def test_nvbenchs_tools_accept_the_files(written, nvbench_tool):
    ref, new = written("ref"), written("new", slowdown=1.1)
    status, summary = nvbench_tool("nvbench_json_summary", ref)
    assert status == 0
    tables = ref.with_suffix(".md").read_text().split("# Benchmark Results")[1]
    assert summary.split("# Benchmark Results")[1].split() == tables.split()
    for tool, expected in (("nvbench_compare", 2), ("nvbench_compare_robust", 0)):
        status, report = nvbench_tool(tool, "--no-color", ref, new)
        assert (status, report.count("SLOW"), "WARNING" in report) == (expected, 2, False)


def test_users_text_stays_text(run, tmp_path):
    def benchmark(state):
        state.add_summary("+note", state.get_string("-axis"))

    bench.register(benchmark).set_name("=name").set_is_cpu_only(True).add_string_axis(
        "-axis", AWKWARD
    )
    run("--csv", tmp_path / "c", "--json", tmp_path / "j", "--md", tmp_path / "m")
    with open(tmp_path / "c", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert (header[3], header[5], rows[0][0]) == ("'-axis", "'+note", "'=name")
    assert [row[3] for row in rows] == ["'=1+1", "'@SUM(A1)", *AWKWARD[2:]]
    states = BenchmarkResult.from_json(tmp_path / "j")["=name"]
    assert [state.parameters["-axis"] for state in states] == AWKWARD
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    tokens = parser.parse((tmp_path / "m").read_text(encoding="utf-8"))
    cells = [b.children for a, b in itertools.pairwise(tokens) if a.type == "td_open"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[::2]] == [
        [("text", text.replace("\n", "\\n"))] for text in AWKWARD
    ]


def test_a_crash_loses_only_the_state_that_was_running(run_script, tmp_path):
    def child(folder):
        def crashes(state):
            if state.get_int64("N") == 40:
                os.kill(os.getpid(), signal.SIGKILL)
            state.exec(id)

        bench.register(crashes).set_is_cpu_only(True).add_int64_axis("N", range(50))
        os.chdir(folder)
        bench.run_all_benchmarks(["--profile", "--jsonbin", "j", "--csv", "c", "--md", "m"])

    run_script(child, tmp_path, status=-signal.SIGKILL)
    assert (
        list(BenchmarkResult.from_json(tmp_path / "j")["crashes"].centers(len).values()) == [1] * 40
    )
    assert len((tmp_path / "c").read_text().splitlines()) == 41
    assert "| 39 |" in (tmp_path / "m").read_text()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_growing_file_is_whole_after_every_step(tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", lambda *_: os.stat(tmp_path / "no links here"))
    real, link, body = tmp_path / "real", tmp_path / "link", ""
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    file = GrowingFile(link)
    for step in range(30):
        if step == 20:
            file.restart()
            body = ""
        text, closing = f"é{step}" * 4000, "]" * (30 - step)
        file.append(text, closing)
        body += text
        assert link.read_text(encoding="utf-8") == body + closing
    file.close()
    assert sorted(tmp_path.iterdir()) == [link, real]
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600


def test_a_file_of_the_first_version_still_reads():
    results = BenchmarkResult.from_json(FIRST_VERSION)
    assert list(results) == ["kernel", "host"]
    first, _, skipped = results["kernel"]
    assert first.parameters == {"N": 2, "Q": 0.5, "Kind": "a"}
    assert first.summaries["nv/cold/time/gpu/median"].value == pytest.approx(100e-6, rel=1e-3)
    assert list(first.samples) == pytest.approx([100e-6] * 10, rel=1e-3)
    assert list(first.frequencies) == pytest.approx([1.98e9] * 10, rel=1e-3)
    assert skipped.skip_reason == "unsupported"
    assert results["host"][0].summaries["nv/cpu_only/sample_size"].value == 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(command, tmp_path, encoding):
    (tmp_path / "w.json").write_text(FIRST_VERSION.read_text(), encoding, newline="\r\n")
    clean = command("compare", FIRST_VERSION, FIRST_VERSION)
    assert command("compare", FIRST_VERSION, tmp_path / "w.json") == clean
    assert clean[0] == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "is cut short"),
        (lambda data: data[:-3], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"Benchmark,Device\n", "is not JSON"),
        (lambda data: b"\x89PNG\r\n", "is not JSON"),
        (lambda data: b"[" * 100_000, "is not JSON"),
        (lambda data: b"[1]", "no list of benchmarks"),
        (
            lambda data: b'{"benchmarks": [{"name": "BM_sort", "real_time": 1}]}',
            "'states' is missing",
        ),
        (lambda data: data.replace(b'"format": 1', b'"format": 2'), "format 2.*upgrade hostline"),
        (lambda data: data.replace(b'"value": "10"', b'"value": "ten"'), "'ten'"),
    ],
)
def test_a_damaged_or_foreign_file_gets_its_cause_named(tmp_path, damage, cause):
    (tmp_path / "bad.json").write_bytes(damage(FIRST_VERSION.read_bytes()))
    with pytest.raises(ValueError, match=f"bad.json .*{cause}"):
        BenchmarkResult.from_json(tmp_path / "bad.json")


def test_samples_may_be_absent_but_not_truncated(tmp_path):
    shutil.copytree(FIRST_VERSION.parent, tmp_path, dirs_exist_ok=True)
    samples = tmp_path / "format1.json-bin" / "0.bin"
    samples.write_bytes(samples.read_bytes()[:-4])
    with pytest.raises(ValueError, match="0.bin should hold 10 samples"):
        BenchmarkResult.from_json(tmp_path / "format1.json")
    samples.unlink()
    assert BenchmarkResult.from_json(tmp_path / "format1.json")["kernel"][0].samples is None
