// Copies and fills.
#include "memory.hpp"
#include "streams.hpp"

using namespace standin;

namespace {

// Up to this size, pageable memory is staged and the upload returns at once.
constexpr size_t kStagedBytes = 64 << 10;

// One side of a copy: `height` rows of `width` bytes.
struct Rows {
  uintptr_t address;
  size_t width, height = 1, pitch = 0;
  CUmemorytype claimed = CU_MEMORYTYPE_UNIFIED;
  bool pageable = false, on_host = false;

  size_t span() const { return (height - 1) * pitch + width; }
  char* row(size_t index) const { return reinterpret_cast<char*>(address + index * pitch); }

  // Finds out what memory this is, and refuses what a real driver refuses at the call.
  void classify() {
    AllocationPtr allocation = allocation_at(address);
    if (!allocation && was_retired(address)) {
      report("the memory has been freed");
      throw CUDA_ERROR_INVALID_VALUE;
    }
    pageable = !allocation;
    on_host = pageable || allocation->on_host();
    require(address != 0 && (height == 1 || (pitch >= width && pitch <= INT32_MAX)));
    require(!(claimed == CU_MEMORYTYPE_DEVICE && pageable));
    require(!(claimed == CU_MEMORYTYPE_HOST && !on_host));
    while (allocation && allocation->end() - address < span()) {
      require(allocation->kind == Kind::Mapped);
      allocation = allocation_at(allocation->end());
      require(allocation != nullptr);
    }
  }

  bool open(Access& access, bool write) const {
    return pageable || access.open(address, span(), write);
  }
};

void move_rows(const Rows& to, const Rows& from) {
  for (size_t y = 0; y < to.height; ++y) memmove(to.row(y), from.row(y), to.width);
}

OpPtr copy(Rows to, Rows from, CUstream handle, Access::By by = Access::By::Copy) {
  current_context();
  StreamPtr stream = use_stream(handle);
  if (to.width == 0 || to.height == 0) return nullptr;
  to.classify();
  from.classify();
  bool blocks = to.pageable || from.pageable || (to.on_host && from.on_host);
  std::shared_ptr<char[]> staging;
  if (from.pageable && !to.on_host && !stream->capture && from.span() <= kStagedBytes) {
    staging.reset(new char[from.span()]);
    Rows original = from;
    from.address = reinterpret_cast<uintptr_t>(staging.get());
    move_rows(from, original);
    blocks = false;
  }
  OpPtr op = enqueue(stream, [to, from, staging, by](Context& context) {
    Access access(context, by, "a copy");
    if (!from.open(access, false) || !to.open(access, true)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    move_rows(to, from);
    return CUDA_SUCCESS;
  });
  if (blocks) wait_for(op);
  return op;
}

Rows device(CUdeviceptr address, size_t size) {
  return {.address = address, .width = size, .claimed = CU_MEMORYTYPE_DEVICE};
}

Rows host(const void* address, size_t size) {
  return {.address = uintptr_t(address), .width = size, .claimed = CU_MEMORYTYPE_HOST};
}

template <class T>
void fill(CUdeviceptr address, T value, size_t count, CUstream handle, size_t height = 1,
          size_t pitch = 0) {
  current_context();
  StreamPtr stream = use_stream(handle);
  if (count == 0 || height == 0) return;
  require(address % sizeof value == 0 && pitch % sizeof value == 0);
  Rows to{address, count * sizeof value, height, pitch, CU_MEMORYTYPE_DEVICE};
  to.classify();
  enqueue(stream, [to, value](Context& context) {
    Access access(context, Access::By::Copy, "a memset");
    if (!to.open(access, true)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    for (size_t y = 0; y < to.height; ++y) {
      memcpy(to.row(y), &value, sizeof value);
      for (size_t done = sizeof value; done < to.width; done *= 2) {
        memcpy(to.row(y) + done, to.row(y), std::min(done, to.width - done));
      }
    }
    return CUDA_SUCCESS;
  });
}

// The calls that take no stream use the legacy one.
CUstream implicit_stream() {
  refuse_legacy_stream_under_capture(current_context());
  refuse_unsafe_call_under_capture();
  return CU_STREAM_LEGACY;
}

}  // namespace

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return api(__func__, [&] { copy({to, size}, {from, size}, stream); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return api(__func__, [&] { copy(device(to, size), host(from, size), stream); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return api(__func__, [&] { copy(host(to, size), device(from, size), stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return api(__func__, [&] { copy(device(to, size), device(from, size), stream); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream handle) {
  return api(__func__, [&] {
    context_of(to_context);
    context_of(from_context);
    if (auto capture = use_stream(handle)->capture) {
      capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    copy(device(to, size), device(from, size), handle, Access::By::PeerCopy);
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* plan, CUstream stream) {
  return api(__func__, [&] {
    auto side = [&](CUmemorytype type, const void* on_host, CUdeviceptr on_device, size_t x,
                    size_t y, size_t pitch) {
      require(type != 0 && type != CU_MEMORYTYPE_ARRAY);
      uintptr_t base = type == CU_MEMORYTYPE_HOST ? uintptr_t(on_host) : on_device;
      return Rows{base + y * pitch + x, plan->WidthInBytes, plan->Height, pitch, type};
    };
    copy(side(plan->dstMemoryType, plan->dstHost, plan->dstDevice, plan->dstXInBytes, plan->dstY,
              plan->dstPitch),
         side(plan->srcMemoryType, plan->srcHost, plan->srcDevice, plan->srcXInBytes, plan->srcY,
              plan->srcPitch),
         stream);
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return api(__func__, [&] { wait_for(copy({to, size}, {from, size}, implicit_stream())); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return api(__func__,
             [&] { wait_for(copy(device(to, size), host(from, size), implicit_stream())); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return api(__func__,
             [&] { wait_for(copy(host(to, size), device(from, size), implicit_stream())); });
}

// Like the real one, it returns before the memory is set.
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return api(__func__, [&] { fill(to, value, count, implicit_stream()); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return api(__func__, [&] { fill(to, value, count, stream); });
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
  return api(__func__, [&] { fill(to, value, count, stream); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return api(__func__, [&] { fill(to, value, count, stream); });
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                           size_t height, CUstream stream) {
  return api(__func__, [&] { fill(to, value, width, stream, height, pitch); });
}
