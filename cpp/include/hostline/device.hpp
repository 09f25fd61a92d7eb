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

/// The CPU, or one GPU in its primary context. Equal spellings give one device.
class Device : public detail::Handle<bridge::Device> {
 public:
  using Handle::Handle;
  /// The thread's current GPU, else the CPU.
  Device();
  /// "cpu", "cuda", "cuda:1", "cuda://GPU-<uuid>" or "cpu://?threads=2".
  explicit Device(std::string_view uri);
  static Device cpu();

  std::string uri() const;
  std::string name() const;
  bool is_cuda() const;
  /// CUDA's ordinal, or 0 for the CPU.
  int index() const;

  /// The default stream. On a GPU it is CUDA's legacy default stream.
  Stream stream() const;
  /// A stream that does not synchronise with the default one.
  Stream create_stream() const;
  /// As `Stream::synchronize`, for all streams and for the queue's work that needs no more signals.
  void synchronize(Seconds timeout = kForever) const;

  bool operator==(const Device& other) const;
  bool operator!=(const Device& other) const { return !(*this == other); }
};

/// Work that runs first in, first out; asynchronous on the CPU too. Destroying it cancels nothing.
class Stream : public detail::Handle<bridge::Stream> {
 public:
  using Handle::Handle;
  /// Borrows a `cudaStream_t`, which must live while work is queued through the result. Null is the
  /// legacy default stream of the thread's current GPU, whatever the compiler's flags say.
  Stream(CUstream_st* handle);

  Device device() const;
  /// The `cudaStream_t`. A stream of the CPU has none.
  CUstream_st* handle() const;
  bool is_capturing() const;

  /// Whether `synchronize` would return at once.
  bool query() const;
  /// Waits for the work queued so far, notifications and unjoined calls included, then throws its
  /// oldest failure that nobody has seen. Throws `TimeoutError` at the timeout.
  void synchronize(Seconds timeout = kForever) const;

  /// Queues one run of an ended command buffer, and keeps that until the run has ended. Its
  /// commands fail as they would if they were queued one by one. It cannot be captured.
  void execute(const CommandBuffer& commands) const;

  /// Signals `value` after the work queued so far.
  void signal(const Semaphore& semaphore, std::uint64_t value) const;
  /// Has later work wait for `value`. If the semaphore fails, or after `max_stall`, the stream goes
  /// on, and the failure is reported as a call's is.
  void wait(const Semaphore& semaphore, std::uint64_t value, Seconds max_stall = kMaxStall) const;

  bool operator==(const Stream& other) const;
  bool operator!=(const Stream& other) const { return !(*this == other); }
};

}  // namespace hostline
