// Allocation, copies and fills.
#include "runtime.hpp"

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return forward(cuMemGetInfo, free, total);
}

cudaError_t cudaMalloc(void** pointer, size_t size) { return forward(cuMemAlloc, pointer, size); }

cudaError_t cudaFree(void* pointer) { return forward(cuMemFree, pointer); }

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  return forward(cuMemAllocAsync, pointer, size, stream);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return forward(cuMemFreeAsync, pointer, stream);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return forward(cuMemHostAlloc, pointer, size, flags);
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return forward(cuMemAllocHost, pointer, size);
}

cudaError_t cudaFreeHost(void* pointer) { return forward(cuMemFreeHost, pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  return forward(cuMemHostRegister, pointer, size, flags);
}

cudaError_t cudaHostUnregister(void* pointer) { return forward(cuMemHostUnregister, pointer); }

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return forward(cuMemsetD8, to, value, size);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return forward(cuMemsetD8Async, to, value, size, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return forward(cuMemcpy, to, from, size);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return forward(cuMemcpyAsync, to, from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return forward(cuMemcpyAsync, to, from, size, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
  CUDA_MEMCPY2D plan{};
  plan.dstMemoryType = plan.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
  plan.dstDevice = Same{to};
  plan.dstPitch = to_pitch;
  plan.srcDevice = Same{from};
  plan.srcPitch = from_pitch;
  plan.WidthInBytes = width;
  plan.Height = height;
  return forward(cuMemcpy2DAsync, &plan, stream);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  CUpointer_attribute names[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* outputs[] = {&found->type, &found->device, &found->devicePointer, &found->hostPointer};
  return forward(cuPointerGetAttributes, 4, names, outputs, pointer);
}
