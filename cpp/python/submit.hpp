// The targets that work can be submitted to. Each borrows its objects for one call of Rust.
#pragma once

#include "hostline/python/submit.rs.h"
#include "shim.hpp"

namespace hostline::python {

inline Target on_stream(const Object& stream) {
  return {TargetKind::Stream, stream, stream, stream};
}

inline Target in_queue(const Object& device, const Object& wait, const Object& signal) {
  return {TargetKind::Queue, device, wait, signal};
}

inline Target recorded_in(const Object& commands) {
  return {TargetKind::Commands, commands, commands, commands};
}

}  // namespace hostline::python
