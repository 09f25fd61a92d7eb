// What every kernel is written against. The stand-in driver compiles the same kernels for the
// host, with its own version of these few names.
#pragma once

#include <cstdint>

#ifndef __CUDACC__
#include "host_kernel.hpp"
#else

// Declares a kernel of at most `threads` threads a block, with one argument, `params`.
#define HOSTLINE_KERNEL(name, Params, threads) \
  extern "C" __global__ void __launch_bounds__(threads) name(const __grid_constant__ Params params)

__device__ inline uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline unsigned sm_id() {
  unsigned id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

// The next four order their word with the host and with other GPUs.
__device__ inline uint64_t load_relaxed(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline uint64_t load_acquire(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void store_release(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

__device__ inline void store_relaxed(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

// These two order their word within the GPU.
__device__ inline uint64_t add_acquire(unsigned long long* word, uint64_t value) {
  uint64_t old;
  asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(word), "l"(value)
               : "memory");
  return old;
}

__device__ inline void add_release(unsigned long long* word, uint64_t value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

// Belongs in every loop that waits. A GPU thread has nothing to yield to; a host thread has.
__device__ inline void relax() {}

#endif
