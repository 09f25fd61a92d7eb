// The one way in which the API hands work to a stream, a queue or a command buffer.
#pragma once

#include <memory>

#include "glue.hpp"
#include "hostline/bridge/submit.rs.h"
#include "hostline/queue.hpp"

namespace hostline::detail {

// A target borrows what it names, so make it in the call of `submit`.
inline bridge::Target to(const bridge::Stream& stream, bool done_on_return = false) {
  return {&stream, done_on_return, nullptr, nullptr, nullptr, nullptr};
}

inline bridge::Target to(const Device& device, const Fence& wait, const Fence& signal) {
  return {nullptr, false, &device.raw(), &wait.raw(), &signal.raw(), nullptr};
}

inline bridge::Target to(const CommandBuffer& commands) {
  return {nullptr, false, nullptr, nullptr, nullptr, &commands.raw()};
}

// Returns the work's task, or null if it has none.
inline std::shared_ptr<bridge::Task> submit_op(rust::Box<bridge::Op> op,
                                               const bridge::Target& target) {
  bridge::Task* task = checked([&] { return bridge::submit(std::move(op), target); });
  return task ? share(rust::Box<bridge::Task>::from_raw(task)) : nullptr;
}

}  // namespace hostline::detail
