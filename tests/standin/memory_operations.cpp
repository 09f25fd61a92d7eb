// Stream memory operations: a stream waits for a word of memory, or writes one, with no kernel.
#include <span>

#include "memory.hpp"
#include "streams.hpp"

using namespace standin;

namespace {

// Returns the work that applies `use` to the word, once the stream has reached it.
template <class Use>
Work on_word(CUdeviceptr address, bool writes, Use use) {
  static const bool is_supported = setting("STANDIN_MEMORY_OPERATIONS", 1);
  require(is_supported, CUDA_ERROR_NOT_SUPPORTED);
  require(address % sizeof(uint32_t) == 0 && allocation_at(address) != nullptr);
  return [=](Context& context) {
    Access access(context, Access::By::Kernel, "a stream memory operation");
    if (!access.open(address, sizeof(uint32_t), writes)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    use(context, std::atomic_ref(*reinterpret_cast<uint32_t*>(address)));
    return CUDA_SUCCESS;
  };
}

Work wait_for_value(CUdeviceptr address, uint32_t value, unsigned flags) {
  require(flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_EQ,
          CUDA_ERROR_NOT_SUPPORTED);
  return on_word(address, false, [=](Context& context, std::atomic_ref<uint32_t> word) {
    const auto is_reached = [&] {
      const auto excess = static_cast<int32_t>(word.load(std::memory_order_acquire) - value);
      return flags == CU_STREAM_WAIT_VALUE_EQ ? excess == 0 : excess >= 0;
    };
    while (!is_reached() && context.sticky_error == CUDA_SUCCESS) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  });
}

Work write_value(CUdeviceptr address, uint32_t value, unsigned flags) {
  require(flags == CU_STREAM_WRITE_VALUE_DEFAULT);
  return on_word(address, true, [=](Context&, std::atomic_ref<uint32_t> word) { word = value; });
}

}  // namespace

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  return api(__func__, [&] { enqueue(use_stream(stream), wait_for_value(address, value, flags)); });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
  return api(__func__, [&] { enqueue(use_stream(stream), write_value(address, value, flags)); });
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations,
                            unsigned flags) {
  return api(__func__, [&] {
    require(count < 256 && flags == 0);
    std::vector<Work> steps;
    for (const auto& it : std::span(operations, count)) {
      if (it.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32) {
        steps.push_back(
            wait_for_value(it.waitValue.address, it.waitValue.value, it.waitValue.flags));
      } else {
        require(it.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32, CUDA_ERROR_NOT_SUPPORTED);
        steps.push_back(
            write_value(it.writeValue.address, it.writeValue.value, it.writeValue.flags));
      }
    }
    enqueue(use_stream(stream), [steps](Context& context) {
      for (const Work& step : steps) {
        if (CUresult error = step(context)) return error;
      }
      return CUDA_SUCCESS;
    });
  });
}
