// Runs the copy kernels' source for runner.rs, which sends requests on stdin and checks the
// answers.
//
// A launch runs every block, between allocations of the arrays' exact sizes. A sample runs a few
// blocks of a copy of any size, and answers with what they asked of the memory system and with the
// bytes that they stored.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "convert.cu"
#include "copy.cu"

namespace {

using hostline::copy::kSector;
using hostline::copy::kThreads;

constexpr uint32_t kWarp = 32, kBanks = 32, kBankBytes = 4;

uint8_t source_byte(uint64_t offset) {
  offset *= 0x9E3779B97F4A7C15;
  return (offset ^ offset >> 29) * 0xBF58476D1CE4E5B9 >> 56;
}

void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

uint64_t receive_number() {
  uint64_t number;
  receive(&number, sizeof number);
  return number;
}

std::string receive_bytes() {
  std::string bytes(receive_number(), 0);
  receive(bytes.data(), bytes.size());
  return bytes;
}

void send_number(uint64_t number) { fwrite(&number, sizeof number, 1, stdout); }

// An array's span, `skew` bytes into a sector.
struct Memory {
  bool sampled = receive_number();
  size_t skew = receive_number(), size = receive_number();
  uint8_t* base = allocate();
  uint8_t* begin = base + skew;

  uint8_t* allocate() const {
    void* memory = nullptr;
    if (sampled) {
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      memory = mmap(nullptr, skew + size, PROT_READ | PROT_WRITE, flags, -1, 0);
      madvise(memory, skew + size, MADV_NOHUGEPAGE);
    } else if (posix_memalign(&memory, kSector, skew + size) == 0) {
      ASAN_POISON_MEMORY_REGION(memory, skew);
    }
    return static_cast<uint8_t*>(memory);
  }

  ~Memory() { sampled ? void(munmap(base, skew + size)) : free(base); }

  void fill_as_source(int64_t from, int64_t to) const {
    for (int64_t i = std::max<int64_t>(from, 0); i < std::min<int64_t>(to, size); ++i) {
      begin[i] = source_byte(i);
    }
  }
};

// In the order of runner.rs's `Traffic`.
struct Traffic {
  uint64_t bytes_stored, bytes_in_wide_stores, sectors_loaded, partial_sectors, gather_passes;
};

// What the block that is being sampled has touched.
struct Sample {
  const Memory& src;
  Traffic& traffic;
  std::set<uintptr_t> sectors_loaded;
  std::map<uintptr_t, uint32_t> bytes_stored_by_sector;
  std::vector<const uint8_t*> stored;
  std::map<std::tuple<uint32_t, uint32_t>, std::set<uintptr_t>> words_by_request;

  void count() const {
    traffic.sectors_loaded += sectors_loaded.size();
    for (auto [sector, bytes] : bytes_stored_by_sector) traffic.partial_sectors += bytes < kSector;
    for (const auto& [request, words] : words_by_request) {
      uint32_t asked[kBanks] = {};
      for (uintptr_t word : words) ++asked[word % kBanks];
      traffic.gather_passes += *std::max_element(asked, asked + kBanks);
    }
  }
};

Sample* sample;

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> by_name;
  return by_name;
}

struct Launch {
  uint32_t blocks = receive_number();
  std::string name = receive_bytes(), params = receive_bytes();

  void run_block(uint32_t block) const {
    const Kernel kernel = kernels().at(name);
    const bool is_tiled = name.find("tiled") != name.npos || name.find("packed") != name.npos;
    blockIdx.x = block, gridDim.x = blocks;
    for (int round = 0; round <= (is_tiled ? 2 : 0); ++round) {
      for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
        barriers_to_pass = round;
        kernel(params.data());
      }
    }
  }
};

void serve_sample(const Memory& src, const Memory& dst) {
  const uint64_t samples = receive_number();
  const Launch launch;
  Traffic traffic{};
  std::vector<const uint8_t*> stored;
  for (uint64_t i = 0; i < samples; ++i) {
    Sample block{src, traffic};
    sample = &block;
    launch.run_block(launch.blocks - 1 - i * 0x9E3779B97F4A7C15 % launch.blocks);
    sample = nullptr;
    block.count();
    stored.insert(stored.end(), block.stored.begin(), block.stored.end());
  }
  fwrite(&traffic, sizeof traffic, 1, stdout);
  for (const uint8_t* byte : stored) send_number((byte - dst.begin) << 8 | *byte);
}

// In the order of runner.rs's `Request`.
enum Request { kAllocate, kFreeAll, kWrite, kRead, kLaunch, kSample };

void serve(std::list<Memory>& memories) {
  switch (const uint64_t request = receive_number()) {
    case kAllocate:
      return send_number(reinterpret_cast<uintptr_t>(memories.emplace_back().begin));
    case kFreeAll:
      return memories.clear();
    case kWrite:
    case kRead: {
      void* address = reinterpret_cast<void*>(receive_number());
      const size_t bytes = receive_number();
      return request == kWrite ? receive(address, bytes) : void(fwrite(address, 1, bytes, stdout));
    }
    case kLaunch: {
      const Launch launch;
      for (uint32_t block = 0; block < launch.blocks; ++block) launch.run_block(block);
      return;
    }
    case kSample:
      return serve_sample(memories.front(), *++memories.begin());
  }
}

}  // namespace

bool register_kernel(const char* name, Kernel kernel) {
  return kernels().emplace(name, kernel).second;
}

void observe(Access access, uint32_t item, uint32_t part, const void* address, size_t bytes) {
  if (!sample) return;
  const auto* first = static_cast<const uint8_t*>(address);
  const auto at = reinterpret_cast<uintptr_t>(address);
  if (access == kLoad) {
    const int64_t offset = first - sample->src.begin;
    sample->src.fill_as_source(offset, offset + bytes);
    sample->sectors_loaded.insert(at / kSector);
  } else if (access == kGather) {
    // Words wider than a bank are served for half or a quarter of a warp at a time.
    const uint32_t together = kWarp / std::max<size_t>(bytes / kBankBytes, 1);
    sample->words_by_request[{item / together, part}].insert(at / kBankBytes);
  } else {
    sample->traffic.bytes_stored += bytes;
    sample->traffic.bytes_in_wide_stores += bytes >= sizeof(uint64_t) ? bytes : 0;
    sample->bytes_stored_by_sector[at / kSector] += bytes;
    for (size_t i = 0; i < bytes; ++i) sample->stored.push_back(first + i);
  }
}

int main() {
  for (std::list<Memory> memories;; fflush(stdout)) serve(memories);
}
