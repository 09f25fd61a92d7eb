// Stream-ordered memory. A pool keeps what is freed until it is trimmed or the host synchronises.
#include "memory.hpp"
#include "streams.hpp"

namespace standin {
namespace {

struct Pool {
  int device;
  uint64_t release_threshold = 0;
  uint64_t used = 0, reserved = 0;
  std::shared_ptr<uint32_t> peers = std::make_shared<uint32_t>();
  std::deque<std::pair<size_t, std::shared_ptr<void>>> unused;  // Sizes, and their charges.

  void trim(uint64_t bytes_to_keep) {
    for (; !unused.empty() && reserved > bytes_to_keep; unused.pop_front()) {
      reserved -= unused.front().first;
    }
  }
};

using PoolPtr = std::shared_ptr<Pool>;

Table<CUmemoryPool, Pool> pools("memory_pools");

CUmemoryPool default_pool(int device) {
  static auto& handles = *new std::map<int, CUmemoryPool>;
  if (!handles.contains(device)) handles[device] = pools.add(std::make_shared<Pool>(Pool{device}));
  return handles[device];
}

// Unused memory is taken before the device is asked for more.
std::shared_ptr<void> charge_pool(const PoolPtr& pool, size_t size) {
  pool->trim(pool->reserved - std::min(pool->reserved, size));
  auto cost = charge(pool->device, size);
  pool->used += size;
  pool->reserved += size;
  return {nullptr, [pool, size, cost](void*) {
            pool->used -= size;
            pool->unused.emplace_back(size, cost);
          }};
}

// A graph's allocation keeps its address, and comes to life in each launch.
std::shared_ptr<void> give_to_graph(const AllocationPtr& allocation, const Capture& capture) {
  graphs.get(capture.graph)->has_memory_nodes = true;
  allocation->owned_by_graph = true;
  return {nullptr, [allocation](void*) {
            allocation->owned_by_graph = false;
            if (!*allocation->live) forget(*allocation);
          }};
}

CUdeviceptr allocate_in_order(const PoolPtr& pool, size_t size, const StreamPtr& stream) {
  require(device_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED), CUDA_ERROR_NOT_SUPPORTED);
  if (size == 0) return 0;
  auto cost = stream->capture ? charge(pool->device, size) : charge_pool(pool, size);
  AllocationPtr allocation = allocate(Kind::Pooled, pool->device, size, cost);
  allocation->pool_peers = pool->peers;
  *allocation->live = false;
  if (stream->capture) {
    enqueue(stream, [allocation, owner = give_to_graph(allocation, *stream->capture)](Context&) {
      *allocation->live = true;
      return CUDA_SUCCESS;
    });
  } else {
    append(stream, predecessors(*stream), {}, [allocation] { *allocation->live = true; });
  }
  return allocation->base;
}

}  // namespace

void trim_pools() {
  for (auto& [handle, pool] : pools.all()) pool->trim(pool->release_threshold);
}

}  // namespace standin

using namespace standin;

CUresult cuMemAllocAsync(CUdeviceptr* pointer, size_t size, CUstream handle) {
  return api(__func__, [&] {
    StreamPtr stream = use_stream(handle);
    *pointer = allocate_in_order(pools.get(default_pool(stream->context->device)), size, stream);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* pointer, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  return api(__func__,
             [&] { *pointer = allocate_in_order(pools.get(pool), size, use_stream(stream)); });
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream handle) {
  return api(__func__, [&] {
    StreamPtr stream = use_stream(handle);
    require(device_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED), CUDA_ERROR_NOT_SUPPORTED);
    if (!pointer) return;
    AllocationPtr allocation = starting_at(pointer, {Kind::Device, Kind::Pooled});
    if (!stream->capture) {
      allocation->free_is_queued = !allocation->owned_by_graph;
      append(stream, predecessors(*stream), {}, [allocation] { forget(*allocation); });
      return;
    }
    require(allocation->owned_by_graph);
    enqueue(stream, [allocation](Context&) {
      std::lock_guard guard(driver_lock);
      forget(*allocation);
      return CUDA_SUCCESS;
    });
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return api(__func__, [&] { *pool = default_pool(context_of(device).device); });
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  return api(__func__, [&] { *pool = default_pool(context_of(device).device); });
}

CUresult cuMemPoolCreate(CUmemoryPool* handle, const CUmemPoolProps* properties) {
  return api(__func__, [&] {
    refuse_unsafe_call_under_capture();
    require(device_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED), CUDA_ERROR_NOT_SUPPORTED);
    require(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    require(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_NOT_SUPPORTED);
    *handle = pools.add(std::make_shared<Pool>(Pool{context_of(properties->location.id).device}));
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  return api(__func__, [&] { pools.take(handle); });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return api(__func__, [&] {
    refuse_unsafe_call_under_capture();
    PoolPtr pool = pools.get(handle);
    require(value);
    if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return;
    pool->release_threshold = *static_cast<uint64_t*>(value);
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return api(__func__, [&] {
    PoolPtr pool = pools.get(handle);
    std::map<CUmemPool_attribute, uint64_t> values{
        {CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, pool->release_threshold},
        {CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool->reserved},
        {CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool->used}};
    require(values.contains(attribute), CUDA_ERROR_NOT_SUPPORTED);
    *static_cast<uint64_t*>(value) = values[attribute];
  });
}

// Also covers the allocations that the pool has made already.
CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc* access, size_t count) {
  return api(__func__, [&] {
    refuse_unsafe_call_under_capture();
    PoolPtr pool = pools.get(handle);
    for (size_t i = 0; i < count; ++i) {
      require(access[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE);
      int device = context_of(access[i].location.id).device;
      require(device == pool->device || setting("STANDIN_PEER_ACCESS", 1),
              CUDA_ERROR_INVALID_DEVICE);
      *pool->peers &= ~(1u << device);
      if (access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) *pool->peers |= 1u << device;
    }
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t bytes_to_keep) {
  return api(__func__, [&] {
    refuse_unsafe_call_under_capture();
    pools.get(handle)->trim(bytes_to_keep);
  });
}
