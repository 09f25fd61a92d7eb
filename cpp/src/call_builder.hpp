// A function with its arrays, for streams, queues and command buffers.
#pragma once

#include "hostline/bridge/submit.rs.h"
#include "hostline/call.hpp"

namespace hostline::detail {

struct CallBuilder {
  static rust::Box<bridge::Op> call(const Arguments& args, const std::vector<Output>& outs,
                                    Function& function, const CallOptions& options);
  static rust::Box<bridge::Op> notification(const Arguments& args, Function& function,
                                            const NotifyOptions& options);

 private:
  static rust::Box<bridge::Call> build(const Arguments& args, Function& function,
                                       const CallOptions& options, bridge::CallMode mode);
};

// What messages call a function that has no name.
std::string name_of_line(std::string_view file, int line);

}  // namespace hostline::detail
