// Kernels that nvcc has compiled into a library. Each launch is skipped, under the kernel's name.
#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "runtime.hpp"

extern "C" CUresult standin_skip_kernel(const char* name, CUstream stream);
extern "C" CUresult standin_launch_sleep(uint64_t cycles, CUstream stream);

namespace {

std::mutex names_lock;
auto& names = *new std::unordered_map<const void*, const char*>;  // By the host's stub.
thread_local cudaLaunchConfig_t pushed;

cudaError_t launch(const void* stub, void** arguments, cudaStream_t stream) {
  std::unique_lock held(names_lock);
  const char* symbol = names.try_emplace(stub, "an unregistered kernel").first->second;
  held.unlock();
  std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), free);
  const char* name = plain ? plain.get() : symbol;
  // That of `torch.cuda._sleep`, which has only to take its time.
  if (std::string_view(name).ends_with("::spin_kernel(long)")) {
    return forward(standin_launch_sleep, *static_cast<long*>(arguments[0]), stream);
  }
  return forward(standin_skip_kernel, name, stream);
}

}  // namespace

EXPORT void* __cudaRegisterFatBinary(void* image) { return image; }
EXPORT void __cudaRegisterFatBinaryEnd(void*) {}
EXPORT void __cudaUnregisterFatBinary(void*) {}
EXPORT void __cudaRegisterVar(void*) {}

EXPORT void __cudaRegisterFunction(void*, const void* stub, const char* symbol) {
  std::lock_guard guard(names_lock);
  names[stub] = symbol;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared,
                                            cudaStream_t stream) {
  pushed = {grid, block, shared, stream, nullptr, 0};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                              cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                                      cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* stub, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return launch(stub, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  return launch(stub, arguments, config->stream);
}
