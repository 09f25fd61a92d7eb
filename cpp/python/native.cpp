// Calls the function of a hostline.Native. This is C++, because Rust cannot catch what C++ throws.
#include "hostline/native.h"

#include <cstdio>
#include <exception>

// Returns the function's status. If it throws, that is -1, and `thrown` gets a message that is
// never empty. The function is a deferred one unless `done` is null.
extern "C" int hostline_call_native(void (*function)(), void* user_data, const DLTensor* args,
                                    int32_t n_args, DLTensor* outs, int32_t n_outs,
                                    HostlineCompletion* done, char* thrown, size_t room) noexcept {
  try {
    if (done == nullptr) {
      return reinterpret_cast<HostlineFunction>(function)(user_data, args, n_args, outs, n_outs);
    }
    return reinterpret_cast<HostlineDeferredFunction>(function)(user_data, args, n_args, outs,
                                                                n_outs, done);
  } catch (const std::exception& error) {
    std::snprintf(thrown, room, "it threw: %s", error.what());
  } catch (...) {
    std::snprintf(thrown, room, "it threw something that is not a std::exception");
  }
  return -1;
}
