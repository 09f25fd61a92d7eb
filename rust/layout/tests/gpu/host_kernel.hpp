// The few CUDA names that the copy kernels use, for a host build under AddressSanitizer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../../../../tests/standin/host_numbers.hpp"

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline struct {
  uint32_t x;
} threadIdx, blockIdx, gridDim;

// The sanitizer cannot follow a switch of stacks, so no thread waits at a barrier. It ends there,
// and runs again from the start, one barrier further, once all have come. The copy kernels allow
// that where a block has one task: their barriers stand in one function, and each phase can be
// repeated.
inline int barriers_to_pass;
#define __syncthreads() \
  if (barriers_to_pass-- == 0) return

#define __device__
#define __forceinline__ inline
#define __shared__ static

using Kernel = void (*)(const void* params);
bool register_kernel(const char* name, Kernel kernel);

#define HOSTLINE_KERNEL(name, Params, threads)                                       \
  static void name(const Params& params);                                            \
  static bool name##_registered = register_kernel(                                   \
      #name, [](const void* params) { name(*static_cast<const Params*>(params)); }); \
  static void name(const Params& params)

enum Access { kLoad, kGather, kStore };
void observe(Access access, uint32_t item, uint32_t part, const void* address, size_t bytes);
#define HOSTLINE_OBSERVE observe
