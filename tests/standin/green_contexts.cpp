// Green contexts. Each is a context of its own on its device, and has all of the multiprocessors.
#include "kernels.hpp"
#include "streams.hpp"

using namespace standin;

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource* resource, CUdevResourceType type) {
  return api(__func__, [&] {
    context_of(device);
    require(type == CU_DEV_RESOURCE_TYPE_SM);
    resource->type = type;
    resource->sm.smCount = kMultiprocessors;
  });
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* description, CUdevResource* resources,
                                   unsigned count) {
  return api(__func__, [&] {
    require(resources && count > 0);
    *description = reinterpret_cast<CUdevResourceDesc>(next_id());
  });
}

CUresult cuGreenCtxCreate(CUgreenCtx* handle, CUdevResourceDesc description, CUdevice device,
                          unsigned flags) {
  return api(__func__, [&] {
    require(description && flags == CU_GREEN_CTX_DEFAULT_STREAM);
    Context& primary = context_of(device);
    Context& green = green_contexts.emplace_back();
    ++primary.retained;
    green.device = device;
    green.retained = 1;
    green.hardware_queues.resize(primary.hardware_queues.size());
    *handle = reinterpret_cast<CUgreenCtx>(green.handle());
  });
}

CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) {
  return api(__func__, [&] { *context = context_of(reinterpret_cast<CUcontext>(green)).handle(); });
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
  return api(__func__, [&] {
    Context& context = context_of(reinterpret_cast<CUcontext>(green));
    context.retained = 0;
    --context_of(context.device).retained;
  });
}
