// The memory that the driver knows of. Device memory is host memory whose pages are protected
// except while a kernel or a copy is using that allocation, so the host faults on it.
#pragma once

#include "driver.hpp"

namespace standin {

enum class Kind { Device, Pooled, Mapped, Pinned, Registered };

struct Allocation {
  Kind kind;
  uintptr_t base;
  size_t size;
  int device;
  std::shared_ptr<void> backing;  // Whatever must outlive the last use.
  // False before a stream has reached its allocation, and after any release.
  std::shared_ptr<std::atomic<bool>> live = std::make_shared<std::atomic<bool>>(true);
  uint32_t readers = 0, writers = 0;     // For mapped memory, a bit for each device.
  std::shared_ptr<uint32_t> pool_peers;  // The other devices that its pool admits.
  uintptr_t device_offset = 0;           // From the host's address to the devices'.
  int users = 0;
  bool owned_by_graph = false;
  bool free_is_queued = false;
  uint64_t id = next_id();

  bool on_host() const { return kind == Kind::Pinned || kind == Kind::Registered; }
  bool admits(const Context& context, bool write) const;  // Whether kernels there may use it.
  uintptr_t end() const { return base + size; }
};

using AllocationPtr = std::shared_ptr<Allocation>;

inline auto& allocations = *new std::map<uintptr_t, AllocationPtr>;  // By base.

// `cost` is dropped once the memory has been released and is out of use.
AllocationPtr allocate(Kind kind, int device, size_t size, std::shared_ptr<void> cost);
AllocationPtr starting_at(uintptr_t base, std::set<Kind> kinds,
                          CUresult error = CUDA_ERROR_INVALID_VALUE);

// Pools give back what is above their thresholds. Each call that synchronises ends with this.
void trim_pools();

// Null for pageable memory, and for no memory at all.
AllocationPtr allocation_at(uintptr_t address);
bool overlaps_allocation(uintptr_t base, size_t size);
void forget(const Allocation& allocation);

// Gives back the pages, but keeps their addresses out of use for a while, so that a late access
// does not land in the next allocation.
void retire(void* pages, size_t length);
bool was_retired(uintptr_t address);

struct Budget {
  size_t limit, used = 0;
};

constexpr int kHost = -1;
Budget& budget_of(int device);

// Takes `bytes` from a device's budget, or from that for pinned memory, until the result is
// dropped.
std::shared_ptr<void> charge(int device, size_t bytes);

// The allocations that one running kernel or copy has opened. Used without the lock.
class Access {
 public:
  enum class By { Kernel, Copy, PeerCopy };

  Access(const Context& context, By by, std::string name)
      : context_(context), by_(by), name_(std::move(name)) {}
  Access(const Access&) = delete;
  ~Access();

  // Makes the bytes usable and returns their first allocation, or reports why not and returns null.
  const Allocation* open(uintptr_t address, size_t size, bool write);

 private:
  const char* objection(const Allocation& allocation, bool write) const;

  const Context& context_;
  By by_;
  std::string name_;
  std::set<AllocationPtr> opened_;
};

}  // namespace standin
