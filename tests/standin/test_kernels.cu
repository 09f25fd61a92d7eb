// The kernels of the tests and the self-test. Their names start with `test_`, which keeps them out
// of the runtime's module. A real GPU gets them as PTX: after a change here, run in this folder
//   nvcc -ptx -arch=compute_75 -I../../cpp/kernels test_kernels.cu
// and move the result to python/hostline/_selftest/cuda/kernels.ptx. Set its `.version` to 8.0, so
// that a driver for CUDA 12.0 loads it, and check that ptxas still accepts it.
#include "kernel.cuh"

struct AddParams {
  void* to;
  const void* from;
  uint64_t count;
  double addend;
};

template <class T>
__device__ void add(const AddParams& params) {
  uint64_t step = uint64_t(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < params.count; i += step) {
    static_cast<T*>(params.to)[i] = static_cast<const T*>(params.from)[i] + T(params.addend);
  }
}

HOSTLINE_KERNEL(test_add_float32, AddParams, 256) { add<float>(params); }
HOSTLINE_KERNEL(test_add_int32, AddParams, 256) { add<int32_t>(params); }
HOSTLINE_KERNEL(test_add_int64, AddParams, 256) { add<int64_t>(params); }

struct SpinParams {
  uint64_t ns;
};

HOSTLINE_KERNEL(test_spin, SpinParams, 1) {
#ifdef __CUDACC__
  for (uint64_t end = now_ns() + params.ns; now_ns() < end;) relax();
#else
  standin::sleep_thread(params.ns);  // Exact, and at once, under virtual time.
#endif
}

struct LatchParams {
  uint64_t* released;
  uint64_t* state;  // 1 while it waits, then 2 if it was released and 3 if it gave up.
  uint64_t limit_ns;
};

HOSTLINE_KERNEL(test_latch, LatchParams, 1) {
  store_release(params.state, 1);
  uint64_t deadline = now_ns() + params.limit_ns;
  while (!load_acquire(params.released) && now_ns() < deadline) relax();
  store_release(params.state, load_acquire(params.released) ? 2 : 3);
}

struct StampParams {
  uint64_t* time_and_cycles;
};

HOSTLINE_KERNEL(test_stamp, StampParams, 1) {
  params.time_and_cycles[0] = now_ns();
  params.time_and_cycles[1] = clock64();
}

struct ReverseParams {
  int32_t* values;
};

// Reverses each block's values, and then each warp's.
HOSTLINE_KERNEL(test_reverse, ReverseParams, 256) {
  __shared__ int32_t tile[256];
  int32_t* mine = params.values + blockIdx.x * blockDim.x + threadIdx.x;
  tile[threadIdx.x] = *mine;
  __syncthreads();
  *mine = __shfl_sync(~0u, tile[blockDim.x - 1 - threadIdx.x], 31 - threadIdx.x % 32);
}
