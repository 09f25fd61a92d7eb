// The program's own names for stretches of its time.
#pragma once

#include <memory>
#include <string_view>

namespace hostline {

namespace bridge {
struct Span;
}

/// An NVTX range for as long as it lives, as a local variable. A call or a transfer that this
/// thread queues, captures or records meanwhile names it, and the spans around it, if it fails.
class TraceSpan {
 public:
  explicit TraceSpan(std::string_view name);
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;

 private:
  std::shared_ptr<const bridge::Span> span_;
};

}  // namespace hostline
