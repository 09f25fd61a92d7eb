// The frameworks' kernels, whose machine code the stand-in cannot run. Python does the work of
// some, on the host. The rest are skipped, and counted in the journal or at exit.
#pragma once

#include "streams.hpp"

namespace standin {

void skip_kernel(const std::string& name, const StreamPtr& stream);

// A real kernel needs no GIL. So a thread that waits in the driver with the GIL gives it up for as
// long as Python is doing a kernel's work, or until `done`. Returns whether it did.
bool lend_gil(std::unique_lock<std::mutex>& held, std::condition_variable& progress,
              const std::function<bool()>& done);

}  // namespace standin
