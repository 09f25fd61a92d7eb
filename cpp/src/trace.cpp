#include "hostline/trace.hpp"

#include <cstdio>

#include "glue.hpp"
#include "hostline/bridge/device.rs.h"
#include "hostline/bridge/span.rs.h"
#include "hostline/error.hpp"

namespace hostline {

using namespace detail;

TraceSpan::TraceSpan(std::string_view name) : span_(share(bridge::begin_span(text(name)))) {}

Profile::Profile(const Device& device, const std::string& path, ProfileMode mode)
    : device_(device) {
  checked([&] { device.raw().begin_profiling(bytes_of(path), mode == ProfileMode::kDevice); });
}

Profile::~Profile() {
  try {
    end();
  } catch (const Error& error) {
    std::fprintf(stderr, "hostline: %s\n", error.what());
  }
}

void Profile::flush() const {
  if (!has_ended_) checked([&] { device_.raw().flush_profiling(); });
}

void Profile::end(Seconds timeout) {
  if (!has_ended_) checked([&] { device_.raw().end_profiling(timeout.count); });
  has_ended_ = true;
}

}  // namespace hostline
