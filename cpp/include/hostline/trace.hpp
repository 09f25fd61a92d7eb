// Trace files, and the program's own names for parts of its work.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "hostline/device.hpp"

namespace hostline {

namespace bridge {
struct Span;
}

/// Names a scope. Use it as a local variable.
///
/// The scope becomes an NVTX range, and a span in every trace that is open when it ends. A call or
/// a transfer that this thread queues, captures or records in the scope carries the names of all
/// enclosing spans, such as "decode/mask", into traces and into its failures.
class TraceSpan {
 public:
  explicit TraceSpan(std::string_view name);
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;

 private:
  std::shared_ptr<const bridge::Span> span_;
};

/// Which times the trace of a GPU shows. The trace of the CPU device always shows when work ran.
enum class ProfileMode {
  /// When the GPU ran the work. This adds two timed events to a stream for each operation.
  kDevice,
  /// When the host issued the work. This adds nothing to a stream.
  kQueue,
};

/// Traces the work that is queued on a device while this object lives. The file is in Chrome's
/// format, which Perfetto opens. A device has one trace at a time.
class Profile {
 public:
  /// Starts the trace, and replaces the file at `path`.
  Profile(const Device& device, const std::string& path, ProfileMode mode = ProfileMode::kDevice);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  /// Calls `end` unless that has succeeded already. An error is printed, since it cannot be thrown.
  ~Profile();

  /// Writes what has finished so far, and leaves a complete file. It waits for no work.
  void flush() const;
  /// Waits for the traced work, writes it, and ends the trace. If it throws, as at the timeout, the
  /// trace goes on and nothing is lost.
  void end(Seconds timeout = kForever);

 private:
  Device device_;
  bool has_ended_ = false;
};

}  // namespace hostline
