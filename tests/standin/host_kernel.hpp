// CUDA's names for a kernel that is compiled for the host. Add what a new kernel needs here.
#pragma once

#include <cstring>

#include "host_numbers.hpp"
#include "kernels.hpp"

// The compiler does not check what these two touch, so kernels get versions that do.
extern "C" void* memcpy(void*, const void*, size_t) noexcept asm("standin_memcpy");
extern "C" void* memset(void*, int, size_t) noexcept asm("standin_memset");

#define HOSTLINE_KERNEL(name, Params, threads)                                               \
  static void name(const Params& params);                                                    \
  static constexpr standin::Kernel name##_kernel{                                            \
      #name, [](const void* params) { name(*static_cast<const Params*>(params)); },          \
      sizeof(Params), threads};                                                              \
  [[maybe_unused]] static bool name##_registered = standin::register_kernel(&name##_kernel); \
  static void name([[maybe_unused]] const Params& params)

#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// A host thread runs one block at a time.
#define __shared__ thread_local

#define threadIdx (standin::position.thread)
#define blockIdx (standin::position.block)
#define blockDim (standin::position.block_size)
#define gridDim (standin::position.grid_size)
constexpr int warpSize = 32;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) ulonglong2 {
  unsigned long long x, y;
};
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

// The names of kernel.cuh.
inline uint64_t now_ns() { return standin::read_timer(); }
inline uint64_t load_relaxed(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}
inline uint64_t load_acquire(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
inline void store_release(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
inline void store_relaxed(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
}
inline uint64_t add_acquire(unsigned long long* word, uint64_t value) {
  return __atomic_fetch_add(word, value, __ATOMIC_ACQUIRE);
}
inline void add_release(unsigned long long* word, uint64_t value) {
  __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
}
inline void relax() { standin::yield_thread(); }
inline unsigned sm_id() { return blockIdx.x % standin::kMultiprocessors; }
inline void* dynamic_shared() { return standin::dynamic_shared_memory(); }

inline long long clock64() { return standin::read_cycles(); }
inline void __nanosleep(unsigned ns) { standin::sleep_thread(ns); }
[[noreturn]] inline void __trap() { standin::trap(); }

inline void __syncthreads() { standin::block_barrier(false); }
inline int __syncthreads_count(int vote) { return standin::block_barrier(vote); }
inline int __syncthreads_or(int vote) { return standin::block_barrier(vote) > 0; }
inline int __syncthreads_and(int vote) { return standin::block_barrier(!vote) == 0; }
inline void __syncwarp(unsigned = ~0u) { standin::warp_exchange(0); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, standin::warp_exchange(bits) + lane % warpSize, sizeof value);
  return value;
}

inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __threadfence_system(); }
inline void __threadfence_block() {}

template <class T, class Value>
T atomicAdd(T* word, Value value) {
  return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST);
}
template <class T, class Value>
T atomicOr(T* word, Value value) {
  return __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST);
}
template <class T, class Value>
T atomicExch(T* word, Value value) {
  return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);
}
template <class T, class Expected, class Value>
T atomicCAS(T* word, Expected expected, Value value) {
  T found = expected;
  __atomic_compare_exchange_n(word, &found, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  return found;
}
template <class T>
T atomicMax(T* word, T value) {
  T found = 0;
  while (found < value && !__atomic_compare_exchange_n(word, &found, value, false, __ATOMIC_SEQ_CST,
                                                       __ATOMIC_SEQ_CST)) {
  }
  return found;
}
#define atomicAdd_system atomicAdd
#define atomicExch_system atomicExch
#define atomicCAS_system atomicCAS

// Cache hints mean nothing here.
template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
void __stcg(T* to, T value) {
  *to = value;
}
#define __ldcv __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __stcs __stcg
#define __stwt __stcg

template <class A, class B>
constexpr auto min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
