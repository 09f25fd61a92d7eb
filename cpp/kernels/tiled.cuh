// In a tiled kernel a task is one tile: a box over several axes that consists of long runs on both
// sides. The source's runs go to shared memory as they are, in aligned vectors, with their small
// gaps and in whichever direction they run. Each thread then gathers the elements of one aligned
// destination vector at a time. Tables in shared memory keep the axes out of both loops.
#pragma once

#include "slices.cuh"

namespace hostline::copy {

// Starts to copy a vector from global to shared memory; `await_vectors` waits for all of them.
__device__ __forceinline__ void fetch_vector(uint8_t* shared, const uint8_t* global) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(address), "l"(global));
#else
  *reinterpret_cast<uint4*>(shared) = *reinterpret_cast<const uint4*>(global);
#endif
}

__device__ __forceinline__ void await_vectors() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

__device__ __forceinline__ void store_vector(uint8_t* to, uint4 vector,
                                             [[maybe_unused]] uint32_t item) {
  HOSTLINE_OBSERVE(kStore, item, 0, to, kVector);
  *reinterpret_cast<uint4*>(to) = vector;
}

__device__ __forceinline__ uint32_t low_bits(const void* address) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address));
}

// Where a row starts, from the start of the tile. One word, so that one access fetches it.
struct Row {
  int64_t packed;

  __device__ static Row at(int64_t global, int32_t shared) {
    return {global * 0x10000 + static_cast<uint16_t>(shared)};
  }
  __device__ int64_t global() const { return packed >> 16; }
  __device__ int32_t shared() const { return static_cast<int16_t>(packed); }
};

// Where in shared memory the elements of a destination run lie, from the start of their row.
// `pairs[i][h]` holds elements `h * kLength + i` and the next. With `i` reaching into the following
// vector, any vector's offsets are one column, and the lanes of a warp read neighbouring words.
template <uint32_t kLength>
struct Pattern {
  static constexpr int32_t kBias = 0x8000;  // makes every offset an unsigned 16-bit number
  static constexpr uint32_t kColumns = kMaxPeriod / kLength | 8;

  union Pair {
    uint32_t both;
    uint16_t each[2];
  } pairs[2 * kLength][kColumns];

  __device__ void set(uint32_t element, int32_t offset) {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
#pragma unroll
      for (uint32_t back = 0; back < 2; ++back) {
        // What lies before the first column wraps round to a huge one.
        const uint32_t column = (element - half) / kLength - back;
        const uint32_t row = (element - half) % kLength + back * kLength;
        if (column < kColumns) pairs[row][column].each[half] = offset + kBias;
      }
    }
  }
};

// Where a tile lies. One thread finds out, so that a block agrees even if an index is changing.
struct Place {
  enum : uint8_t { kMoves, kSkipped, kPastTheEnd } state;
  bool first, last;  // along the halo's cut
  bool at_an_end;    // whether some vector that it loads may reach outside the source's memory
  uint32_t slice;
  const uint8_t *src_slice, *src;  // the slice's first word; the lowest byte of the first run
  uint8_t *dst_slice, *dst;

  __device__ __forceinline__ void find(const Slices& slices, const TilePlan& plan, uint32_t task) {
    uint32_t index = plan.tiles.take(task);
    state = task >= moving_slices(slices) ? kPastTheEnd : kSkipped;
    Offsets offsets{};
    if (state == kPastTheEnd || !locate_slice(slices, task, offsets)) return;
    state = kMoves, slice = task, first = last = true;
    src_slice = slices.src.address + offsets.src;
    dst_slice = slices.dst.address + offsets.dst;
    offsets = {};
#pragma unroll
    for (uint32_t axis = 0; axis < 2; ++axis) {
      const Cut& cut = plan.cuts[axis];
      const uint32_t along = cut.tiles.extent.take(index);
      const bool ends = along + 1 == cut.tiles.extent.value;
      cut.tiles.advance(offsets, along);
      if (ends) offsets.src -= cut.src_back, offsets.dst -= cut.dst_back;
      if (axis == plan.halo_cut) first = along == 0, last = ends;
    }
    const Offsets outer = plan.grid.locate(index);
    const int64_t offset = offsets.src + outer.src + plan.src_run_begin;
    at_an_end = offset + plan.tile_begin < plan.src_begin || offset + plan.tile_end > plan.src_end;
    src = src_slice + offset;
    dst = dst_slice + (offsets.dst + outer.dst);
  }
};

// A block's shared memory, but for the tile itself.
template <class Element>
struct Tables {
  Row src_rows[kMaxRows], dst_rows[kMaxRows];
  Pattern<kVector / sizeof(Element)> pattern;
  Place place;
};

// `Element` is the destination's. `Reader` makes its vectors and elements from shared memory.
template <class Element, class Reader>
struct Tile {
  static constexpr uint32_t kSize = sizeof(Element);
  static constexpr uint32_t kLength = kVector / kSize;
  using RunPattern = Pattern<kLength>;

  const TilePlan& plan;
  const Reader& reader;
  uint8_t* data;
  Tables<Element>& tables;
  const Place place;

  // The first element's place in shared memory.
  __device__ __forceinline__ int32_t origin() const {
    return static_cast<int32_t>(low_bits(place.src) % kVector) - plan.src_run_begin;
  }

  // Spreads what a warp gathers over the banks. Works on two 16-bit places at once.
  __device__ __forceinline__ uint32_t swizzle(uint32_t places) const {
    return places ^ (places >> plan.swizzle_shift & (plan.swizzle_shift ? 0x00700070 : 0));
  }

  // A byte's place in shared memory equals its address modulo 16, so any run moves in vectors.
  template <bool kAtAnEnd>
  __device__ __forceinline__ void load() const {
    const uint32_t items = plan.src_rows.count * plan.src_vectors.value;
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < items; item += kThreads) {
      uint32_t index = item;
      const uint32_t vector = plan.src_vectors.take(index);
      const Row row = tables.src_rows[index];
      const uint32_t start = low_bits(place.src) % kVector + row.shared();
      const auto at = static_cast<int32_t>(vector * kVector - start % kVector);
      if (at >= static_cast<int32_t>(plan.src_run_bytes)) continue;
      const uint8_t* from = place.src + (row.global() + at);
      uint8_t* to = data + swizzle(start + at);
      HOSTLINE_OBSERVE(kLoad, item, 0, from, kVector);
      if constexpr (kAtAnEnd) {
        const uint8_t* const begin = place.src_slice + plan.src_begin;
        const uint8_t* const end = place.src_slice + plan.src_end;
        if (from < begin || from + kVector > end) {
#pragma unroll 1
          for (uint32_t byte = 0; byte < kVector; ++byte) {
            if (from + byte >= begin && from + byte < end) to[byte] = from[byte];
          }
          continue;
        }
      }
      fetch_vector(to, from);
    }
  }

  __device__ __forceinline__ void list_destination() const {
    if (threadIdx.x < plan.dst_rows.count) {
      const Offsets row = plan.dst_rows.locate(threadIdx.x);
      tables.dst_rows[threadIdx.x] = Row::at(row.dst, row.shared);
    }
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < plan.period.value + kLength; i += kThreads) {
      tables.pattern.set(i, plan.dst_run.locate(i).shared);
    }
  }

  // Reads at `kCount` elements of a destination row, from element `index` of its run.
  template <uint32_t kCount, class Word, class Held>
  __device__ __forceinline__ void gather(Row row, uint32_t index, Held* words,
                                         [[maybe_unused]] uint32_t item) const {
    const uint32_t phase = plan.period.take(index);
    const uint32_t base = origin() + row.shared() + index * plan.period_shared - RunPattern::kBias;
#pragma unroll
    for (uint32_t i = 0; i < kCount; i += 2) {
      const auto& pair = tables.pattern.pairs[phase % kLength + i][phase / kLength];
      const uint32_t places =
          swizzle(kCount > 1 ? pair.both + base * 0x10001 : pair.each[0] + base);
#pragma unroll
      for (uint32_t half = 0; half < (kCount > 1 ? 2 : 1); ++half) {
        const uint8_t* from = data + (half ? places >> 16 : places & 0xffff);
        HOSTLINE_OBSERVE(kGather, item, 2 * (i + half) + (kCount < kLength), from, sizeof(Word));
        words[i + half] = *reinterpret_cast<const Word*>(from);
      }
    }
  }

  // Whether runs of small elements are in one piece in shared memory too, if not aligned there.
  __device__ __forceinline__ bool has_unbroken_runs() const {
    return kSize < 4 && plan.period.value == 1 && plan.period_shared == kSize;
  }

  // Reads the vector at byte `at` of an unbroken run, from the five words that hold it.
  __device__ __forceinline__ uint4 realign(Row row, uint32_t at,
                                           [[maybe_unused]] uint32_t item) const {
    const uint32_t start = origin() + row.shared() + at;
    uint32_t words[5];
#pragma unroll
    for (uint32_t i = 0; i < 5; ++i) {
      const uint8_t* from = data + swizzle((start + (i < 4 ? 4 * i : kVector - 1)) & ~3u);
      HOSTLINE_OBSERVE(kGather, item, 2 * i, from, 4);
      words[i] = *reinterpret_cast<const uint32_t*>(from);
    }
    const auto word = [&](uint32_t i) {
      return __byte_perm(words[i], words[i + 1], 0x3210 + 0x1111 * (start % 4));
    };
    return {word(0), word(1), word(2), word(3)};
  }

  // The offset in a row at which this tile's whole vectors begin.
  __device__ __forceinline__ uint32_t vectors_begin(const uint8_t* row) const {
    return -low_bits(row) & (place.first ? kVector - 1 : kSector - 1);
  }

  __device__ __forceinline__ void store_vectors() const {
    const uint32_t items = place.first || place.last ? plan.outer_stores : plan.inner_stores;
    const uint32_t run_bytes = plan.dst_run.count * kSize;
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < items; item += kThreads) {
      uint32_t index = item;
      const uint32_t lane = plan.lanes.take(index);
      const Row row = tables.dst_rows[plan.rows.take(index) * Reader::kRows];
      uint8_t* to = place.dst + row.global();
      const uint32_t at = vectors_begin(to) + (index * plan.lanes.value + lane) * kVector;
      const uint32_t step = plan.step_bytes;
      const uint32_t end = place.last ? run_bytes : step + -(low_bits(to) + step) % kSector;
      if (at + kVector > end) continue;
      reader.store_vectors(*this, row, at, to + at, item);
    }
  }

  __device__ __forceinline__ void store_element(Row row, uint32_t index, uint32_t item) const {
    uint8_t* to = place.dst + (row.global() + index * plan.dst_stride);
    HOSTLINE_OBSERVE(kStore, item, 1, to, kSize);
    *reinterpret_cast<Element*>(to) = reader.element(*this, row, index, to, item);
  }

  // The elements before each row's first vector and after its last.
  __device__ __forceinline__ void store_ragged_ends() const {
    const uint32_t length = plan.dst_run.count;
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < plan.dst_rows.count * 2 * kLength; item += kThreads) {
      const Row row = tables.dst_rows[item / (2 * kLength)];
      const uint8_t* to = place.dst + row.global();
      const bool head = item % (2 * kLength) < kLength;
      const uint32_t bytes = head ? vectors_begin(to) : (low_bits(to) + length * kSize) % kVector;
      const uint32_t i = item % kLength;
      if ((head ? place.first : place.last) && i * kSize < bytes) {
        store_element(row, head ? i : length - 1 - i, item);
      }
    }
  }

  __device__ __forceinline__ void store_elements() const {
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < plan.outer_stores; item += kThreads) {
      uint32_t row = item;
      const uint32_t index = plan.lanes.take(row);
      store_element(tables.dst_rows[row], index, item);
    }
  }
};

// Does task `first`, and every `gridDim.x`th after it.
template <class Element, class Reader>
__device__ __forceinline__ void move_tiles(const Slices& slices, const TilePlan& plan,
                                           const Reader& reader, uint32_t first) {
  alignas(128) __shared__ uint8_t data[kTileBytes];
  __shared__ Tables<Element> tables;

  if (threadIdx.x < plan.src_rows.count) {
    const Offsets row = plan.src_rows.locate(threadIdx.x);
    tables.src_rows[threadIdx.x] = Row::at(row.src, row.shared);
  }
#pragma unroll 1
  for (uint32_t task = first; task < plan.tiles.value * slices.span.value; task += gridDim.x) {
    if (threadIdx.x == kThreads - 1) tables.place.find(slices, plan, task);
    __syncthreads();
    const Tile<Element, Reader> tile{plan, reader, data, tables, tables.place};
    if (tile.place.state == Place::kMoves) {
      tile.place.at_an_end ? tile.template load<true>() : tile.template load<false>();
    }
    if (task == first) tile.list_destination();
    await_vectors();
    __syncthreads();
    if (tile.place.state == Place::kPastTheEnd) return;
    if (tile.place.state == Place::kSkipped) continue;
    if (Reader::kRows == 1 && plan.elementwise) {
      tile.store_elements();
      continue;
    }
    tile.store_vectors();
    if (plan.ragged && (tile.place.first || tile.place.last)) tile.store_ragged_ends();
  }
}

}  // namespace hostline::copy
