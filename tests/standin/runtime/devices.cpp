// Errors, devices and the implicit context.
#include <atomic>
#include <utility>

#include "runtime.hpp"

namespace {

thread_local cudaError_t last_error;

CUresult primary_context(int device, CUcontext* context) {
  static std::atomic<CUcontext> retained[32];
  if (CUresult error = cuInit(0)) return error;
  if (CUresult error = cuDeviceGet(&device, device)) return error;
  if ((*context = retained[device])) return CUDA_SUCCESS;
  CUresult result = cuDevicePrimaryCtxRetain(context, device);
  retained[device] = *context;
  return result;
}

CUresult set_device(int device) {
  CUcontext context;
  CUresult error = primary_context(device, &context);
  return error ? error : cuCtxSetCurrent(context);
}

template <class... Parameters, class... Arguments>
cudaError_t without_context(CUresult (*function)(Parameters...), Arguments... arguments) {
  CUresult error = cuInit(0);
  return remember(error ? error : function(Same{arguments}...));
}

}  // namespace

cudaError_t remember(CUresult result) {
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) last_error = cudaError_t(result);
  return cudaError_t(result);
}

CUresult enter_context() {
  CUcontext current = nullptr;
  cuCtxGetCurrent(&current);
  return current ? CUDA_SUCCESS : set_device(0);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return remember(cuDriverGetVersion(version)); }
cudaError_t cudaGetDeviceCount(int* count) { return without_context(cuDeviceGetCount, count); }
cudaError_t cudaSetDevice(int device) { return remember(set_device(device)); }
cudaError_t cudaDeviceSynchronize() { return forward(cuCtxSynchronize); }

cudaError_t cudaGetDevice(int* device) {
  CUresult error = cuCtxGetDevice(device);
  if (error == CUDA_SUCCESS) return cudaSuccess;
  *device = 0;
  return remember(cuInit(0));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return without_context(cuDeviceGetAttribute, value, attribute, device);
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return without_context(cuDeviceGetPCIBusId, id, length, device);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return without_context(cuDeviceCanAccessPeer, can, device, peer);
}

cudaError_t cudaDeviceEnablePeerAccess(int device, unsigned flags) {
  CUcontext peer;
  if (CUresult error = primary_context(device, &peer)) return remember(error);
  return forward(cuCtxEnablePeerAccess, peer, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return forward(cuCtxGetStreamPriorityRange, least, greatest);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  auto& p = *properties = {};
  if (auto error = without_context(cuDeviceGetName, p.name, sizeof p.name, device)) return error;
  cuDeviceGetUuid(&p.uuid, device);
  cuDeviceTotalMem(&p.totalGlobalMem, device);
  auto get = [&](cudaDeviceAttr attribute) {
    int value = 0;
    cudaDeviceGetAttribute(&value, attribute, device);
    return value;
  };
  p.major = get(cudaDevAttrComputeCapabilityMajor);
  p.minor = get(cudaDevAttrComputeCapabilityMinor);
  p.multiProcessorCount = get(cudaDevAttrMultiProcessorCount);
  p.warpSize = get(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = get(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = get(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  p.regsPerMultiprocessor = get(cudaDevAttrMaxRegistersPerMultiprocessor);
  p.sharedMemPerBlock = get(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.l2CacheSize = get(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = get(cudaDevAttrGlobalMemoryBusWidth);
  p.pciBusID = get(cudaDevAttrPciBusId);
  p.unifiedAddressing = get(cudaDevAttrUnifiedAddressing);
  for (int axis = 0; axis < 3; ++axis) {
    p.maxThreadsDim[axis] = get(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    p.maxGridSize[axis] = get(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  return remember(cuGetProcAddress(name, function, version, flags, Same{status}));
}
