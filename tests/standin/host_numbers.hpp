// CUDA's arithmetic for a kernel that is compiled for the host. The kernels' own tests, in
// rust/layout/tests/gpu, use it too.
#pragma once

#include <math.h>

#include <cstdint>

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline double __longlong_as_double(int64_t bits) { return __builtin_bit_cast(double, bits); }
inline int64_t __double_as_longlong(double value) { return __builtin_bit_cast(int64_t, value); }

// Going through memory keeps the compiler from fusing a product with the sum that follows.
template <class Real>
Real rounded_product(Real a, Real b) {
  const volatile Real product = a * b;
  return product;
}
inline float __fmul_rn(float a, float b) { return rounded_product(a, b); }
inline double __dmul_rn(double a, double b) { return rounded_product(a, b); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dadd_rn(double a, double b) { return a + b; }

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
