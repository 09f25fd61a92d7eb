// The calls of the CUDA runtime that torch and CuPy make, as driver calls. NVIDIA's runtime cannot
// be used, since it needs undocumented tables from the driver.
#pragma once

#include <cuda.h>

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#define EXPORT extern "C" __attribute__((visibility("default")))

// Keeps an error for `cudaGetLastError`. The two sets of codes agree wherever the stand-in fails.
cudaError_t remember(CUresult result);

// Starts the driver, and makes GPU 0 current on a thread that has no context.
CUresult enter_context();

// The value of a runtime call that needs a context.
#define IN_CONTEXT(call)                \
  remember([&] {                        \
    CUresult entered = enter_context(); \
    return entered ? entered : (call);  \
  }())

// The runtime's types are the driver's under other names. This converts one to whichever is wanted.
template <class From>
struct Same {
  From value;

  template <class To>
  operator To() const {
    return (To)value;
  }
};

template <class From>
Same(From) -> Same<From>;

// A runtime call that has the same parameters as a driver call.
template <class... Parameters, class... Arguments>
cudaError_t forward(CUresult (*function)(Parameters...), Arguments... arguments) {
  return IN_CONTEXT(function(Same{arguments}...));
}
