// Layout copies, planned by rust/layout/src/gpu.
//
// The direct kernels move each word straight from its source to its destination. They serve small
// copies, and layouts that are already read and written in long runs. tiled.cuh describes the rest.
//
// Gathering one or two bytes at a time takes nearly all the instructions that a GPU can spare. So
// where neighbouring destination rows share the 32-bit words of the source, the packed kernels
// gather those words, and sort them into a vector for each row in registers.
//
// Each kernel has a twin for batches, which finds its jobs in a table.

#include <type_traits>

#include "tiled.cuh"

namespace hostline::copy {

template <class Word>
struct Direct {
  using Plan = DirectPlan;

  __device__ __forceinline__ static void run(const Slices& slices, const Plan& plan,
                                             uint32_t first) {
    for_each_task(slices, plan, first, [&](const Item(&items)[kWordsPerThread]) {
      Word words[kWordsPerThread] = {};
      // All loads are under way before the first store waits for one.
#pragma unroll
      for (uint32_t i = 0; i < kWordsPerThread; ++i) {
        if (!items[i].dst) continue;
        HOSTLINE_OBSERVE(kLoad, items[i].number, 0, items[i].src, sizeof(Word));
        words[i] = *reinterpret_cast<const Word*>(items[i].src);
      }
#pragma unroll
      for (uint32_t i = 0; i < kWordsPerThread; ++i) {
        if (!items[i].dst) continue;
        HOSTLINE_OBSERVE(kStore, items[i].number, 0, items[i].dst, sizeof(Word));
        *reinterpret_cast<Word*>(items[i].dst) = words[i];
      }
    });
  }
};

// What a thread gathers for one vector of each of `kRows` rows: word `i` has every row's element
// `i`.
template <class Element, uint32_t kRows>
struct Gathered {
  uint32_t words[4 * kRows];

  __device__ __forceinline__ uint4 vector(uint32_t row) const {
    return {pick(words, row), pick(words + kRows, row), pick(words + 2 * kRows, row),
            pick(words + 3 * kRows, row)};
  }

  // A row's elements from `kRows` words. Bytes are first paired, in a step that two rows share.
  __device__ __forceinline__ static uint32_t pick(const uint32_t* from, uint32_t row) {
    const uint32_t halves = row % 2 ? 0x7632 : 0x5410, pairs = row / 2 ? 0x7362 : 0x5140;
    if constexpr (kRows == 2) {
      return __byte_perm(from[0], from[1], halves);
    } else {
      return __byte_perm(__byte_perm(from[0], from[1], pairs), __byte_perm(from[2], from[3], pairs),
                         halves);
    }
  }
};

template <class Element>
struct Gathered<Element, 1> {
  union {
    Element words[kVector / sizeof(Element)];
    uint4 whole;
  };

  __device__ __forceinline__ uint4 vector(uint32_t) const { return whole; }
};

template <class Element, uint32_t kPackedRows = 1>
struct Tiled {
  using Plan = TilePlan;
  using Tile = copy::Tile<Element, Tiled>;
  static constexpr uint32_t kRows = kPackedRows;

  __device__ __forceinline__ static void run(const Slices& slices, const Plan& plan,
                                             uint32_t first) {
    move_tiles<Element>(slices, plan, Tiled{}, first);
  }

  // Stores the vector at byte `at` of `row` and of the rows that are packed with it.
  __device__ __forceinline__ void store_vectors(const Tile& tile, Row row, uint32_t at, uint8_t* to,
                                                uint32_t item) const {
    if (kRows == 1 && tile.has_unbroken_runs()) {
      return store_vector(to, tile.realign(row, at, item), item);
    }
    Gathered<Element, kRows> gathered;
    using Word = std::remove_extent_t<decltype(gathered.words)>;
    tile.template gather<Tile::kLength, Word>(row, at / Tile::kSize, gathered.words, item);
#pragma unroll
    for (uint32_t i = 0; i < kRows; ++i, to += tile.plan.dst_rows.loops[0].dst) {
      store_vector(to, gathered.vector(i), item);
    }
  }

  __device__ __forceinline__ Element element(const Tile& tile, Row row, uint32_t index,
                                             const uint8_t*, uint32_t item) const {
    Element element;
    tile.template gather<1, Element>(row, index, &element, item);
    return element;
  }
};

using Packed1 = Tiled<uint8_t, 4>;
using Packed2 = Tiled<uint16_t, 2>;

template <class Kernel>
__device__ __forceinline__ void run_batch(const BatchParams& batch) {
  uint32_t low = 0;
#pragma unroll 1
  for (uint32_t task = blockIdx.x; task < batch.tasks;) {
    for (uint32_t high = batch.count - 1; low < high;) {
      const uint32_t middle = (low + high) / 2;
      task < batch.jobs[middle].end ? high = middle : low = middle + 1;
    }
    const Job& job = batch.jobs[low];
    const uint8_t* plan = reinterpret_cast<const uint8_t*>(batch.jobs) + job.plan;
    Kernel::run(job.slices, *reinterpret_cast<const typename Kernel::Plan*>(plan),
                task - job.begin);
    task += (job.end - task + gridDim.x - 1) / gridDim.x * gridDim.x;
  }
}

#define HOSTLINE_COPY_KERNELS(name, Kernel)                               \
  HOSTLINE_KERNEL(hostline_copy_##name, Params<Kernel::Plan>, kThreads) { \
    Kernel::run(params.slices, params.plan, blockIdx.x);                  \
  }                                                                       \
  HOSTLINE_KERNEL(hostline_copy_##name##_batch, BatchParams, kThreads) {  \
    run_batch<Kernel>(params);                                            \
  }

HOSTLINE_COPY_KERNELS(direct_1, Direct<uint8_t>)
HOSTLINE_COPY_KERNELS(direct_2, Direct<uint16_t>)
HOSTLINE_COPY_KERNELS(direct_4, Direct<uint32_t>)
HOSTLINE_COPY_KERNELS(direct_8, Direct<uint64_t>)
HOSTLINE_COPY_KERNELS(direct_16, Direct<uint4>)
HOSTLINE_COPY_KERNELS(tiled_1, Tiled<uint8_t>)
HOSTLINE_COPY_KERNELS(tiled_2, Tiled<uint16_t>)
HOSTLINE_COPY_KERNELS(tiled_4, Tiled<uint32_t>)
HOSTLINE_COPY_KERNELS(tiled_8, Tiled<uint64_t>)
HOSTLINE_COPY_KERNELS(tiled_16, Tiled<uint4>)
HOSTLINE_COPY_KERNELS(packed_1, Packed1)
HOSTLINE_COPY_KERNELS(packed_2, Packed2)

}  // namespace hostline::copy
