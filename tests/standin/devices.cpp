// Devices, their primary contexts and each thread's stack of contexts.
#include <pthread.h>

#include "clock.hpp"
#include "kernels.hpp"
#include "memory.hpp"
#include "streams.hpp"
#include "strictness.hpp"

namespace standin {
namespace {

thread_local std::vector<Context*> context_stack;

// An H100's, but with few multiprocessors and a small cache, so that work sized by them is quick.
auto& attributes = *new std::map<CUdevice_attribute, int>{
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
    {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, kMultiprocessors},
    {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
    {CU_DEVICE_ATTRIBUTE_MAX_PITCH, INT32_MAX},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10},
    {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 64 << 10},
    {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, kDefaultClockKhz},
    {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2619000},
    {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
    {CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT, 3},
    {CU_DEVICE_ATTRIBUTE_ECC_ENABLED, 1},
    {CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1},
    {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
    {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
    {CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1},
    {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
};

Context& active(Context& context) {
  require(context.retained > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context;
}

Context& top_of_stack() {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  return active(*context_stack.back());
}

void synchronize(Context& context) {
  refuse_while_any_stream_captures(context);
  drain(context);
  trim_pools();
}

}  // namespace

Context& current_context() {
  require_alive(top_of_stack());
  return top_of_stack();
}

Context* current_context_if_any() { return context_stack.empty() ? nullptr : context_stack.back(); }

Context& context_of(CUdevice device) {
  require(device >= 0 && size_t(device) < contexts.size(), CUDA_ERROR_INVALID_DEVICE);
  return contexts[device];
}

Context& context_of(CUcontext handle) {
  for (auto* kind : {&contexts, &green_contexts}) {
    for (Context& context : *kind) {
      if (context.handle() == handle) return active(context);
    }
  }
  throw CUDA_ERROR_INVALID_CONTEXT;
}

int device_attribute(CUdevice_attribute attribute) { return attributes[attribute]; }

}  // namespace standin

using namespace standin;

CUresult cuInit(unsigned flags) {
  return api(__func__, [&] {
    require(flags == 0);
    if (!contexts.empty()) return;
    int count = std::min<int64_t>(setting("STANDIN_DEVICES", 2), 32);
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    require(count > 0 && (!visible || *visible), CUDA_ERROR_NO_DEVICE);
    for (int device = 0; device < count; ++device) {
      Context& context = contexts.emplace_back();
      context.device = device;
      context.hardware_queues.resize(
          std::max<int64_t>(setting("CUDA_DEVICE_MAX_CONNECTIONS", 8), 1));
    }
    pthread_atfork(nullptr, nullptr, [] { forked_after_init = true; });
  });
}

CUresult cuDriverGetVersion(int* version) {
  return api(__func__, [&] { *version = driver_version(); });
}

CUresult cuDeviceGetCount(int* count) {
  return api(__func__, [&] { *count = contexts.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api(__func__, [&] { *device = context_of(ordinal).device; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return api(__func__,
             [&] { snprintf(name, length, "Stand-in GPU %d", context_of(device).device); });
}

CUresult cuDeviceGetPCIBusId(char* id, int length, CUdevice device) {
  return api(__func__,
             [&] { snprintf(id, length, "0000:%02x:00.0", context_of(device).device + 1); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return api(__func__, [&] {
    for (int i = 0; i < 16; ++i) uuid->bytes[i] = char(0x11 * i + context_of(device).device);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return api(__func__, [&] {
    context_of(device);
    require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? device + 1 : device_attribute(attribute);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return api(__func__, [&] { *bytes = budget_of(context_of(device).device).limit; });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return api(__func__, [&] {
    *can = &context_of(device) != &context_of(peer) && setting("STANDIN_PEER_ACCESS", 1);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return api(__func__, [&] {
    ++context_of(device).retained;
    *handle = context_of(device).handle();
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return api(__func__, [&] {
    require(context_of(device).retained > 0, CUDA_ERROR_INVALID_CONTEXT);
    --context_of(device).retained;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  return api(__func__, [&] {
    *flags = 0;
    *is_active = context_of(device).retained > 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return api(__func__, [&] { context_stack.push_back(&context_of(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return api(__func__, [&] {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    set_optional(handle, context_stack.back()->handle());
    context_stack.pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return api(__func__, [&] {
    Context* context = handle ? &context_of(handle) : nullptr;
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return api(__func__,
             [&] { *handle = context_stack.empty() ? nullptr : context_stack.back()->handle(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api(__func__, [&] { *device = top_of_stack().device; });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return api(__func__, [&] { *device = (handle ? context_of(handle) : top_of_stack()).device; });
}

CUresult cuCtxSynchronize() {
  return api(__func__, [&] { synchronize(current_context()); });
}

CUresult cuCtxSynchronize_v2(CUcontext handle) {
  return api(__func__, [&] { synchronize(handle ? context_of(handle) : current_context()); });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return api(__func__, [&] {
    current_context();
    set_optional(least, 0);
    set_optional(greatest, -5);
  });
}

CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  return api(__func__, [&] {
    current_context();
    *value = 1 << 20;
  });
}

CUresult cuCtxSetLimit(CUlimit, size_t) {
  return api(__func__, [&] { drain_exclusively(current_context()); });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return api(__func__, [&] {
    Context& context = current_context();
    uint32_t bit = 1u << context_of(peer).device;
    require(flags == 0 && peer != context.handle());
    require(setting("STANDIN_PEER_ACCESS", 1), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(!(context.peers & bit), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    context.peers |= bit;
  });
}

EXPORT CUresult cuProfilerStart() {
  return api(__func__, [&] { current_context(); });
}

EXPORT CUresult cuProfilerStop() {
  return api(__func__, [&] { current_context(); });
}

// Returns the value before, which is the same on every device.
EXPORT int standin_set_attribute(CUdevice_attribute attribute, int value) {
  std::lock_guard guard(driver_lock);
  std::swap(attributes[attribute], value);
  return value;
}

// With CUDA_SUCCESS, brings the context back once its work has been dropped.
EXPORT CUresult standin_set_sticky_error(CUdevice device, CUresult error) {
  return api(__func__, [&] {
    Context& context = context_of(device);
    if (error == CUDA_SUCCESS) wait_until([&] { return context.unfinished.empty(); });
    context.sticky_error = error;
    wake_waiters();
  });
}
