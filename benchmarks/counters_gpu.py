"""Reads CUPTI's counters for a transpose that cannot fit in the GPU's cache, and checks them."""

import hostline as hl
from hostline import bench
from hostline._selftest.cuda import is_standin

SIDE = 8192
DRAM_USE = "nv/cupti/dram__throughput.avg.pct_of_peak_sustained_elapsed"


def transpose(state: bench.State) -> None:
    stream = hl.as_stream(state.get_stream())
    x, out = (hl.zeros((SIDE, SIDE), "float32", stream.device) for _ in range(2))
    state.add_global_memory_reads(x.nbytes)
    state.add_global_memory_writes(x.nbytes)
    state.collect_cupti_metrics()
    state.exec(lambda _: hl.transpose(x, out=out, stream=stream), batched=False)


def main() -> None:
    if is_standin():
        print("skipped: NVIDIA's CUPTI crashes on the stand-in driver")
        return
    bench.register(transpose)
    (state,) = bench.run_all_benchmarks(["counters", "-d", "0", "--timeout", "1"])["transpose"]
    if DRAM_USE not in state.summaries:
        raise SystemExit("CUPTI gave no counters")
    if not 0.1 < state.summaries[DRAM_USE].value <= 1:
        raise SystemExit("CUPTI's DRAM use is not that of a large copy")


if __name__ == "__main__":
    main()
