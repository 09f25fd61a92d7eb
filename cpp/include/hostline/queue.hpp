// Work that is ordered by semaphores alone, and work that is recorded once.
#pragma once

#include <cstddef>
#include <vector>

#include "hostline/buffer.hpp"
#include "hostline/call.hpp"
#include "hostline/copy.hpp"
#include "hostline/timeline.hpp"

namespace hostline {

namespace bridge {
struct CommandBuffer;
}

/// Records work in order until `end`, and keeps alive all that it uses. `Queue::execute` runs it
/// any number of times; on a GPU it is a CUDA graph.
class CommandBuffer : public detail::Handle<bridge::CommandBuffer> {
 public:
  using Handle::Handle;
  explicit CommandBuffer(const Device& device);

  void copy(const View& src, const View& dst) const;
  void fill(const View& dst, const Scalar& value) const;
  /// Any copy, conversion or fill. A bad index or count fails as a call does.
  void transfer(const Transfer& work) const;
  /// If it fails, the rest of the buffer still runs, and then the signals fail.
  void call(const std::vector<View>& args, const std::vector<Output>& outs, Function function,
            Seconds max_stall = kMaxStall) const;
  void end() const;
};

/// The queue of a device. An operation runs once `wait` is reached and then signals `signal`;
/// nothing else orders it, and it never blocks the caller. A wait may come before its signal.
/// Failure flows from waits to signals, and the work between is skipped.
class Queue {
 public:
  explicit Queue(const Device& device) : device_(device) {}

  void copy(const View& src, const View& dst, const Fence& wait, const Fence& signal) const;
  /// Any copy, conversion or fill. A bad index or count fails as a call does.
  void transfer(const Transfer& work, const Fence& wait, const Fence& signal) const;
  /// A failure goes to the signals, or with none to `check`.
  void call(const std::vector<View>& args, const std::vector<Output>& outs, Function function,
            const Fence& wait, const Fence& signal, Seconds max_stall = kMaxStall) const;
  /// Runs ended command buffers, one after another. With none it is a barrier.
  void execute(const std::vector<CommandBuffer>& commands, const Fence& wait,
               const Fence& signal) const;
  /// Queued work can use the buffer at once, and the program between the signal and the release.
  Buffer allocate(std::size_t nbytes, const Fence& wait, const Fence& signal) const;
  /// Releases a buffer from `allocate`.
  void deallocate(const Buffer& buffer, const Fence& wait, const Fence& signal) const;

 private:
  Device device_;
};

}  // namespace hostline
