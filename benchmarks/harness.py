"""How close to the truth hostline.bench reads, and how long it takes to say so.

    python benchmarks/harness.py

On a GPU it times kernels that spin for a known time, beside NVBench (`cuda-bench[cu13]`) and
Triton where they are installed. On the CPU it times a function that does the same, beside timeit.
"""

import importlib
import tempfile
import time
import timeit
from pathlib import Path

import hostline as hl
from hostline import _core, bench

MICROSECONDS = (2, 20, 200, 2000)
# By default a short kernel's samples must add up to half a second, which takes many times that.
BRIEFLY = ["--no-batch", "--min-time", "0.02", "--timeout", "1.5"]


def with_wall_time(fn):
    start = time.perf_counter()
    return fn(), time.perf_counter() - start


def report(microseconds, method, seconds, wall_time):
    reads = 1e6 * seconds
    assert reads > 0.9 * microseconds, f"{method} read {reads} us for {microseconds} us of work"
    error = f"{reads - microseconds:+.2f} us ({reads / microseconds - 1:+.2%})"
    print(f"{microseconds:>6} us  {method:<26}{reads:>10.2f} us{error:>24}{wall_time:>8.2f} s")


def verdict(target, is_met):
    print(f"{'met' if is_met else 'MISSED':>9}  {target}\n")


def spin_on_cpu(microseconds):
    end = time.perf_counter_ns() + 1000 * microseconds
    while time.perf_counter_ns() < end:
        pass


def on_cpu():
    def work():
        spin_on_cpu(200)

    (calls, total), wall_time = with_wall_time(timeit.Timer(work).autorange)
    report(200, "timeit autorange", total / calls, wall_time)
    result, wall_time = with_wall_time(lambda: bench.measure(work, device="cpu"))
    report(200, "hostline measure", result.median, wall_time)
    verdict("within 2%, in 0.5 s", abs(result.median / 200e-6 - 1) <= 0.02 and wall_time <= 0.5)


def spin_on_gpu(stream, microseconds):
    _core.bench_spin(stream, microseconds / 1e6)


def cold_times(harness):
    """Runs one script under either harness. Gives the mean and the wall time for each length."""

    def known(state):
        microseconds, stream = state.get_int64("us"), hl.as_stream(state.get_stream())
        state.exec(lambda _: spin_on_gpu(stream, microseconds))

    harness.register(known).add_int64_axis("us", MICROSECONDS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        harness.run_all_benchmarks(["known", "-q", "-d", "0", *BRIEFLY, "--json", str(path)])
        states = bench.results.BenchmarkResult.from_json(path)["known"]
    return {
        state.parameters["us"]: (
            state.summaries["nv/cold/time/gpu/mean"].value,
            state.summaries["nv/cold/walltime"].value,
        )
        for state in states
    }


def beside_triton(microseconds):
    import torch
    from triton import testing

    def work():
        spin_on_gpu(torch.cuda.current_stream(), microseconds)

    for method in (testing.do_bench, testing.do_bench_cudagraph):
        milliseconds, wall_time = with_wall_time(lambda m=method: m(work, return_mode="median"))
        report(microseconds, f"Triton {method.__name__}", milliseconds / 1e3, wall_time)


def on_gpu(peers):
    stream = hl.device("cuda:0").create_stream()
    ours = cold_times(bench)
    theirs = cold_times(importlib.import_module("cuda.bench")) if "cuda.bench" in peers else None
    for us in MICROSECONDS:
        if "triton" in peers:
            beside_triton(us)
        result, wall_time = with_wall_time(
            lambda us=us: bench.measure(lambda: spin_on_gpu(stream, us), stream=stream)
        )
        report(us, "hostline measure", result.median, wall_time)
        if us == 2:
            verdict(
                "within 1.1 us, in 0.3 s", abs(result.median - 2e-6) <= 1.1e-6 and wall_time <= 0.3
            )
        report(us, "hostline cold", *ours[us])
        if theirs:
            report(us, "NVBench cold", *theirs[us])
            gap, allowed = abs(ours[us][0] - theirs[us][0]), max(0.03 * theirs[us][0], 0.3e-6)
            verdict("within 3% or 0.3 us of NVBench", gap <= allowed)
    ref, new = (lambda us=us: spin_on_gpu(stream, us) for us in (200, 210))
    result, wall_time = with_wall_time(lambda: bench.compare_functions(ref, new, stream=stream))
    print(f"compare_functions of 200 and 210 us, in {wall_time:.2f} s: {result}")
    verdict(
        "SLOW, and within 1% of 1.05", result.status == "SLOW" and abs(result.ratio - 1.05) <= 0.01
    )


def installed_peers():
    peers = []
    # NVBench loads its libraries only when one of its classes is first asked for.
    for name, member in ("cuda.bench", "State"), ("triton", "testing"):
        try:
            getattr(importlib.import_module(name), member)
        except ImportError as error:
            print(f"{name} is left out: {error}")
        else:
            peers.append(name)
    return peers


if __name__ == "__main__":
    print(f"{'Truth':>9}  {'Method':<26}{'Reads':>13}{'Error':>24}{'Takes':>10}")
    on_cpu()
    if _core.bench_gpus():
        on_gpu(installed_peers())
    else:
        print("There is no GPU, so the kernels are left out.")
