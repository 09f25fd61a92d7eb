// The arguments of the copy kernels. rust/layout/src/gpu/params.rs has the same structs, field for
// field, and fills them. Offsets and strides are in bytes.
#pragma once

#include "kernel.cuh"

namespace hostline::copy {

constexpr uint32_t kThreads = 256;
constexpr uint32_t kWordsPerThread = 4;  // in one task of a direct kernel
constexpr uint32_t kGroup = 4;           // the elements that a direct kernel converts as one word
constexpr uint32_t kVector = 16;         // the widest access
constexpr uint32_t kSector = 32;         // the unit in which the L2 cache reads and writes
constexpr uint32_t kTileBytes = 25088;   // with the tables, 32 KiB of shared memory
constexpr uint32_t kMaxRows = kThreads;
constexpr uint32_t kMaxPeriod = 384;

// Divides numbers below 2^31 by a multiplication and a shift.
struct Divisor {
  uint32_t value, magic, shift;

  // Returns the remainder, and leaves the quotient in `number`.
  __device__ uint32_t take(uint32_t& number) const {
    const uint32_t whole = number;
    number = __umulhi(2 * whole, magic) >> shift;
    return whole - number * value;
  }
};

struct Offsets {
  int64_t src, dst;
  int32_t shared;
};

struct Loop {
  Divisor extent;
  int32_t shared;
  int64_t src, dst;

  __device__ void advance(Offsets& offsets, uint32_t steps) const {
    offsets.src += steps * src;
    offsets.dst += steps * dst;
    offsets.shared += static_cast<int32_t>(steps) * shared;
  }
};

// Several axes numbered by one index, innermost first.
template <uint32_t kMaxRank>
struct LoopNest {
  uint32_t rank, count;  // the rank is at least 1
  Loop loops[kMaxRank];

  // The outermost axis does not wrap, so an index may pass `count`.
  __device__ Offsets locate(uint32_t index) const {
    Offsets offsets{};
#pragma unroll 1
    for (uint32_t axis = 0; axis + 1 < rank; ++axis) {
      loops[axis].advance(offsets, loops[axis].extent.take(index));
    }
    loops[rank - 1].advance(offsets, index);
    return offsets;
  }
};

// Aligned integers in memory, or none if the address is null.
struct Integers {
  const uint8_t* address;
  int64_t stride;
  uint32_t size, is_signed;
};

// One side of a copy. Slice `i` begins `stride` times `index[i]` (or `i`) from the address.
struct Side {
  uint8_t* address;
  int64_t extent, stride;
  Integers index, count;
};

// The loop round a plan, which describes one slice. A copy without selections is one slice.
struct Slices {
  Side src, dst;
  Integers condition;  // nothing moves if it is zero
  uint64_t* status;    // in the host's memory, for a bad index or count
  int64_t limit;       // of the whole copy's count
  int64_t first;       // the first slice of this launch
  Divisor span;        // how many slices it has from there
  uint32_t selected;   // whether either side is a selection
  uint32_t all;        // whether one side has a fixed count, which the other's must equal
  // A direct kernel goes through this many words, then through the slices, then through the rest.
  Divisor inner;
};

using DirectPlan = LoopNest<30>;  // over the words

// An axis that takes several tiles, each more than one element long. Its last tile is moved back
// to end with the axis, so that every tile is whole; where two overlap, both write the same bytes.
struct Cut {
  Loop tiles;
  int64_t src_back, dst_back;
};

struct TilePlan {
  int64_t src_begin, src_end;    // the memory of a slice of the source, from its first word
  int64_t tile_begin, tile_end;  // all that a tile may load, from the lowest byte of its first run

  // From a tile's number to its place: the cuts vary fastest.
  Cut cuts[2];
  LoopNest<24> grid;

  // A tile is rows of one run each, on either side.
  LoopNest<8> src_rows, dst_rows;
  LoopNest<9> dst_run;

  int32_t src_run_begin;  // below zero where the run has negative strides
  uint32_t src_run_bytes;
  Divisor src_vectors;  // the most aligned vectors that a source run touches

  // Shared memory keeps vector `v` at `v ^ (v >> swizzle_shift & 7)`; a shift of 0 turns that off.
  uint32_t swizzle_shift;

  // Every `period` elements, a destination run repeats its pattern `period_shared` further on.
  Divisor period;
  int32_t period_shared;

  // Stores are numbered by lane, then by destination row or packed group of rows, then by their
  // place in the row.
  Divisor lanes, rows;
  uint32_t inner_stores, outer_stores;  // outer tiles are the first and last along the halo's cut

  // Along this cut (2 for none), tiles lie `step_bytes` apart and reach a little further, so that
  // each finishes the destination sectors that it begins. A partly written sector costs a read.
  uint32_t halo_cut, step_bytes;

  uint32_t ragged;       // whether runs may begin or end inside a vector
  uint32_t elementwise;  // whether runs are too short for vectors, or have gaps
  int64_t dst_stride;    // between the elements of a run

  Divisor tiles;  // in a slice
  uint32_t unused;
};

template <class Plan>
struct Params {
  Slices slices;
  Plan plan;
};

// A batch is a table in the GPU's memory: its jobs, and then their plans. The tasks of all jobs
// are numbered through.
struct Job {
  Slices slices;
  uint64_t plan;  // from the start of the table
  uint32_t begin, end;
};

struct BatchParams {
  const Job* jobs;
  uint32_t count, tasks;
};

// How a type holds its numbers. `kSmall` is any other float of one byte that has a sign.
enum class Kind : uint32_t {
  kBool,
  kInteger,
  kSingle,
  kDouble,
  kHalf,
  kBrain,
  kE4M3,
  kE5M2,
  kSmall,
  kExponent
};

struct Format {
  Kind kind;
  uint32_t size;
  uint32_t sign;  // the bit, or 0; an integer of 8 bytes has 1

  // Floats of one byte, and float16.
  uint32_t shift;                   // from the mantissa to float32's
  uint32_t largest, infinity, nan;  // codes; 0 for no infinity
  float unit, inverse;              // 2^(127 - bias) and 2^(bias - 127)
  float smallest_normal;
  float low, high;  // where values are clamped, in a small integer too

  int64_t lowest;  // of an integer
  uint64_t highest;
};

// A scale or a bias: aligned elements of the arithmetic's type, or if there are none, one value.
struct Factor {
  const uint8_t* address;
  int64_t stride;  // from slice to slice
  double value;
};

struct Conversion {
  Format from, to;
  Factor scale, bias;
  // From an element's number in the destination's order to its scale (`src`) and bias (`dst`).
  LoopNest<30> factors;
  uint32_t first;    // the number of this launch's first element
  uint32_t varies;   // whether either factor does within a slice
  uint32_t exact;    // whether an integer goes, with neither factor, to any type but float64
  uint32_t aligned;  // whether all elements are
};

template <class Plan>
struct ConvertParams {
  Slices slices;
  Plan plan;
  Conversion conversion;
};

static_assert(sizeof(Slices) == 224 && sizeof(DirectPlan) == 968 && sizeof(TilePlan) == 1840 &&
              sizeof(Job) == 240 && sizeof(Conversion) == 1160);

}  // namespace hostline::copy
