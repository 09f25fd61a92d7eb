// Timing one piece of work, which takes a fraction of a second.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hostline/device.hpp"

namespace hostline {

struct MeasureOptions {
  /// Sampling goes on for at least this long.
  Seconds min_time = 0.2;
  /// Sampling ends after this long even if the times have not settled, but not before six samples.
  Seconds max_time = 1.0;
  /// The times have settled once the confidence interval is within this share of the median.
  double precision = 0.01;
  /// Whether caches are emptied before every launch.
  bool cold = false;
  /// Whether to time replays of a CUDA graph. By default a graph is used unless `cold` is set or
  /// the capture fails.
  std::optional<bool> graph = std::nullopt;
};

/// Times are seconds for one launch.
struct Measurement {
  double median;
  /// A 95% confidence interval for the median.
  std::pair<double, double> interval;
  double mean;
  double stdev;
  /// The samples, in the order in which they were taken. Each is the mean of `launches_per_sample`
  /// launches.
  std::vector<double> samples;
  std::size_t launches_per_sample;
  /// How the work was timed: "clock", "events" or "graph".
  std::string method;
  std::vector<std::string> warnings;
};

/// Times `work`, which must be finished when it returns. It runs on this thread, and an exception
/// from it passes on to the caller.
Measurement measure(const std::function<void()>& work, const MeasureOptions& options = {});
/// Times what `work` queues on `stream`, which is idle afterwards.
Measurement measure(const Stream& stream, const std::function<void()>& work,
                    const MeasureOptions& options = {});

}  // namespace hostline
