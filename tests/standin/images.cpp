#include "images.hpp"

#include "driver.hpp"

namespace standin {
namespace {

constexpr uint32_t kFatbinMagic = 0xBA55ED50;

struct FatbinHeader {
  uint32_t magic;
  uint16_t version, header_size;
  uint64_t entries_size;
};

// NVIDIA does not document this layout. It is that of the files which nvcc 12.9 and 13.0 write.
struct FatbinEntry {
  static constexpr uint16_t kPtx = 1;
  static constexpr uint64_t kZstd = 0x8000;

  uint16_t kind, version;
  uint32_t header_size;
  uint64_t payload_size, unused;
  uint16_t minor, major;
  uint32_t architecture;
  uint64_t name, flags;
};

// PTX 8.x comes with CUDA 12, and 9.x with CUDA 13.
int cuda_major_of(int ptx_major) { return ptx_major + 4; }

// Machine code loads on any driver of its nvcc's major version. The PTX beside it tells which
// nvcc that was.
void require_loadable_fatbin(const char* image) {
  auto header = reinterpret_cast<const FatbinHeader*>(image);
  const char* next = image + header->header_size;
  for (const char* end = next + header->entries_size; next < end;) {
    auto entry = reinterpret_cast<const FatbinEntry*>(next);
    require(!(entry->flags & FatbinEntry::kZstd) || driver_version() >= 12040,
            CUDA_ERROR_INVALID_IMAGE);
    require(
        entry->kind != FatbinEntry::kPtx || cuda_major_of(entry->major) <= driver_version() / 1000,
        CUDA_ERROR_INVALID_IMAGE);
    next += entry->header_size + entry->payload_size;
  }
}

// The driver compiles PTX itself, so it must know the minor version too.
void require_loadable_ptx(const char* text) {
  const char* directive = strstr(text, ".version ");
  int major, minor;
  if (!directive || sscanf(directive, ".version %d.%d", &major, &minor) != 2) return;
  require(cuda_major_of(major) * 1000 + minor * 10 <= driver_version(),
          CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
}

}  // namespace

void require_loadable(const void* image) {
  auto bytes = static_cast<const char*>(image);
  bool is_fatbin = strncmp(bytes, reinterpret_cast<const char*>(&kFatbinMagic), 4) == 0;
  is_fatbin ? require_loadable_fatbin(bytes) : require_loadable_ptx(bytes);
}

}  // namespace standin
