// The kernels of the benchmark harness. rust/bench/src/gpu/kernels.rs mirrors their parameters.

#include "kernel.cuh"

struct BlockParams {
  const uint64_t* released;  // Written by the host: the latest sample that may pass.
  uint64_t* expired;         // Written here: the latest sample that ran out of time.
  uint64_t sample;           // The number of the sample that this launch holds back.
  uint64_t timeout_ns;
};

// Holds the stream while the host queues the work to time, which then runs without gaps.
HOSTLINE_KERNEL(hostline_bench_block, BlockParams, 1) {
  const uint64_t start = now_ns();
  while (load_relaxed(params.released) < params.sample) {
    if (now_ns() - start > params.timeout_ns) {
      store_release(params.expired, params.sample);
      return;
    }
    relax();
  }
}

struct alignas(16) FlushChunk {
  uint64_t low, high;
};

struct FlushParams {
  FlushChunk* scratch;
  uint64_t chunks;
};

// Evicts the L2 cache by filling it with a buffer of its own size.
HOSTLINE_KERNEL(hostline_bench_flush, FlushParams, 256) {
  const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
  const uint64_t thread = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  for (uint64_t chunk = thread; chunk < params.chunks; chunk += threads) {
    params.scratch[chunk] = FlushChunk{0, 0};
  }
}

struct ProbeParams {
  uint64_t* reading;  // Nanoseconds, then cycles.
};

// Reads both clocks. Each SM counts its own cycles, so one block is launched for each, and the
// same SM answers every time.
HOSTLINE_KERNEL(hostline_bench_probe, ProbeParams, 1) {
  if (sm_id() != 0) return;
  const uint64_t time = now_ns();
  const uint64_t cycles = clock64();
  params.reading[0] = time;
  params.reading[1] = cycles;
}

struct SpinParams {
  uint64_t duration_ns;
};

// Takes a known time.
HOSTLINE_KERNEL(hostline_bench_spin, SpinParams, 1) {
  const uint64_t start = now_ns();
  while (now_ns() - start < params.duration_ns) {
  }
}
