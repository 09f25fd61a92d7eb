// Devices and streams.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "hostline/detail/handle.hpp"
#include "hostline/seconds.hpp"

// What a `cudaStream_t` points to.
struct CUstream_st;

namespace hostline {

namespace bridge {
struct Device;
struct Stream;
}  // namespace bridge

class CommandBuffer;
class Semaphore;
class Stream;

/// How many bytes a device's allocator has handed out. Sizes count as they were asked for, before
/// rounding. Idle cached blocks, staging memory and other processes' buffers do not count.
struct MemoryStatistics {
  struct Bytes {
    std::uint64_t peak;
    std::uint64_t allocated;
    std::uint64_t freed;

    std::uint64_t live() const { return allocated - freed; }
  };

  /// Memory of the kind `Memory::kPinned`.
  Bytes host;
  /// Memory of the kind `Memory::kDevice`, on the CPU device too.
  Bytes device;
};

/// The CPU, or one GPU in its primary context. All names for the same device give equal objects.
///
/// The first use of a GPU in a process can block. It starts the driver and loads hostline's
/// kernels, and loading waits for all work on that GPU. So open the device at start-up, and not
/// while one of its streams waits for this thread.
class Device : public detail::Handle<bridge::Device> {
 public:
  using Handle::Handle;
  /// Opens the thread's current GPU, or the CPU if there is no GPU.
  Device();
  /// Opens "cpu", "cuda", "cuda:1", "cuda://GPU-<uuid>" or "cpu://?threads=2".
  explicit Device(std::string_view uri);
  static Device cpu();

  std::string uri() const;
  std::string name() const;
  bool is_cuda() const;
  /// Returns CUDA's ordinal, or 0 for the CPU.
  int index() const;

  /// Returns the default stream. On a GPU that is CUDA's legacy default stream.
  Stream stream() const;
  /// Returns a new stream, which does not synchronise with the default one.
  Stream create_stream() const;
  /// Does what `Stream::synchronize` does, for all of the device's streams. It also waits for the
  /// operations of the device's `Queue` that need no further signal.
  void synchronize(Seconds timeout = kForever) const;

  /// Gives cached and dropped memory back to the system. It may wait for all work on the GPU.
  void trim() const;
  MemoryStatistics statistics() const;

  bool operator==(const Device& other) const;
  bool operator!=(const Device& other) const { return !(*this == other); }
};

/// A stream runs work in the order in which it was queued. It is asynchronous on the CPU too.
/// Destroying a stream cancels nothing.
class Stream : public detail::Handle<bridge::Stream> {
 public:
  using Handle::Handle;
  /// Borrows a `cudaStream_t`, which must live for as long as you queue work through the result.
  /// Null means the legacy default stream of the thread's current GPU, even in code that is
  /// compiled for per-thread default streams. This opens the stream's GPU, which can block: see
  /// `Device`.
  Stream(CUstream_st* handle);

  Device device() const;
  /// Returns the `cudaStream_t`. It throws for a stream of the CPU, which has none.
  CUstream_st* handle() const;
  bool is_capturing() const;

  /// Whether `synchronize` would return at once.
  bool query() const;
  /// Waits for the work queued so far, including notifications and calls that are not joined yet.
  /// Then it throws the stream's oldest failure that nobody has seen. At the timeout it throws
  /// `TimeoutError`, and the work goes on.
  void synchronize(Seconds timeout = kForever) const;

  /// Queues one run of a command buffer that has ended, and keeps the buffer alive for that run.
  /// Its commands fail as they would if you queued them one by one. This cannot be captured.
  void execute(const CommandBuffer& commands) const;

  /// Signals `value` after the work queued so far. If some of that work fails with no `on_error`,
  /// the semaphore fails instead, so that no waiter reads what was never written.
  void signal(const Semaphore& semaphore, std::uint64_t value) const;
  /// Makes later work wait until the semaphore reaches `value`. If the semaphore fails, or
  /// `max_stall` passes, the stream goes on and the wait fails as a call does.
  void wait(const Semaphore& semaphore, std::uint64_t value,
            Seconds max_stall = default_max_stall()) const;

  bool operator==(const Stream& other) const;
  bool operator!=(const Stream& other) const { return !(*this == other); }
};

}  // namespace hostline
