"""How states are measured. The stand-in's virtual clock makes the times exact."""

import itertools
import json
import statistics
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from hostline import bench
from support.call_tools import eventually

# What a few readings of the virtual clock cost.
TICKS = 0.2e-6


@pytest.fixture
def measured(run):
    """Runs one state with this launcher, and gives its figures by tag."""

    def measured(launcher, *flags, samples=10, setup=None, **how):
        def benchmark(state):
            if setup:
                setup(state)
            state.exec(launcher, **how)

        bench.register(benchmark)
        (state,) = run(*flags, samples=samples)["benchmark"]
        return {tag.removeprefix("nv/"): s.value for tag, s in state.summaries.items()}

    return measured


def test_cold_and_batch_times_and_rates(measured, spin, virtual_clock, capsys):
    def declare(state):
        state.add_element_count(1000)
        state.add_global_memory_reads(3000)
        state.add_global_memory_writes(1000)

    figures = measured(
        lambda launch: spin(launch, 20), "--batch-target-time", "1e-3", setup=declare
    )
    mean = figures["cold/time/gpu/mean"]
    assert mean == pytest.approx(20e-6, abs=TICKS)
    assert figures["batch/time/gpu/mean"] == pytest.approx(20e-6, abs=TICKS)
    assert figures["cold/sample_size"] == 10
    assert 50 <= figures["batch/sample_size"] <= 54
    assert figures["cold/bw/item_rate"] == 1000 / mean
    assert figures["cold/bw/global/bytes_per_second"] == 4000 / mean
    assert figures["cold/bw/global/utilization"] == 4000 / mean / (2 * 2619e6 * 5120 / 8)
    assert figures["cold/sm_clock_rate/mean"] == pytest.approx(1.98e9, rel=1e-3)
    assert "Warn" not in capsys.readouterr().out


def test_statistics_agree_with_pythons(measured, spin, virtual_clock):
    lengths = [900, 30, 10, 80, 20, 50, 40, 70]
    remaining = iter(lengths)
    figures = measured(lambda launch: spin(launch, next(remaining)), samples=7, batched=False)
    times = [1e-6 * length for length in lengths[1:]]
    expected = {
        "mean": statistics.mean(times),
        "stdev/absolute": statistics.stdev(times),
        **{"min": 10e-6, "q1": 30e-6, "median": 40e-6, "q3": 70e-6, "max": 80e-6},
        "iqr/absolute": 40e-6,
    }
    found = {name: figures[f"cold/time/gpu/{name}"] for name in expected}
    assert found == pytest.approx(expected, abs=TICKS)
    assert figures["cold/time/gpu/iqr/relative"] == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("--stopping-criterion stdrel --min-time 0.0195", 20),
        ("--stopping-criterion stdrel --min-time 0.0195 --min-samples 25", 25),
        ("--stopping-criterion entropy --min-samples 7", 8),
        ("--stopping-criterion sample-count", 100),
    ],
)
def test_each_criterion_ends_a_measurement(measured, spin, virtual_clock, flags, count):
    figures = measured(lambda launch: spin(launch, 1000), "--no-batch", *flags.split())
    assert figures["cold/sample_size"] == count
    assert "batch/sample_size" not in figures


def test_a_timeout_keeps_the_results_and_warns(measured, spin, capsys):
    figures = measured(lambda launch: spin(launch, 1), "--timeout", "0", "--min-samples", "3")
    assert (figures["cold/sample_size"], figures["batch/sample_size"]) == (1, 1)
    assert figures["cold/time/gpu/stdev/relative"] == float("inf")
    assert "cold/time/gpu/iqr/relative" not in figures
    log = capsys.readouterr().out
    assert "before accumulating min_samples (1 < 3)" in log
    assert "The batch timed out" in log


@pytest.mark.standin
@pytest.mark.parametrize("disabled", [False, True])
def test_the_blocker_holds_the_stream_while_the_launcher_runs(measured, disabled):
    held = []

    def launcher(launch):
        stream = cu.Stream(handle=launch.get_stream().addressof())
        if disabled:
            stream.synchronize()
        held.append(not stream.query())

    measured(launcher, *["--disable-blocking-kernel"] * disabled, samples=4)
    # After the warm-up: four samples, the batch's own warm-up, and its first two launches.
    assert held[1:8] == [not disabled] * 7


@pytest.mark.standin
def test_no_free_starts_while_the_blocker_holds_the_stream(measured, cuda):
    buffers = [hl.Buffer(1 << 20, cuda, shareable=True) for _ in range(3)]
    unmapped = []

    def launcher(launch):
        del buffers[-1:]
        time.sleep(0.03)  # This is longer than the reaper takes to wake.
        unmapped.append(cu.standin.calls("cuMemUnmap"))

    measured(launcher, "--no-batch", samples=3)
    assert len(set(unmapped)) == 1
    eventually(lambda: cu.standin.calls("cuMemUnmap") >= unmapped[0] + 3)


@pytest.mark.standin
def test_each_cold_sample_flushes_blocks_and_probes(measured):
    kernels = []
    measured(lambda _: kernels.append(cu.standin.calls("cuLaunchKernel")), "--no-batch")
    assert set(np.diff(kernels[1:])) == {4}


def test_the_timer_leaves_out_what_lies_outside_it(measured, spin, virtual_clock):
    def launcher(launch, timer):
        for length in (3, 4):
            spin(launch, 500)
            timer.start()
            spin(launch, length)
            timer.stop()

    figures = measured(launcher, timer=True)
    assert figures["cold/time/gpu/mean"] == pytest.approx(7e-6, abs=2 * TICKS)
    assert "batch/sample_size" not in figures


@pytest.mark.parametrize("cpu_only", [False, True])
@pytest.mark.parametrize("calls", ["", "start", "stop", "start start"])
def test_a_misused_timer_fails_the_state(run, cpu_only, calls):
    def launcher(_, timer):
        for call in calls.split():
            getattr(timer, call)()

    bench.register(lambda state: state.exec(launcher, timer=True)).set_is_cpu_only(cpu_only)
    with pytest.raises(bench.NVBenchRuntimeError, match="timer"):
        run()


def test_cpu_only_times_what_the_timer_marks(run):
    outer = []

    def launcher(_, timer):
        time.sleep(0.002)
        start = time.perf_counter()
        timer.start()
        time.sleep(0.001)
        timer.stop()
        outer.append(time.perf_counter() - start)

    bench.register(lambda s: s.exec(launcher, timer=True)).set_is_cpu_only(True).set_name("b")
    (state,) = run()["b"]
    assert all(
        1e-3 <= inner <= bound for inner, bound in zip(state.samples, outer[1:], strict=True)
    )
    assert state.summaries["nv/cpu_only/time/cpu/mean"].value == pytest.approx(
        statistics.mean(state.samples)
    )


@pytest.mark.standin
def test_run_once_launches_once_inside_the_profiler(measured):
    def profiler_calls():
        return np.array([cu.standin.calls(f"cuProfiler{what}") for what in ("Start", "Stop")])

    before, during = profiler_calls(), []
    figures = measured(lambda _: during.append(list(profiler_calls() - before)), "--profile")
    assert (during, list(profiler_calls() - before)) == ([[1, 0]], [1, 1])
    assert figures["cold/sample_size"] == 1
    assert not any("batch" in tag or "clock" in tag for tag in figures)


@pytest.mark.parametrize(("limit", "warmups"), [("-1", 5), ("0", 1)])
def test_warm_up_runs(measured, limit, warmups):
    calls = []
    flags = ("--cold-warmup-runs", "5", "--cold-max-warmup-walltime", limit, "--no-batch")
    measured(calls.append, *flags)
    assert len(calls) == warmups + 10


def test_skip_time_skips_quick_states(run, spin, virtual_clock):
    def benchmark(state):
        state.exec(lambda launch: spin(launch, state.get_int64("us")))

    bench.register(benchmark).add_int64_axis("us", [10, 1000])
    quick, slow = run("--skip-time", "1e-4")["benchmark"]
    assert "skip time" in quick.skip_reason
    assert not slow.is_skipped


@pytest.mark.standin
def test_each_state_has_its_gpu_current_and_a_stream_there(run, spin, virtual_clock):
    def benchmark(state):
        assert hl.device("cuda").index == state.get_device()
        assert hl.as_stream(state.get_stream()).device.index == state.get_device()
        state.exec(lambda launch: spin(launch, 5, state.get_device()))

    bench.register(benchmark)
    assert [state.state_name for state in run("-d", "all")["benchmark"]] == ["Device=0", "Device=1"]


def test_a_borrowed_stream_and_the_default_stream_are_timed(measured, spin, virtual_clock):
    own, default = cu.Stream(), cu.Stream(handle=1)
    for figures in (
        measured(lambda _: spin(own, 9), setup=lambda state: state.set_stream(own)),
        measured(lambda _: spin(default, 9)),
    ):
        assert figures["cold/time/gpu/mean"] == pytest.approx(9e-6, abs=TICKS)


def test_a_launcher_may_queue_python_calls(measured, cuda):
    counter = hl.zeros(1, "int32", cuda)

    def launcher(launch):
        hl.call(lambda count: count + 1, counter, out=counter, stream=launch.get_stream())

    figures = measured(launcher)
    # Each measurement has one launch of warm-up.
    assert counter.numpy()[0] == figures["cold/sample_size"] + figures["batch/sample_size"] + 2


def test_an_exception_releases_and_drains_the_stream(measured):
    calls, data = itertools.count(), cu.zeros(1, np.int32)

    def launcher(launch):
        cu.add(cu.Stream(handle=launch.get_stream().addressof()), data, 1)
        if next(calls) == 2:
            raise KeyError("third")

    with pytest.raises(bench.NVBenchRuntimeError, match="KeyError: 'third'"):
        measured(launcher)
    assert data.peek() == 3


@pytest.mark.standin
def test_a_driver_error_fails_the_state(measured):
    with (
        cu.standin.fail("cuEventRecord", nth=7),
        pytest.raises(RuntimeError, match="cuEventRecord"),
    ):
        measured(lambda _: None)


def test_a_launcher_that_loads_its_kernel_on_the_first_call_is_measured(measured):
    kernel = cu.UnloadedKernel()
    figures = measured(
        lambda launch: kernel.launch(cu.Stream(handle=launch.get_stream().addressof()))
    )
    assert figures["cold/sample_size"] == 10


def test_a_launcher_that_always_synchronises_fails_quickly_with_advice(run_script):
    def child():
        def waits(state):
            stream = cu.Stream(handle=state.get_stream().addressof())
            mode = state.get_string("Mode")
            if mode == "limited":
                state.set_blocking_kernel_timeout(0.01)
            calls = []
            try:
                state.exec(lambda _: calls.append(stream.synchronize()), sync=mode == "sync")
            finally:
                state.add_summary("Calls", len(calls))

        bench.register(waits).add_string_axis("Mode", ["default", "limited", "sync"])
        bench.run_all_benchmarks(["-d", "0", "--timeout", "0", "--json", "stdout"])

    # Less than two of NVBench's waits.
    result = run_script(child, status=1, timeout=55)
    states = json.loads(result.stdout)["benchmarks"][0]["states"]
    assert ["sync=True" in state.get("skip_reason", "") for state in states] == [True, True, False]
    assert [state["summaries"][-1]["data"][0]["value"] for state in states] == ["3", "2", "2"]


@pytest.mark.parametrize("where", ["launcher", "wait"])
def test_ctrl_c_in_the_second_of_five_states(run_script, tmp_path, where):
    def child(where, path):
        import atexit
        import os
        import signal

        def kernel(state):
            stream, calls = cu.Stream(handle=state.get_stream().addressof()), itertools.count()

            def launcher(_):
                if state.get_int64("N") == 2 and next(calls) == 3:
                    atexit.register(lambda: print("released", stream.synchronize()))
                    if where == "launcher":
                        os.kill(os.getpid(), signal.SIGINT)
                    atexit.register(cu.Latch(stream, limit=600).release)
                    signal.signal(signal.SIGALRM, signal.default_int_handler)
                    signal.setitimer(signal.ITIMER_REAL, 0.1)

            state.set_blocking_kernel_timeout(-1)
            state.exec(launcher, batched=False)

        cu.spin(cu.Stream(), 0)  # Loads the latch's kernel.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        bench.register(kernel).add_int64_axis("N", range(1, 6))
        flags = "-d 0 --stopping-criterion sample-count --target-samples 10 --json"
        bench.run_all_benchmarks([*flags.split(), path])

    result = run_script(child, where, tmp_path / "out.json", status=130)
    assert "released" in result.stdout
    assert "# Benchmark Results" in result.stdout
    assert result.stderr == "Interrupted after 1 of 5 states.\n"
    (saved,) = bench.results.BenchmarkResult.from_json(tmp_path / "out.json")["kernel"]
    assert saved.summaries["nv/cold/sample_size"].value == 10


def test_a_clock_that_stays_low_gives_flagged_samples(measured, spin, virtual_clock, capsys):
    with cu.standin.set_sm_clock(0.57 * cu.standin.default_sm_clock):
        figures = measured(lambda launch: spin(launch, 20), "--timeout", "0.3")
        assert "hostline/cold/throttled" not in measured(lambda on: spin(on, 20), sync=True)
    assert figures["cold/sample_size"] > 0
    assert figures["hostline/cold/throttled"] == 1
    assert figures["cold/sm_clock_rate/scaling/percent"] == pytest.approx(0.57, rel=1e-3)
    assert "Warn: The GPU throttled to 57%" in capsys.readouterr().out


def test_samples_from_a_passing_throttle_are_discarded(measured, spin, virtual_clock, capsys):
    calls = itertools.count()

    def launcher(launch):
        is_slow = next(calls) in (3, 4)
        cu.standin.set_sm_clock(cu.standin.default_sm_clock // (2 if is_slow else 1))
        spin(launch, 40 if is_slow else 20)

    figures = measured(launcher, "--throttle-recovery-delay", "0", "--timeout", "600")
    assert figures["cold/time/gpu/max"] == pytest.approx(20e-6, abs=TICKS)
    assert "hostline/cold/throttled" not in figures
    assert "2 samples were discarded" in capsys.readouterr().out


@pytest.mark.parametrize("samples", [160, 600])
def test_times_that_fall_over_the_first_150_ms_get_a_warning(
    measured, spin, virtual_clock, capsys, samples
):
    calls = itertools.count()

    def launcher(launch):
        spin(launch, 3000 + 1000 * max(0, 1 - next(calls) / 43))

    measured(launcher, samples=samples, batched=False)
    assert "Warn: Times fell by" in capsys.readouterr().out


@pytest.mark.parametrize("also_on_the_timed_stream", [False, True])
def test_work_on_another_stream_gets_a_warning(
    measured, spin, virtual_clock, capsys, also_on_the_timed_stream
):
    other = cu.Stream()
    if also_on_the_timed_stream:
        with cu.Latch(other):
            measured(lambda launch: spin(launch, 20), "--no-batch")
        assert "Warn: Other streams were still busy" in capsys.readouterr().out
    else:
        # The other stream is done before the timed one starts, so it cannot move the clock.
        measured(lambda _: (spin(other, 20), other.synchronize()), "--no-batch")
        assert "Warn: The times are those of an empty stream" in capsys.readouterr().out


@pytest.mark.standin
def test_ten_thousand_states_use_bounded_resources(run, tmp_path):
    live = []

    def benchmark(state):
        n = state.get_int64("N")
        if n % 1000 == 999:
            live.append(cu.standin.live())
        state.get_stream()
        if n % 25 == 0:
            state.exec(lambda _: None)

    def bytes_written():
        with open("/proc/self/io") as counters:
            return int(dict(line.split(": ") for line in counters)["wchar"])

    bench.register(benchmark).add_int64_axis("N", range(10_000))
    before = bytes_written()
    run("-q", "--profile", "--json", tmp_path / "out.json")
    assert bytes_written() - before < 4 * (tmp_path / "out.json").stat().st_size
    assert len(json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["states"]) == 10_000
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]
    for kind, slack in {"streams": 0, "events": 100, "device_bytes": 0, "pinned_bytes": 0}.items():
        assert max(counts[kind] for counts in live) <= live[0][kind] + slack, kind
