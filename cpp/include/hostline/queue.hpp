// Work that is ordered by semaphores alone, and work that is recorded once.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "hostline/buffer.hpp"
#include "hostline/call.hpp"
#include "hostline/copy.hpp"
#include "hostline/timeline.hpp"

namespace hostline {

namespace bridge {
struct CommandBuffer;
}

/// Records work in order until `end`, and keeps alive all that it uses. `Stream::execute` and
/// `Queue::execute` run it any number of times; on a GPU it is a CUDA graph.
class CommandBuffer : public detail::Handle<bridge::CommandBuffer> {
 public:
  using Handle::Handle;
  explicit CommandBuffer(const Device& device);

  void copy(const View& src, const View& dst) const;
  void fill(const View& dst, const Scalar& value) const;
  /// Any copy, conversion or fill. A bad index or count fails as a call does.
  void transfer(const Transfer& work) const;
  /// The task stands for all runs. If the call fails, the rest of the buffer still runs; in a
  /// `Queue` the signals then fail.
  Task call(const std::vector<View>& args, const std::vector<Output>& outs, Function function,
            Seconds max_stall = kMaxStall) const;
  template <typename = void>
  Task call(const Arguments& args, const std::vector<Output>& outs, Function function,
            const CallOptions& options = {}) const {
    return record(args, outs, function, options);
  }
  Task notify(const Arguments& args, Function function, const NotifyOptions& options = {}) const;
  /// Records the wait for a call with `join = false`. Each is joined once, before `end`.
  void join(const Task& task) const;
  /// Records whatever `function` queues on the stream that it is given, such as kernels. For a GPU
  /// it is called once, by `end`, with a stream that is being captured. For the CPU it is called in
  /// each run, on a worker, and what it queues is done before the next command.
  void launch(std::function<void(const Stream&)> function, const char* file = __builtin_FILE(),
              int line = __builtin_LINE()) const;
  /// It throws what a launch throws, and is then still recording.
  void end() const;

 private:
  Task record(const Arguments& args, const std::vector<Output>& outs, Function& function,
              const CallOptions& options) const;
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
  /// `options.join` stays true.
  template <typename = void>
  void call(const Arguments& args, const std::vector<Output>& outs, Function function,
            const Fence& wait, const Fence& signal, const CallOptions& options = {}) const {
    submit(args, outs, function, wait, signal, options);
  }
  /// Runs ended command buffers, one after another. With none it is a barrier.
  void execute(const std::vector<CommandBuffer>& commands, const Fence& wait,
               const Fence& signal) const;
  /// Queued work can use the buffer at once, and the program between the signal and the release.
  Buffer allocate(std::size_t nbytes, const Fence& wait, const Fence& signal) const;
  /// Releases a buffer from `allocate`.
  void deallocate(const Buffer& buffer, const Fence& wait, const Fence& signal) const;

 private:
  void submit(const Arguments& args, const std::vector<Output>& outs, Function& function,
              const Fence& wait, const Fence& signal, const CallOptions& options) const;

  Device device_;
};

}  // namespace hostline
