// Allocation and release of device and pinned memory.
#include <sys/mman.h>
#include <unistd.h>

#include "memory.hpp"
#include "streams.hpp"
#include "strictness.hpp"

namespace standin {

// New memory is not zero on a GPU. Only its start is spoilt here, since untouched pages are free.
constexpr size_t kSpoiltBytes = 1 << 20;

AllocationPtr allocate(Kind kind, int device, size_t size, std::shared_ptr<void> cost) {
  require(size > 0);
  // The extra page keeps an overrun from landing in the next allocation.
  size_t length = size + getpagesize();
  void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  memset(pages, 0xA5, std::min(size, kSpoiltBytes));
  if (kind != Kind::Pinned) mprotect(pages, length, PROT_NONE);
  std::shared_ptr<void> backing(pages, [cost, length](void* start) { retire(start, length); });
  auto base = reinterpret_cast<uintptr_t>(pages);
  return allocations[base] =
             std::make_shared<Allocation>(Allocation{kind, base, size, device, backing});
}

AllocationPtr starting_at(uintptr_t base, std::set<Kind> kinds, CUresult error) {
  AllocationPtr allocation = allocation_at(base);
  if (allocation && allocation->base == base && kinds.contains(allocation->kind) &&
      !allocation->free_is_queued) {
    return allocation;
  }
  report("that is not the start of a live allocation of this kind");
  throw error;
}

}  // namespace standin

using namespace standin;

namespace {

// It puts the devices' address of registered memory outside the host's address space.
constexpr uintptr_t kAliasOffset = uintptr_t(1) << 60;

void* allocate_pinned(size_t size) {
  refuse_unsafe_call_under_capture();
  int device = current_context().device;
  return reinterpret_cast<void*>(allocate(Kind::Pinned, device, size, charge(kHost, size))->base);
}

void release(const AllocationPtr& allocation) {
  current_context();
  refuse_unsafe_call_under_capture();
  Choice choice = allocation->on_host() ? Choice::FreeWaits : Choice::DeviceFreeWaits;
  if (allocation->kind != Kind::Pooled) perhaps_drain(choice, contexts[allocation->device]);
  forget(*allocation);
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t size) {
  return api(__func__, [&] {
    refuse_unsafe_call_under_capture();
    int device = current_context().device;
    *pointer = allocate(Kind::Device, device, size, charge(device, size))->base;
  });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return api(__func__, [&] {
    if (pointer) release(starting_at(pointer, {Kind::Device, Kind::Pooled}));
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  return api(__func__, [&] { *pointer = allocate_pinned(size); });
}

CUresult cuMemAllocHost(void** pointer, size_t size) {
  return api(__func__, [&] { *pointer = allocate_pinned(size); });
}

CUresult cuMemFreeHost(void* pointer) {
  return api(__func__, [&] {
    if (pointer) release(starting_at(uintptr_t(pointer), {Kind::Pinned}));
  });
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) {
  return api(__func__, [&] {
    Context& context = current_context();
    auto base = reinterpret_cast<uintptr_t>(pointer);
    refuse_unsafe_call_under_capture();
    require(pointer && size > 0);
    perhaps_drain(Choice::MappingWaits, context);
    require(!overlaps_allocation(base, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    allocations[base] = std::make_shared<Allocation>(
        Allocation{Kind::Registered, base, size, context.device, charge(kHost, size)});
    if (!device_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)) {
      allocations[base]->device_offset = kAliasOffset;
    }
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return api(__func__, [&] {
    release(
        starting_at(uintptr_t(pointer), {Kind::Registered}, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED));
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* device_pointer, void* pointer, unsigned flags) {
  return api(__func__, [&] {
    current_context();
    AllocationPtr allocation = allocation_at(uintptr_t(pointer));
    require(flags == 0 && allocation && allocation->on_host());
    *device_pointer = uintptr_t(pointer) + allocation->device_offset;
  });
}
