// Virtual memory. Physical memory is an anonymous file, so that other processes can map it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "memory.hpp"
#include "strictness.hpp"

using namespace standin;

namespace {

constexpr size_t kGranularity = 2 << 20;
constexpr size_t kMulticastGranularity = 8 << 20;
constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Its file holds `size` bytes, then `properties`, for whoever imports it.
struct Physical {
  int file;
  size_t size = 0;
  CUmemAllocationProp properties{};
  std::shared_ptr<void> cost;

  explicit Physical(int descriptor) : file(descriptor) {}
  ~Physical() { close(file); }
};

Table<CUmemGenericAllocationHandle, Physical> handles("memory_handles");
auto& reservations = *new std::map<uintptr_t, size_t>;

void* as_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

// The mappings that make up the range exactly.
std::vector<AllocationPtr> mappings_in(uintptr_t base, size_t size) {
  std::vector<AllocationPtr> found;
  for (uintptr_t next = base; next < base + size; next = found.back()->end()) {
    AllocationPtr mapping = allocation_at(next);
    require(mapping && mapping->kind == Kind::Mapped && mapping->base == next);
    require(mapping->end() <= base + size);
    found.push_back(mapping);
  }
  return found;
}

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  return api(__func__, [&] {
    context_of(properties->location.id);
    *granularity = kGranularity;
  });
}

CUresult cuMulticastGetGranularity(size_t* granularity, const CUmulticastObjectProp* team,
                                   CUmulticastGranularity_flags option) {
  return api(__func__, [&] {
    require(device_attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED), CUDA_ERROR_NOT_SUPPORTED);
    // The header does not promise that one device makes a team.
    require(team->numDevices > 1 && team->size > 0 && team->flags == 0);
    *granularity = option == CU_MULTICAST_GRANULARITY_MINIMUM ? kMulticastGranularity / 2
                                                              : kMulticastGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return api(__func__, [&] {
    require(size > 0 && size % kGranularity == 0 && flags == 0);
    require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    require(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    require(properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            CUDA_ERROR_NOT_SUPPORTED);
    auto memory = std::make_shared<Physical>(memfd_create("standin-device-memory", MFD_CLOEXEC));
    memory->cost = charge(context_of(properties->location.id).device, size);
    memory->size = size;
    memory->properties = *properties;
    std::string spoilt(4096, '\xA5');
    require(pwrite(memory->file, spoilt.data(), spoilt.size(), 0) > 0 &&
                pwrite(memory->file, properties, sizeof *properties, size) > 0,
            CUDA_ERROR_OUT_OF_MEMORY);
    *handle = handles.add(memory);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return api(__func__, [&] { handles.take(handle); });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  return api(__func__, [&] { *properties = handles.get(handle)->properties; });
}

CUresult cuMemExportToShareableHandle(void* output, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return api(__func__, [&] {
    auto memory = handles.get(handle);
    require(flags == 0 && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    require(memory->properties.requestedHandleTypes == type);
    int file = fcntl(memory->file, F_DUPFD_CLOEXEC, 0);
    require(file >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(output) = file;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return api(__func__, [&] {
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    auto memory = std::make_shared<Physical>(fcntl(int(intptr_t(descriptor)), F_DUPFD_CLOEXEC, 0));
    constexpr size_t trailer = sizeof memory->properties;
    struct stat status;
    require(fstat(memory->file, &status) == 0, CUDA_ERROR_OPERATING_SYSTEM);
    require(status.st_size % kGranularity == trailer);
    memory->size = status.st_size - trailer;
    require(pread(memory->file, &memory->properties, trailer, memory->size) == trailer);
    context_of(memory->properties.location.id);
    *handle = handles.add(memory);
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
  return api(__func__, [&] {
    require(size > 0 && size % kGranularity == 0 && flags == 0 && !(alignment & (alignment - 1)));
    alignment = std::max(alignment, kGranularity);
    void* pages = mmap(nullptr, size + alignment, PROT_NONE, kReserved, -1, 0);
    require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    size_t lead = -uintptr_t(pages) % alignment;
    *pointer = uintptr_t(pages) + lead;
    if (lead) munmap(pages, lead);
    munmap(as_pointer(*pointer + size), alignment - lead);
    reservations[*pointer] = size;
    ++gauge("reservations");
  });
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
  return api(__func__, [&] {
    require(reservations.contains(pointer) && reservations[pointer] == size);
    require(!overlaps_allocation(pointer, size));
    munmap(as_pointer(pointer), size);
    reservations.erase(pointer);
    --gauge("reservations");
  });
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return api(__func__, [&] {
    auto memory = handles.get(handle);
    require(offset == 0 && size == memory->size, CUDA_ERROR_NOT_SUPPORTED);
    auto next = reservations.upper_bound(pointer);
    require(flags == 0 && pointer % kGranularity == 0 && next != reservations.begin());
    auto [base, reserved] = *std::prev(next);
    require(pointer + size <= base + reserved && !overlaps_allocation(pointer, size));
    void* pages =
        mmap(as_pointer(pointer), size, PROT_NONE, MAP_SHARED | MAP_FIXED, memory->file, 0);
    require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    allocations[pointer] = std::make_shared<Allocation>(
        Allocation{Kind::Mapped, pointer, size, memory->properties.location.id, memory});
  });
}

// Queued work faults if it still needs the range.
CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) {
  return api(__func__, [&] {
    for (const AllocationPtr& mapping : mappings_in(pointer, size)) {
      perhaps_drain(Choice::MappingWaits, contexts[mapping->device]);
      forget(*mapping);
      wait_until([&] { return mapping->users == 0; });
    }
    mmap(as_pointer(pointer), size, PROT_NONE, kReserved | MAP_FIXED, -1, 0);
  });
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  return api(__func__, [&] {
    for (const AllocationPtr& mapping : mappings_in(pointer, size)) {
      perhaps_drain(Choice::MappingWaits, contexts[mapping->device]);
      for (size_t i = 0; i < count; ++i) {
        require(access[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE);
        uint32_t bit = 1u << context_of(access[i].location.id).device;
        mapping->readers &= ~bit;
        mapping->writers &= ~bit;
        if (access[i].flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) mapping->readers |= bit;
        if (access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) mapping->writers |= bit;
      }
    }
  });
}
