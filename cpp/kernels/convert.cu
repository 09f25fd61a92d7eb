// Copies that convert, planned by rust/layout/src/gpu. They move as copy.cu's kernels do, and
// convert in registers. Types are arguments, so a few kernels serve every pair:
//
// | Kernel   | Arithmetic | Suits                                                 |
// |----------|------------|-------------------------------------------------------|
// | groups   | float32    | Runs of aligned groups of elements on both sides      |
// | tiled    | float32    | Transposes, and runs that are not aligned             |
// | elements | float32    | Anything                                              |
// | wide     | float64    | Anything; the only one for types of more than 24 bits |

#include "numbers.cuh"
#include "tiled.cuh"

namespace hostline::copy {

template <class Real>
__device__ __forceinline__ Real factor_at(const Factor& factor, int64_t slice, int64_t offset) {
  if (!factor.address) return static_cast<Real>(factor.value);
  return load<Real>(factor.address + (slice * factor.stride + offset));
}

// Two roundings, as on a CPU.
__device__ __forceinline__ float scaled(float value, float scale, float bias) {
  return __fadd_rn(__fmul_rn(value, scale), bias);
}

__device__ __forceinline__ double scaled(double value, double scale, double bias) {
  return __dadd_rn(__dmul_rn(value, scale), bias);
}

template <class Real>
struct Factors {
  Real scale, bias;

  __device__ __forceinline__ static Factors at(const Conversion& conversion, int64_t slice,
                                               Offsets offsets) {
    return {factor_at<Real>(conversion.scale, slice, offsets.src),
            factor_at<Real>(conversion.bias, slice, offsets.dst)};
  }
};

// Scales `kCount` neighbours in the destination's order, from element `number` of a slice.
template <uint32_t kCount, class Real>
__device__ __forceinline__ void scale(const Conversion& conversion, int64_t slice, uint32_t number,
                                      Real* values) {
  const Loop& inner = conversion.factors.loops[0];
  Offsets offsets{};
  bool alike = true;
  if (conversion.varies) {
    uint32_t outer = number += conversion.first;
    offsets = conversion.factors.locate(number);
    alike = kCount == 1 || ((inner.src | inner.dst) == 0 &&
                            inner.extent.take(outer) + kCount <= inner.extent.value);
  }
  Factors<Real> factors = Factors<Real>::at(conversion, slice, offsets);
  if (alike) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i)
      values[i] = scaled(values[i], factors.scale, factors.bias);
    return;
  }
  // The values move down one place each turn, since registers cannot be indexed.
#pragma unroll 1
  for (uint32_t turn = 1;; ++turn) {
    const Real value = scaled(values[0], factors.scale, factors.bias);
#pragma unroll
    for (uint32_t i = 0; i + 1 < kCount; ++i) values[i] = values[i + 1];
    values[kCount - 1] = value;
    if (turn == kCount) return;
    factors = Factors<Real>::at(conversion, slice, conversion.factors.locate(number + turn));
  }
}

// `kCount` elements of `kSize` bytes, which one access moves.
template <uint32_t kSize, uint32_t kCount>
struct alignas(kSize* kCount) Packed {
  static constexpr uint32_t kInWord = 4 / kSize;
  uint32_t words[kCount / kInWord];

  __device__ __forceinline__ static Packed of(const uint32_t* bits) {
    Packed packed;
#pragma unroll
    for (uint32_t i = 0; i < kCount / kInWord; ++i, bits += kInWord) {
      if constexpr (kSize == 4) packed.words[i] = bits[0];
      if constexpr (kSize == 2) packed.words[i] = __byte_perm(bits[0], bits[1], 0x5410);
      if constexpr (kSize == 1) {
        packed.words[i] = __byte_perm(__byte_perm(bits[0], bits[1], 0x40),
                                      __byte_perm(bits[2], bits[3], 0x40), 0x5410);
      }
    }
    return packed;
  }

  __device__ __forceinline__ uint32_t at(uint32_t i) const {
    return words[i / kInWord] >> (i % kInWord * 8 * kSize) & ~0u >> (32 - 8 * kSize);
  }
};

// Calls `body` with a value of the unsigned type of `size` bytes.
template <class Widest, class Body>
__device__ __forceinline__ void with_word(uint32_t size, Body body) {
  if constexpr (sizeof(Widest) == 8) {
    if (size == 8) return body(uint64_t{});
  }
  size == 4 ? body(uint32_t{}) : size == 2 ? body(uint16_t{}) : body(uint8_t{});
}

using Items = Item[kWordsPerThread];

template <uint32_t kLength, class Real, class Bits, uint32_t kCount>
__device__ __forceinline__ void convert_items(const ConvertParams<DirectPlan>& params,
                                              const Items& items, Bits (&bits)[kCount]) {
  Real values[kCount];
  decode(params.conversion.from, bits, values);
#pragma unroll
  for (uint32_t i = 0; i < kWordsPerThread; ++i) {
    if (!items[i].dst) continue;
    scale<kLength>(params.conversion, params.slices.first + items[i].slice,
                   items[i].number * kLength, values + i * kLength);
  }
  encode(params.conversion.to, values, bits);
}

__device__ __forceinline__ void convert_groups(const ConvertParams<DirectPlan>& params) {
  for_each_task(params.slices, params.plan, blockIdx.x, [&](const Items& items) {
    uint32_t bits[kWordsPerThread * kGroup];
    with_word<uint32_t>(params.conversion.from.size, [&](auto word) {
      Packed<sizeof word, kGroup> groups[kWordsPerThread] = {};
#pragma unroll
      for (uint32_t i = 0; i < kWordsPerThread; ++i) {
        if (items[i].dst) groups[i] = load<Packed<sizeof word, kGroup>>(items[i].src);
      }
#pragma unroll
      for (uint32_t i = 0; i < kWordsPerThread * kGroup; ++i)
        bits[i] = groups[i / kGroup].at(i % kGroup);
    });
    convert_items<kGroup, float>(params, items, bits);
    with_word<uint32_t>(params.conversion.to.size, [&](auto word) {
      using Group = Packed<sizeof word, kGroup>;
#pragma unroll
      for (uint32_t i = 0; i < kWordsPerThread; ++i) {
        if (items[i].dst) *reinterpret_cast<Group*>(items[i].dst) = Group::of(bits + i * kGroup);
      }
    });
  });
}

template <class Real, class Bits>
__device__ __forceinline__ void convert_elements(const ConvertParams<DirectPlan>& params) {
  const Conversion& conversion = params.conversion;
  for_each_task(params.slices, params.plan, blockIdx.x, [&](const Items& items) {
    const auto each = [&](auto body) {
#pragma unroll
      for (uint32_t i = 0; i < kWordsPerThread; ++i) {
        if (items[i].dst) body(i);
      }
    };
    Bits bits[kWordsPerThread] = {};
    if (conversion.aligned) {
      with_word<Bits>(conversion.from.size, [&](auto word) {
        each([&](uint32_t i) { bits[i] = load<decltype(word)>(items[i].src); });
      });
    } else {
#pragma unroll 1
      for (uint32_t byte = 0; byte < conversion.from.size; ++byte) {
        each([&](uint32_t i) { bits[i] |= Bits{items[i].src[byte]} << 8 * byte; });
      }
    }
    const bool exact = sizeof(Bits) == 8 && conversion.exact;
    if (exact && conversion.to.kind == Kind::kInteger) {
      map(bits, bits, [&](Bits it) { return saturate(conversion.from, conversion.to, it); });
    } else {
      if (exact) map(bits, bits, [&](Bits it) { return round_to_odd(conversion.from, it); });
      convert_items<1, Real>(params, items, bits);
    }
    if (conversion.aligned) {
      with_word<Bits>(conversion.to.size, [&](auto word) {
        each([&](uint32_t i) { *reinterpret_cast<decltype(word)*>(items[i].dst) = bits[i]; });
      });
    } else {
#pragma unroll 1
      for (uint32_t byte = 0; byte < conversion.to.size; ++byte) {
        each([&](uint32_t i) { items[i].dst[byte] = bits[i] >> 8 * byte; });
      }
    }
  });
}

// Where factors vary, a slice of the destination has no gaps, so an address gives its number.
template <class Element>
struct ConvertingReader {
  using Tile = copy::Tile<Element, ConvertingReader>;
  static constexpr uint32_t kRows = 1;

  const ConvertParams<TilePlan>& params;

  template <uint32_t kCount>
  __device__ __forceinline__ void read(const Tile& tile, Row row, uint32_t index, const uint8_t* to,
                                       uint32_t (&bits)[kCount], uint32_t item) const {
    const Conversion& conversion = params.conversion;
    with_word<uint32_t>(conversion.from.size, [&](auto word) {
      tile.template gather<kCount, decltype(word)>(row, index, bits, item);
    });
    float values[kCount];
    decode(conversion.from, bits, values);
    const auto number = static_cast<uint32_t>((to - tile.place.dst_slice) / Tile::kSize);
    scale<kCount>(conversion, params.slices.first + tile.place.slice, number, values);
    encode(conversion.to, values, bits);
  }

  __device__ __forceinline__ void store_vectors(const Tile& tile, Row row, uint32_t at, uint8_t* to,
                                                uint32_t item) const {
    uint32_t bits[Tile::kLength];
    read(tile, row, at / Tile::kSize, to, bits, item);
    const auto [words] = Packed<Tile::kSize, Tile::kLength>::of(bits);
    store_vector(to, {words[0], words[1], words[2], words[3]}, item);
  }

  __device__ __forceinline__ Element element(const Tile& tile, Row row, uint32_t index,
                                             const uint8_t* to, uint32_t item) const {
    uint32_t bits[1];
    read(tile, row, index, to, bits, item);
    return static_cast<Element>(bits[0]);
  }
};

HOSTLINE_KERNEL(hostline_convert_groups, ConvertParams<DirectPlan>, kThreads) {
  convert_groups(params);
}

HOSTLINE_KERNEL(hostline_convert_elements, ConvertParams<DirectPlan>, kThreads) {
  convert_elements<float, uint32_t>(params);
}

HOSTLINE_KERNEL(hostline_convert_wide, ConvertParams<DirectPlan>, kThreads) {
  convert_elements<double, uint64_t>(params);
}

#define HOSTLINE_CONVERT_TILED(size, Element)                                          \
  HOSTLINE_KERNEL(hostline_convert_tiled_##size, ConvertParams<TilePlan>, kThreads) {  \
    move_tiles<Element>(params.slices, params.plan, ConvertingReader<Element>{params}, \
                        blockIdx.x);                                                   \
  }

HOSTLINE_CONVERT_TILED(1, uint8_t)
HOSTLINE_CONVERT_TILED(2, uint16_t)
HOSTLINE_CONVERT_TILED(4, uint32_t)

}  // namespace hostline::copy
