// cuMemcpyBatchAsync, which the benchmarks compare with. It runs as one copy after another.
#include "streams.hpp"

using namespace standin;

CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* first_copies,
                            size_t attribute_count, CUstream handle) {
  CUresult result = api(__func__, [&] {
    StreamPtr stream = use_stream(handle);
    if (stream->capture) stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->legacy);
    require(attribute_count > 0 && attribute_count <= count && first_copies[0] == 0);
    for (size_t i = 0; i < attribute_count; ++i) {
      require(attributes[i].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
    }
  });
  for (size_t i = 0; i < count && result == CUDA_SUCCESS; ++i) {
    result = cuMemcpyAsync(targets[i], sources[i], sizes[i], handle);
  }
  return result;
}
