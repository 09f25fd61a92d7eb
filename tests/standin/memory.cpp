// Which addresses are what, and who may touch them.
#include "memory.hpp"

#include <sys/mman.h>

namespace standin {
namespace {

constexpr size_t kRetiredRanges = 256;
auto& retired = *new std::deque<std::pair<void*, size_t>>;

void protect(const Allocation& allocation, int protection) {
  if (allocation.on_host()) return;
  if (mprotect(reinterpret_cast<void*>(allocation.base), allocation.size, protection) != 0) {
    perror("stand-in libcuda: mprotect");
    abort();
  }
}

}  // namespace

AllocationPtr allocation_at(uintptr_t address) {
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  AllocationPtr& allocation = std::prev(next)->second;
  return address < allocation->end() ? allocation : nullptr;
}

bool overlaps_allocation(uintptr_t base, size_t size) {
  auto next = allocations.lower_bound(base);
  return allocation_at(base) || (next != allocations.end() && next->first < base + size);
}

void forget(const Allocation& allocation) {
  *allocation.live = false;
  uintptr_t base = allocation.base;
  if (!allocation.owned_by_graph) allocations.erase(base);
}

void retire(void* pages, size_t length) {
  mmap(pages, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  retired.emplace_back(pages, length);
  if (retired.size() <= kRetiredRanges) return;
  munmap(retired.front().first, retired.front().second);
  retired.pop_front();
}

bool was_retired(uintptr_t address) {
  return std::ranges::any_of(
      retired, [&](auto& range) { return address - uintptr_t(range.first) < range.second; });
}

Budget& budget_of(int device) {
  static auto& budgets = *new std::map<int, Budget>;
  return budgets.try_emplace(device, Budget{size_t(8) << 30}).first->second;
}

std::shared_ptr<void> charge(int device, size_t bytes) {
  Budget& budget = budget_of(device);
  require(bytes <= budget.limit && budget.used <= budget.limit - bytes, CUDA_ERROR_OUT_OF_MEMORY);
  int64_t& total = gauge(device == kHost ? "pinned_bytes" : "device_bytes");
  budget.used += bytes;
  total += bytes;
  return {nullptr, [&budget, &total, bytes](void*) {
            budget.used -= bytes;
            total -= bytes;
          }};
}

Access::~Access() {
  std::lock_guard guard(driver_lock);
  for (auto& allocation : opened_) {
    if (--allocation->users == 0) protect(*allocation, PROT_NONE);
  }
  opened_.clear();
  wake_waiters();
}

bool Allocation::admits(const Context& context, bool write) const {
  if (kind == Kind::Mapped) return (write ? writers : readers) >> context.device & 1;
  if (on_host() || device == context.device) return true;
  return kind == Kind::Pooled ? *pool_peers >> context.device & 1 : context.peers >> device & 1;
}

const char* Access::objection(const Allocation& allocation, bool write) const {
  if (!*allocation.live) return "freed, or not yet allocated in stream order";
  if (by_ == By::Kernel && allocation.device_offset) return "registered at another device address";
  if (allocation.admits(context_, write)) return nullptr;
  // With no access, an ordinary copy reaches only the memory of cuMemAlloc, and a peer copy all.
  if (by_ == By::Copy && allocation.kind == Kind::Device) return nullptr;
  if (by_ == By::PeerCopy && allocation.admits(contexts[allocation.device], write)) return nullptr;
  return allocation.kind == Kind::Mapped ? "mapped without that access"
                                         : "on another device, with no peer access";
}

const Allocation* Access::open(uintptr_t address, size_t size, bool write) {
  std::lock_guard guard(driver_lock);
  for (uintptr_t next = address; next < address + size;) {
    AllocationPtr allocation = allocation_at(next);
    const char* why = allocation          ? objection(*allocation, write)
                      : was_retired(next) ? "freed"
                      : next == address   ? "pageable, or outside every allocation"
                                          : "past the end of an allocation";
    if (why) {
      char text[200];
      snprintf(text, sizeof text, " %s %zu bytes at %#zx: %s", write ? "wrote" : "read", size,
               address, why);
      report(name_ + text);
      return nullptr;
    }
    if (opened_.insert(allocation).second && allocation->users++ == 0) {
      protect(*allocation, PROT_READ | PROT_WRITE);
    }
    next = allocation->end();
  }
  return allocation_at(address).get();
}

namespace {

// Writes zeros for memory that the driver does not know, and returns false.
bool describe_pointer(void* output, CUpointer_attribute attribute, CUdeviceptr pointer) {
  AllocationPtr found = allocation_at(pointer);
  auto put = [&]<class T>(T value) { *static_cast<T*>(output) = found ? value : T(); };
  Allocation allocation = found ? *found : Allocation{};
  Context* context = current_context_if_any();
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      put(allocation.kind == Kind::Pooled || allocation.kind == Kind::Mapped
              ? nullptr
              : contexts[allocation.device].handle());
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      put(allocation.on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      put(context || !allocation.on_host() ? pointer + allocation.device_offset : 0);
      break;
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      put(found && context && allocation.admits(*context, true)
              ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
              : CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE);
      break;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      put(allocation.on_host() ? pointer : 0);
      return allocation.on_host();
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *static_cast<int*>(output) = found ? allocation.device : CU_DEVICE_INVALID;
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      put(allocation.base);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      put(allocation.size);
      break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      put(allocation.id);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      put(0u);
      break;
    default:
      throw CUDA_ERROR_NOT_SUPPORTED;
  }
  return found != nullptr;
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuPointerGetAttribute(void* output, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return api(__func__, [&] { require(describe_pointer(output, attribute, pointer)); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** outputs,
                                CUdeviceptr pointer) {
  return api(__func__, [&] {
    for (unsigned i = 0; i < count; ++i) describe_pointer(outputs[i], attributes[i], pointer);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr pointer) {
  return api(__func__, [&] {
    current_context();
    AllocationPtr allocation = allocation_at(pointer);
    require(allocation != nullptr, CUDA_ERROR_NOT_FOUND);
    set_optional(base, allocation->base);
    set_optional(size, allocation->size);
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return api(__func__, [&] {
    Budget& budget = budget_of(current_context().device);
    *free = budget.limit - std::min(budget.used, budget.limit);
    *total = budget.limit;
  });
}

// Device -1 stands for pinned memory. Returns the limit before.
EXPORT size_t standin_set_memory_limit(int device, size_t bytes) {
  std::lock_guard guard(driver_lock);
  std::swap(budget_of(device).limit, bytes);
  return bytes;
}
