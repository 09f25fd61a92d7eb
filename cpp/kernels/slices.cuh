// The loop round a plan: which slices move, where they lie, and how a bounded grid shares them.
//
// Work is cut into tasks, each for one block, and a block takes every `gridDim.x`th. A thread
// checks each index and count that it reads and then uses that very value, so whatever else
// writes to them meanwhile, nothing outside the arrays is touched.
#pragma once

#include "copy_params.cuh"

// The kernels' tests define this to count sectors and bank conflicts. Accesses with one `item / 32`
// and one `part` belong to one instruction of a warp.
#ifndef HOSTLINE_OBSERVE
#define HOSTLINE_OBSERVE(access, item, part, address, bytes)
#endif

namespace hostline::copy {

// The first word of a status has one of these in its low bits, and the offending value above them.
// A value that does not fit there is clamped, and the second word has all of it.
enum Fault : uint64_t { kSourceIndex = 1, kDestinationIndex, kCount, kUnequalCounts };
constexpr uint32_t kFaultBits = 3;

__device__ __forceinline__ void report(const Slices& slices, Fault fault, int64_t value) {
  constexpr int64_t kMost = INT64_MAX >> kFaultBits;
  auto* status = static_cast<volatile uint64_t*>(slices.status);
  if (!status) return;
  if (value >= kMost || value <= -kMost) {
    status[1] = static_cast<uint64_t>(value);
    value = value > 0 ? kMost : -kMost;
  }
  status[0] = static_cast<uint64_t>(value) << kFaultBits | fault;
}

template <class Word>
__device__ __forceinline__ Word load(const uint8_t* address) {
  return *reinterpret_cast<const Word*>(address);
}

__device__ __forceinline__ int64_t read_one(const Integers& integer) {
  const uint8_t* address = integer.address;
  if (integer.size == 8) return load<int64_t>(address);
  const uint32_t bits = integer.size == 4   ? load<uint32_t>(address)
                        : integer.size == 2 ? load<uint16_t>(address)
                                            : *address;
  const int64_t sign = int64_t{integer.is_signed} << (8 * integer.size - 1);
  return (bits ^ sign) - sign;
}

// How many of this launch's slices move.
__device__ __forceinline__ uint32_t moving_slices(const Slices& slices) {
  if (slices.condition.address && read_one(slices.condition) == 0) return 0;
  const Integers &src = slices.src.count, &dst = slices.dst.count;
  if (!src.address && !dst.address) return slices.span.value;
  const int64_t limit = slices.limit, count = read_one(src.address ? src : dst);
  int64_t other = slices.all ? limit : count;
  if (src.address && dst.address && src.address != dst.address) other = read_one(dst);
  const bool fits = count >= 0 && count <= limit;
  if (!fits || other < 0 || other > limit) {
    report(slices, kCount, fits ? other : count);
  } else if (count != other) {
    constexpr int64_t kMost = (1 << 30) - 1;
    report(slices, kUnequalCounts,
           (count < kMost ? count : kMost) << 30 | (other < kMost ? other : kMost));
  } else if (count > slices.first) {
    return count - slices.first < slices.span.value ? count - slices.first : slices.span.value;
  }
  return 0;
}

__device__ __forceinline__ int64_t index_at(const Integers& index, int64_t position) {
  if (!index.address) return position;
  const uint8_t* address = index.address + position * index.stride;
  return index.size == 8 ? load<int64_t>(address) : load<int32_t>(address);
}

// Sets the offsets of one of this launch's slices, unless an index is out of range.
__device__ __forceinline__ bool locate_slice(const Slices& slices, uint32_t slice,
                                             Offsets& offsets) {
  if (!slices.selected) return true;
  const int64_t from = index_at(slices.src.index, slices.first + slice);
  const int64_t to = index_at(slices.dst.index, slices.first + slice);
  const bool fits = static_cast<uint64_t>(from) < static_cast<uint64_t>(slices.src.extent);
  if (!fits || static_cast<uint64_t>(to) >= static_cast<uint64_t>(slices.dst.extent)) {
    report(slices, fits ? kDestinationIndex : kSourceIndex, fits ? to : from);
    return false;
  }
  offsets.src = from * slices.src.stride;
  offsets.dst = to * slices.dst.stride;
  return true;
}

// One word of a direct kernel. It is not to be moved if `dst` is null.
struct Item {
  const uint8_t* src;
  uint8_t* dst;
  uint32_t slice, number;  // the word's number within the slice
};

// Gives `body` this thread's words in task `first`, and in every `gridDim.x`th after it.
template <class Body>
__device__ __forceinline__ void for_each_task(const Slices& slices, const DirectPlan& plan,
                                              uint32_t first, Body body) {
  constexpr uint32_t kTask = kThreads * kWordsPerThread;
  const uint32_t count = moving_slices(slices), words = plan.count;
  const uint32_t end =
      words * (count == 0 || slices.inner.value == words ? count : slices.span.value);
#pragma unroll 1
  for (uint32_t start = first * kTask + threadIdx.x; start < end; start += gridDim.x * kTask) {
    Item items[kWordsPerThread] = {};
#pragma unroll
    for (uint32_t i = 0; i < kWordsPerThread; ++i) {
      Item& item = items[i];
      item.number = start + i * kThreads;
      if (item.number >= end) break;
      Offsets slice{};
      if (slices.selected) {
        const uint32_t inner = slices.inner.take(item.number);
        item.slice = slices.span.take(item.number);
        item.number = item.number * slices.inner.value + inner;
        if (item.slice >= count || !locate_slice(slices, item.slice, slice)) continue;
      }
      const Offsets word = plan.locate(item.number);
      item.src = slices.src.address + (slice.src + word.src);
      item.dst = slices.dst.address + (slice.dst + word.dst);
    }
    body(items);
  }
}

}  // namespace hostline::copy
