// Spans of time.
#pragma once

#include <chrono>
#include <limits>

namespace hostline {

/// A number of seconds, or any `std::chrono::duration`.
struct Seconds {
  constexpr Seconds(double seconds) : count(seconds) {}
  template <typename Rep, typename Period>
  constexpr Seconds(std::chrono::duration<Rep, Period> time)
      : count(std::chrono::duration<double>(time).count()) {}

  double count;
};

/// A timeout that never expires.
inline constexpr Seconds kForever = std::numeric_limits<double>::infinity();
/// How long a stream waits for the host if neither the call nor the environment says otherwise.
inline constexpr Seconds kMaxStall = 30.0;
/// Returns the seconds in the environment variable `HOSTLINE_MAX_STALL`, or else `kMaxStall`.
Seconds default_max_stall();

}  // namespace hostline
