"""`bench.results`, beside NVBench's own, and `bench.compare`."""

import copy
import json
import pickle
import shutil
from array import array
from pathlib import Path

import pytest

from hostline import bench
from hostline.bench import results
from hostline.bench.results import BenchmarkResult

FIRST_VERSION = Path(__file__).parent / "data" / "format1.json"
FIELDS = ("state_name", "device", "is_skipped", "samples", "frequencies", "bw")


@pytest.fixture(params=["hostline", "cuda"])
def module(request):
    """Ours, then NVBench's, which shows that the test asks for what NVBench does."""
    return pytest.importorskip(f"{request.param}.bench.results")


@pytest.fixture
def root():
    return json.loads(FIRST_VERSION.read_text())


@pytest.fixture
def saved(tmp_path):
    """Writes a document where it finds the samples of the first version's file."""
    shutil.copytree(FIRST_VERSION.parent, tmp_path, dirs_exist_ok=True)

    def save(root):
        (tmp_path / "edited.json").write_text(json.dumps(root))
        return tmp_path / "edited.json"

    return save


def described(benchmark):
    return [[getattr(state, field) for field in FIELDS] for state in benchmark]


def test_a_benchmark_is_built_as_nvbenchs_is(module, root):
    node, folder = root["benchmarks"][0], str(FIRST_VERSION.parent)
    expected = described(BenchmarkResult.from_json(FIRST_VERSION)["kernel"])
    assert described(module.SubBenchmarkResult(node, folder)) == expected
    assert described(module.SubBenchmarkResult(bench=node, json_dir=folder)) == expected
    assert results.SubBenchmarkResult(node=node)[0].samples is None


def test_a_state_is_built_as_nvbenchs_is(module):
    axes = [{"name": "N", "type": "int64", "value": "8"}, {"name": "T", "input_string": "F32"}]
    state = module.SubBenchmarkState(
        state={"name": "s", "axis_values": axes},
        axes_names={"N": "N[pow2]", "T": "T"},
        axes_values={"N": {"8": "3"}, "T": {}},
        json_dir="",
    )
    assert (state.name(), state.bw, state.center(len)) == ("N[pow2]=3 T=F32", None, None)


def test_samples_are_found_by_their_tag_and_their_counts_checked(module, root, saved, tmp_path):
    *_, times, rates = summaries = root["benchmarks"][0]["states"][0]["summaries"]
    for summary in summaries:
        summary.pop("hint", None)
    state = module.BenchmarkResult.from_json(saved(root))["kernel"][0]
    assert len(state.samples) == len(state.frequencies) == 10
    rates["data"][1]["value"] = "2"
    (tmp_path / rates["data"][0]["value"]).write_bytes(array("f", [1, 2]))
    with pytest.raises(ValueError, match="sample count .* frequency count"):
        module.BenchmarkResult.from_json(saved(root))
    times["data"][1]["value"] = "11"
    with pytest.raises(ValueError, match="json-bin/0.bin"):
        module.BenchmarkResult.from_json(saved(root))
    with pytest.raises(ValueError, match="json-bin/0.bin should hold 11 samples"):
        bench.compare(FIRST_VERSION, saved(root).replace(tmp_path / FIRST_VERSION.name))


@pytest.mark.parametrize("kept", ["ref.json", "old/out.json"])
def test_a_copy_of_a_result_is_compared_after_its_samples_are_replaced(run, tmp_path, kept):
    bench.register(lambda state: state.exec(id)).set_is_cpu_only(True)
    run("-q", "--jsonbin", out := tmp_path / "out.json", samples=10)
    (tmp_path / "old").mkdir()
    shutil.copy(out, tmp_path / kept)
    run("-q", "--jsonbin", out, samples=12)
    assert [row.status for row in bench.compare(tmp_path / kept, out, 1e9)] == ["SAME"]


def test_nvbenchs_own_file_reads_the_same_in_both():
    path = Path(pytest.importorskip("cuda.bench.scripts").__file__).with_name("test_ref.json")
    theirs = pytest.importorskip("cuda.bench.results").BenchmarkResult.from_json(path)
    ours = BenchmarkResult.from_json(path)
    assert list(ours) == list(theirs) and list(ours.devices) == list(theirs.devices)
    for name, benchmark in ours.items():
        for mine, other in zip(benchmark, theirs[name], strict=True):
            assert (mine.bw, mine.device, mine.point.keys()) == (
                other.bw,
                other.device,
                other.point.keys(),
            )
        assert len(benchmark.centers(len)) == len(benchmark)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_results_can_be_copied_and_pickled(run, clone):
    bench.register(lambda state: state.exec(id)).set_name("host").set_is_cpu_only(True)
    for original in (run("-q"), BenchmarkResult.from_json(FIRST_VERSION, metadata={"a": 1})):
        twin = clone(original)
        assert (twin.metadata, twin.devices) == (original.metadata, original.devices)
        assert twin.centers(list) == original.centers(list)
        assert clone(original["host"][0]).summaries == original["host"][0].summaries
        assert described(clone(original["host"])) == described(original["host"])
        rows = bench.compare(original, twin)
        assert (clone(rows), str(clone(rows))) == (rows, str(rows))


def test_states_that_look_alike_stay_apart(run, tmp_path, capsys):
    benchmark = bench.register(lambda state: state.exec(id)).set_name("b").set_is_cpu_only(True)
    benchmark.add_float64_axis("Q", [1, 1.000001, 1 / 3, 1 / 3])
    names = ["Q=1", "Q=1.000001", "Q=0.33333", "Q=0.33333 #2"]
    assert list(run("--json", tmp_path / "r.json")["b"].centers(len)) == names
    assert "| 1.000001 |" in capsys.readouterr().out
    # As NVBench and the first version write them.
    text = (tmp_path / "r.json").read_text().replace('string": "1.000001"', 'string": "1"')
    (tmp_path / "r.json").write_text(text)
    assert list(BenchmarkResult.from_json(tmp_path / "r.json")["b"].centers(len)) == names


def scaled(root, factor):
    for summary in root["benchmarks"][0]["states"][0]["summaries"]:
        if summary.get("hint") == "duration":
            summary["data"][0]["value"] = str(factor * float(summary["data"][0]["value"]))
    return root


def test_compare_gives_typed_rows(root, saved):
    slower = saved(scaled(root, 1.1))
    for ref in (FIRST_VERSION, str(FIRST_VERSION), BenchmarkResult.from_json(FIRST_VERSION)):
        rows = bench.compare(ref, slower)
        assert [(row.benchmark, row.status) for row in rows] == [
            *(("kernel", status) for status in ("SLOW", "SAME", "NO DATA")),
            ("host", "SAME"),
        ]
    (row,) = rows.regressions
    assert (row.state, row.statistic) == ("Device=0 N=2^1 Q=0.5 Kind=a", "GPU median")
    assert (row.change, row.new_time) == pytest.approx((0.1, 110e-6), rel=1e-3)
    assert (row.parameters["N"], rows[2].change, rows.missing) == (2, None, [])
    assert bench.compare(FIRST_VERSION, slower, threshold=11)[0].status == "SAME"
    assert bench.compare(slower, FIRST_VERSION)[0].status == "FAST"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["absent.json"], FileNotFoundError, "absent.json"),
        ([__file__], ValueError, "test_results.py is not JSON"),
        ([int], TypeError, "new is a type.*compare_functions"),
        ([FIRST_VERSION, -1], ValueError, "threshold: -1 is negative"),
        ([FIRST_VERSION, float("nan")], ValueError, "threshold"),
        ([FIRST_VERSION, "5%"], TypeError, "threshold"),
    ],
)
def test_compare_names_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        bench.compare(FIRST_VERSION, *arguments)


@pytest.mark.parametrize("how", ["absent", "skipped", "all absent"])
def test_a_vanished_benchmark_fails_on_request(command, root, saved, how):
    if how == "skipped":
        root["benchmarks"][1]["states"][0] |= {"is_skipped": True, "skip_reason": "unsupported"}
    else:
        del root["benchmarks"][how == "absent" :]
    assert "host" in bench.compare(FIRST_VERSION, saved(root)).missing
    assert command("compare", FIRST_VERSION, saved(root))[0] == (2 if how == "all absent" else 0)
    assert command("compare", FIRST_VERSION, saved(root), "--fail-on-missing")[0] == 1


@pytest.mark.parametrize(
    ("times", "reference", "wait", "status"),
    [
        ((1.05, 1.07), (1, 1.01), 0, "SLOW"),  # A quiet host.
        ((1.05, 1.07), (1, 1.01), 0.5, "NOISY"),  # Other programs wanted the core.
        ((1.3, 1.35), (1.25, 1.26), 0, "NOISY"),  # The whole host was slower.
        ((1.5, 1.6), (1, 1.2), 0, "NOISY"),  # Only the reference work found a quiet moment.
        ((1.15, 1.2), (1, 1.01), 0.5, "NOISY"),  # Unsteady work differs between processes.
        ((1.3, 1.45), (1, 1.01), 0.5, "SLOW"),  # But not by so much.
        ((1.3, 1.35), (0.8, 0.81), 0, "SLOW"),  # It was quicker.
        ((1.15, 1.151), (1.3, 2.6), 0.5, "SLOW"),  # Its speed changed, and the benchmark's did not.
        ((2.0, 2.2), (1.8, 1.9), 0.5, "SLOW"),
    ],
)
def test_what_the_host_explains_is_noise(run, times, reference, wait, status):
    def result(times, reference, wait):
        found = run("-q")
        figures = dict(
            zip(["nv/cpu_only/time/cpu/min", "nv/cpu_only/time/cpu/median"], times, strict=True)
        )
        hosts = ["host/reference/min", "host/reference/median", "host/wait", "time/cpu/p10"]
        values = (*reference, wait, times[0])
        figures |= {f"hostline/cpu_only/{tag}": it for tag, it in zip(hosts, values, strict=True)}
        for tag, value in figures.items():
            found["b"][0].summaries[tag].data["value"] = value
        return found

    bench.register(lambda state: state.exec(id)).set_name("b").set_is_cpu_only(True)
    (row,) = bench.compare(result((1, 1.06), (1, 1.01), 0), result(times, reference, wait))
    assert (row.statistic, row.status) == ("CPU min", status)


def places(node):
    """Every container of a document and key in it, but of a list only the first and the last."""
    for key in list(node) if isinstance(node, dict) else {0, len(node) - 1} if node else ():
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def test_any_field_of_the_wrong_type_is_named_or_harmless(root, saved):
    for benchmark in root["benchmarks"]:
        del benchmark["states"][1:]
        summaries = benchmark["states"][0]["summaries"]
        summaries[:-1] = [s for s in summaries if s["tag"].endswith("pu/mean")][::-1]
    refused = 0
    for node, key in list(places(root)):
        kept = node[key]
        for node[key] in (3, "x", [[]], None, float("inf")):
            path = saved(root)
            try:
                str(bench.compare(path, path))
            except ValueError as error:
                refused += 1
                assert str(error).startswith(str(path))
        node[key] = kept
    assert refused > 300


@pytest.mark.parametrize("spell", [float, str])
def test_integers_that_a_tool_has_respelled(saved, spell):
    respelled = saved(json.loads(FIRST_VERSION.read_text(), parse_int=spell))
    assert bench.compare(FIRST_VERSION, respelled) == bench.compare(FIRST_VERSION, FIRST_VERSION)


def test_a_file_past_the_limit_of_size_is_refused_unread(command, tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(3 << 30)
    status, _, err = command("compare", FIRST_VERSION, tmp_path / "huge.json")
    assert (status, err.count("\n"), "huge.json is larger than 2 GiB" in err) == (2, 1, True)


def test_a_file_that_does_not_fit_in_memory_gets_one_line(run_script, tmp_path):
    with open(tmp_path / "large.json", "wb") as file:
        file.truncate(1 << 30)

    def child(path):
        import resource
        import sys

        from hostline import _cli

        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
        sys.exit(_cli.main(["compare", path, path]))

    (line,) = run_script(child, tmp_path / "large.json", status=2).stderr.splitlines()
    assert "large.json does not fit in memory" in line


def test_text_that_the_terminal_cannot_encode_is_escaped(run_script, tmp_path):
    def child(path):
        import sys

        from hostline import _cli

        benchmark = bench.register(lambda state: state.exec(id)).set_is_cpu_only(True)
        benchmark.add_string_axis("Word", ["日本"])
        bench.run_all_benchmarks(["--list"])
        bench.run_all_benchmarks(["--profile", "--md", "stdout", "--csv", "stdout", "--json", path])
        sys.exit(_cli.main(["compare", path, path]))

    printed = run_script(child, tmp_path / "r.json", env={"PYTHONIOENCODING": "latin-1"}).stdout
    assert printed.count(r"\u65e5\u672c") == 5
