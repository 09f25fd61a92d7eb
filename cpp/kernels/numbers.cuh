// From an element's bits to a number and back, with the results of rust/layout's `Conversion`.
//
// Each function takes several elements, so that one branch on the format serves them all. Bits
// beyond an element's size are zero when it is decoded, and mean nothing once it is encoded.
#pragma once

#include "copy_params.cuh"

namespace hostline::copy {

constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7f800000, kQuietNan = 0x7fc00000;

template <uint32_t kCount, class From, class To, class Function>
__device__ __forceinline__ void map(const From (&from)[kCount], To (&to)[kCount],
                                    Function function) {
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) to[i] = function(from[i]);
}

// A float that is narrower than float32 in both fields. Moved up to float32's mantissa, its bits
// are its value but for a power of two, subnormals included.
__device__ __forceinline__ float decode_small(const Format& format, uint32_t bits) {
  const uint32_t magnitude = bits & (format.sign - 1);
  float value = __uint_as_float(magnitude << format.shift) * format.unit;
  if (magnitude > format.largest || bits == format.nan) {
    value = __uint_as_float(magnitude && magnitude == format.infinity ? kExponentBits : kQuietNan);
  }
  return bits & format.sign ? -value : value;
}

__device__ __forceinline__ uint32_t encode_small(const Format& format, float value) {
  const float magnitude = fminf(fabsf(value), format.high);
  // Adding a number whose last place is the format's rounds to the nearest even.
  const uint32_t exponent =
      __float_as_uint(fmaxf(magnitude, format.smallest_normal)) & kExponentBits;
  const float rounder = __uint_as_float(exponent + (format.shift << 23));
  const float rounded = __fadd_rn(__fadd_rn(magnitude, rounder), -rounder);
  uint32_t bits = __float_as_uint(rounded * format.inverse) >> format.shift;
  if (__float_as_uint(value) & kSignBit && (bits | format.sign) != format.nan) bits |= format.sign;
  return value == value ? bits : format.nan;
}

template <uint32_t kCount>
__device__ __forceinline__ void decode(const Format& format, const uint32_t (&bits)[kCount],
                                       float (&values)[kCount]) {
  switch (format.kind) {
    case Kind::kSingle:
      return map(bits, values, [](uint32_t it) { return __uint_as_float(it); });
    case Kind::kBrain:
      return map(bits, values, [](uint32_t it) { return __uint_as_float(it << 16); });
    case Kind::kBool:
      return map(bits, values, [](uint32_t it) { return it ? 1.0f : 0.0f; });
    case Kind::kInteger: {
      // In the mantissa of 2^23, since the instruction that converts has an eighth of the speed.
      const uint32_t zero = 0x4b000000 | format.sign;
      return map(bits, values,
                 [&](uint32_t it) { return __uint_as_float(it ^ zero) - __uint_as_float(zero); });
    }
    case Kind::kExponent:
      return map(bits, values, [](uint32_t it) {
        return __uint_as_float(it << 23 | (it == 0 || it == 0xff ? 1 << 22 : 0));
      });
#ifdef __CUDA_ARCH__
    case Kind::kE5M2:
    case Kind::kHalf:
      return map(bits, values, [&](uint32_t it) {
        float value;
        const auto half = static_cast<uint16_t>(it << (format.shift - 13));
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
        return value;
      });
#endif
#if __CUDA_ARCH__ >= 890
    case Kind::kE4M3:
      return map(bits, values, [](uint32_t it) {
        float value;
        uint32_t halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(it)));
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(halves)));
        return value;
      });
#endif
    default:
      return map(bits, values, [&](uint32_t it) { return decode_small(format, it); });
  }
}

#define HOSTLINE_ENCODE_WITH(instruction)    \
  map(values, bits, [](float it) {           \
    uint16_t code;                           \
    asm(instruction : "=h"(code) : "f"(it)); \
    return code;                             \
  })

template <uint32_t kCount>
__device__ __forceinline__ void encode(const Format& format, const float (&values)[kCount],
                                       uint32_t (&bits)[kCount]) {
  switch (format.kind) {
    case Kind::kSingle:
      return map(values, bits, [](float it) { return __float_as_uint(it); });
    case Kind::kBool:
      return map(values, bits, [](float it) { return it != 0; });
    case Kind::kInteger:
      // The sum's last place is 1, and its low bits are the integer.
      return map(values, bits, [&](float it) {
        const float clamped = it == it ? fminf(fmaxf(it, format.low), format.high) : 0;
        return __float_as_uint(__fadd_rn(clamped, 0x1.8p23f));
      });
    case Kind::kExponent:
      return map(values, bits, [](float it) {
        const uint32_t clamped = __float_as_uint(fminf(fmaxf(it, 0x1p-127f), 0x1p127f));
        return it != it ? 0xff : clamped < 3 << 21 ? 0 : (clamped + (1 << 22)) >> 23;
      });
    case Kind::kBrain:
#if __CUDA_ARCH__ >= 800
      return HOSTLINE_ENCODE_WITH("cvt.rn.bf16.f32 %0, %1;");
#else
      return map(values, bits, [](float it) {
        const uint32_t whole = __float_as_uint(it);
        return (it == it ? whole + 0x7fff + (whole >> 16 & 1) : kQuietNan) >> 16;
      });
#endif
#ifdef __CUDA_ARCH__
    case Kind::kHalf:
      return HOSTLINE_ENCODE_WITH("cvt.rn.f16.f32 %0, %1;");
#endif
#if __CUDA_ARCH__ >= 890
    case Kind::kE4M3:
      return HOSTLINE_ENCODE_WITH("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;");
    case Kind::kE5M2:
      return HOSTLINE_ENCODE_WITH("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;");
#endif
    default:
      return map(values, bits, [&](float it) { return encode_small(format, it); });
  }
}

__device__ __forceinline__ int64_t extend_sign(const Format& format, uint64_t bits) {
  const uint64_t sign = format.size == 8 ? 0 : format.sign;
  return static_cast<int64_t>((bits ^ sign) - sign);
}

template <uint32_t kCount>
__device__ __forceinline__ void decode(const Format& format, const uint64_t (&bits)[kCount],
                                       double (&values)[kCount]) {
  if (format.kind == Kind::kDouble) {
    map(bits, values, [](uint64_t it) { return __longlong_as_double(it); });
  } else if (format.kind == Kind::kInteger) {
    map(bits, values, [&](uint64_t it) {
      return format.sign ? static_cast<double>(extend_sign(format, it)) : static_cast<double>(it);
    });
  } else {
    uint32_t words[kCount];
    float narrow[kCount];
    map(bits, words, [](uint64_t it) { return static_cast<uint32_t>(it); });
    decode(format, words, narrow);
    map(narrow, values, [](float it) { return it; });
  }
}

// Towards zero, with the last bit set if anything was lost. Rounding that to two or more bits
// fewer gives what rounding `value` would.
__device__ __forceinline__ float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || value != value) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

template <uint32_t kCount>
__device__ __forceinline__ void encode(const Format& format, const double (&values)[kCount],
                                       uint64_t (&bits)[kCount]) {
  if (format.kind == Kind::kDouble) {
    map(values, bits, [](double it) { return __double_as_longlong(it); });
  } else if (format.kind == Kind::kInteger) {
    map(values, bits, [&](double it) -> uint64_t {
      it = it == it ? rint(it) : 0;
      if (it <= static_cast<double>(format.lowest)) return format.lowest;
      if (it >= static_cast<double>(format.highest)) return format.highest;
      return it < 0 ? static_cast<int64_t>(it) : static_cast<uint64_t>(it);
    });
  } else {
    float narrow[kCount];
    uint32_t words[kCount];
    map(values, narrow, [&](double it) {
      return format.kind == Kind::kSingle ? static_cast<float>(it) : round_to_odd(it);
    });
    encode(format, narrow, words);
    map(words, bits, [](uint32_t it) { return it; });
  }
}

// Shortens an integer of more than 53 bits so that float64 holds it, and sets the lowest bit that
// stays if anything was lost. A narrower float then rounds it as it would round the whole integer.
__device__ __forceinline__ uint64_t round_to_odd(const Format& format, uint64_t bits) {
  constexpr uint64_t kLowBits = (1 << 11) - 1;
  const uint64_t magnitude = format.sign && bits >> 63 ? -bits : bits;
  return magnitude >> 53 ? (bits | ((bits & kLowBits) + kLowBits)) & ~kLowBits : bits;
}

__device__ __forceinline__ uint64_t saturate(const Format& from, const Format& to, uint64_t bits) {
  const int64_t value = extend_sign(from, bits);
  if (from.sign && value < 0) return value < to.lowest ? to.lowest : value;
  return bits < to.highest ? bits : to.highest;
}

}  // namespace hostline::copy
