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

namespace detail {

inline const CallOptions& to_options(const CallOptions& options) { return options; }
inline CallOptions to_options(Seconds max_stall) { return {true, max_stall}; }

}  // namespace detail

/// Work that is recorded once and run any number of times, by `Stream::execute` or
/// `Queue::execute`. Record commands in order, then call `end`. A command buffer keeps alive all
/// that its commands use. On a GPU it becomes a CUDA graph.
class CommandBuffer : public detail::Handle<bridge::CommandBuffer> {
 public:
  using Handle::Handle;
  explicit CommandBuffer(const Device& device);

  void copy(const Selection& src, const Selection& dst) const;
  void fill(const Selection& dst, const Scalar& value) const;
  /// Takes any copy, conversion or fill. If an index or a count is bad, it fails as a call does.
  void transfer(const Transfer& work) const;
  /// Records a call, and returns one task for all of its runs. If the call fails, the later
  /// commands still run. In a `Queue`, the operation's signals then fail. `options` is a
  /// `CallOptions`, or a time for its `max_stall`.
  template <typename Options = CallOptions>
  Task call(const Arguments& args, const std::vector<Output>& outs, Function function,
            const Options& options = {}) const {
    return record(args, outs, function, detail::to_options(options));
  }
  Task notify(const Arguments& args, Function function, const NotifyOptions& options = {}) const;
  /// Records the wait for a call with `join = false`. Join each such call once, before `end`.
  void join(const Task& task) const;
  /// Records whatever `function` queues on the stream that it is given, such as your own kernels.
  /// On a GPU, `end` calls the function once, with a stream that is being captured. On the CPU, a
  /// worker calls it in each run, and what it queues is done before the next command.
  void launch(std::function<void(const Stream&)> function, const char* file = __builtin_FILE(),
              int line = __builtin_LINE()) const;
  /// Ends the recording. If a launch's function throws, so does this, and the recording stays open.
  void end() const;

 private:
  Task record(const Arguments& args, const std::vector<Output>& outs, Function& function,
              const CallOptions& options) const;
};

/// A device's queue, whose operations are ordered by semaphores alone.
///
/// An operation runs once its `wait` fence is reached, and then signals its `signal` fence. Queuing
/// never blocks, and you may queue a wait before the signal that ends it. If a `wait` fence fails,
/// the operation is skipped and its `signal` fence fails too.
class Queue {
 public:
  explicit Queue(const Device& device) : device_(device) {}

  void copy(const Selection& src, const Selection& dst, const Fence& wait,
            const Fence& signal) const;
  /// Takes any copy, conversion or fill. If an index or a count is bad, it fails as a call does.
  void transfer(const Transfer& work, const Fence& wait, const Fence& signal) const;
  /// If the call fails, the `signal` fence fails. If that fence is empty, `check` throws the
  /// failure. `options` is a `CallOptions` whose `join` is true, or a time for its `max_stall`.
  template <typename Options = CallOptions>
  void call(const Arguments& args, const std::vector<Output>& outs, Function function,
            const Fence& wait, const Fence& signal, const Options& options = {}) const {
    submit(args, outs, function, wait, signal, detail::to_options(options));
  }
  /// Runs ended command buffers, one after another. With an empty list, it is a barrier.
  void execute(const std::vector<CommandBuffer>& commands, const Fence& wait,
               const Fence& signal) const;
  /// Returns a buffer that gets its memory when `wait` is reached. You can queue work on it at
  /// once. The program itself may touch it only after `signal` and before the release.
  Buffer allocate(std::size_t nbytes, const Fence& wait, const Fence& signal) const;
  /// Releases a buffer from `allocate`.
  void deallocate(const Buffer& buffer, const Fence& wait, const Fence& signal) const;

 private:
  void submit(const Arguments& args, const std::vector<Output>& outs, Function& function,
              const Fence& wait, const Fence& signal, const CallOptions& options) const;

  Device device_;
};

}  // namespace hostline
