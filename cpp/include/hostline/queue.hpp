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

/// Records work in order until `end`, and keeps alive all that it uses. `Stream::execute` and
/// `Queue::execute` run it any number of times; on a GPU it is a CUDA graph.
class CommandBuffer : public detail::Handle<bridge::CommandBuffer> {
 public:
  using Handle::Handle;
  explicit CommandBuffer(const Device& device);

  void copy(const Selection& src, const Selection& dst) const;
  void fill(const Selection& dst, const Scalar& value) const;
  /// Any copy, conversion or fill. A bad index or count fails as a call does.
  void transfer(const Transfer& work) const;
  /// The task stands for all runs. If the call fails, the rest of the buffer still runs; in a
  /// `Queue` the signals then fail. `options` is a `CallOptions`, or a time for its `max_stall`.
  template <typename Options = CallOptions>
  Task call(const Arguments& args, const std::vector<Output>& outs, Function function,
            const Options& options = {}) const {
    return record(args, outs, function, detail::to_options(options));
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

  void copy(const Selection& src, const Selection& dst, const Fence& wait,
            const Fence& signal) const;
  /// Any copy, conversion or fill. A bad index or count fails as a call does.
  void transfer(const Transfer& work, const Fence& wait, const Fence& signal) const;
  /// A failure goes to the signals, or with none to `check`. `options` is a `CallOptions` whose
  /// `join` stays true, or a time for its `max_stall`.
  template <typename Options = CallOptions>
  void call(const Arguments& args, const std::vector<Output>& outs, Function function,
            const Fence& wait, const Fence& signal, const Options& options = {}) const {
    submit(args, outs, function, wait, signal, detail::to_options(options));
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
