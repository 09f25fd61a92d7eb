// Turns a function with its arrays into work for a stream, a queue or a command buffer.
#pragma once

#include "hostline/bridge/submit.rs.h"
#include "hostline/call.hpp"

namespace hostline::detail {

struct CallBuilder {
  // Takes over the function's body. With an empty `name`, the function is named by its line.
  static rust::Box<bridge::Function> function(Function& function, const std::string& name = {});
  static rust::Box<bridge::Op> call(const Arguments& args, const std::vector<Output>& outs,
                                    Function& function, const CallOptions& options);
  static rust::Box<bridge::Op> notification(const Arguments& args, Function& function,
                                            const NotifyOptions& options);
};

// Returns what messages call a function that has no name.
std::string name_of_line(std::string_view file, int line);

}  // namespace hostline::detail
