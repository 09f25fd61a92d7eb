// Streams: their order, the legacy stream, the launch queue and host functions.
#include "streams.hpp"

#include "memory.hpp"

namespace standin {
namespace {

constexpr int kLaunchQueueDepth = 1020;

Table<CUstream, Stream> streams("streams");
// A real handle is a heap address, and the next stream is likely to get a destroyed one's.
auto& free_handles = *new std::vector<CUstream>;
std::mutex host_function_lock;

StreamPtr new_stream(Context& context, bool blocking) {
  return std::make_shared<Stream>(Stream{&context, blocking});
}

// A busy stream keeps its queue. Another takes an idle one, or else the one stuck the longest.
OpPtr& hardware_queue_of(Stream& stream) {
  auto& queues = stream.context->hardware_queues;
  if (stream.unfinished == 0) {
    auto chosen = std::ranges::find_if(queues, [](auto& last) { return !last || last->done; });
    if (chosen == queues.end()) chosen = std::ranges::min_element(queues, {}, &Op::id);
    stream.hardware_queue = chosen - queues.begin();
  }
  return queues[stream.hardware_queue];
}

CUstream create_stream(unsigned flags, int priority) {
  require(flags <= CU_STREAM_NON_BLOCKING);
  StreamPtr stream = new_stream(current_context(), flags == CU_STREAM_DEFAULT);
  stream->priority = std::clamp(priority, -5, 0);
  if (free_handles.empty()) free_handles.push_back(static_cast<CUstream>(calloc(1, 64)));
  CUstream handle = free_handles.back();
  free_handles.pop_back();
  return streams.add(stream, handle);
}

// What must be done for the stream to count as idle. Asking is illegal under capture.
OpPtr last_op(CUstream handle) {
  StreamPtr stream = use_stream(handle);
  if (stream->capture) stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  refuse_unsafe_call_under_capture();
  if (!stream->legacy) return stream->tail;
  std::vector<OpPtr> after = stream->context->since_legacy_op;
  after.push_back(stream->tail);
  return submit(*stream->context, after);
}

}  // namespace

StreamPtr find_stream(CUstream handle) {
  if (handle && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return streams.get(handle);
  }
  Context& context = current_context();
  bool legacy = handle != CU_STREAM_PER_THREAD;
  StreamPtr& stream = context.default_streams[legacy ? 0 : thread_id()];
  if (!stream) {
    stream = new_stream(context, !legacy);
    stream->legacy = legacy;
  }
  return stream;
}

StreamPtr use_stream(CUstream handle) {
  StreamPtr stream = find_stream(handle);
  require_alive(*stream->context);
  if (stream->legacy) refuse_legacy_stream_under_capture(*stream->context);
  require(!stream->capture || !stream->capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return stream;
}

void wait_for_room(const StreamPtr& stream) {
  wait_until([&] { return stream->unfinished < kLaunchQueueDepth; });
}

std::vector<OpPtr> predecessors(Stream& stream) {
  Context& context = *stream.context;
  std::vector<OpPtr> after = stream.legacy ? context.since_legacy_op : std::vector<OpPtr>();
  after.push_back(stream.tail);
  if (auto legacy = context.default_streams.find(0);
      stream.blocking && legacy != context.default_streams.end()) {
    after.push_back(legacy->second->tail);
  }
  after.push_back(hardware_queue_of(stream));
  return after;
}

OpPtr append(const StreamPtr& stream, const std::vector<OpPtr>& after, Work work,
             std::function<void()> on_finish) {
  Context& context = *stream->context;
  ++stream->unfinished;
  OpPtr op = submit(context, after, std::move(work), [stream, on_finish] {
    --stream->unfinished;
    if (on_finish) on_finish();
  });
  if (stream->legacy) context.since_legacy_op.clear();
  if (stream->blocking) {
    std::erase_if(context.since_legacy_op,
                  [&](const OpPtr& earlier) { return earlier->done || earlier == stream->tail; });
    context.since_legacy_op.push_back(op);
  }
  context.hardware_queues[stream->hardware_queue] = op;
  return stream->tail = op;
}

void end_launch(const OpPtr& op) {
  static const bool blocking = setting("CUDA_LAUNCH_BLOCKING", 0);
  if (blocking) wait_for(op);
}

OpPtr enqueue(const StreamPtr& stream, Work work) {
  if (stream->capture) {
    add_node(*stream, {.work = std::move(work)});
    return nullptr;
  }
  wait_for_room(stream);
  return append(stream, predecessors(*stream), std::move(work));
}

}  // namespace standin

using namespace standin;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return api(__func__, [&] { *handle = create_stream(flags, 0); });
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  return api(__func__, [&] { *handle = create_stream(flags, priority); });
}

CUresult cuStreamDestroy(CUstream handle) {
  return api(__func__, [&] {
    StreamPtr stream = streams.take(handle);
    free_handles.push_back(handle);
    require_alive(*stream->context);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return api(__func__, [&] {
    wait_for(last_op(handle));
    trim_pools();
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return api(__func__, [&] {
    OpPtr op = last_op(handle);
    require(!op || op->done, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return api(__func__, [&] { *context = find_stream(handle)->context->handle(); });
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext* context, CUgreenCtx* green) {
  set_optional(green, nullptr);
  return cuStreamGetCtx(handle, context);
}

CUresult cuStreamGetDevice(CUstream handle, CUdevice* device) {
  return api(__func__, [&] { *device = find_stream(handle)->context->device; });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return api(__func__, [&] { *id = find_stream(handle)->id; });
}

CUresult cuStreamGetPriority(CUstream handle, int* priority) {
  return api(__func__, [&] { *priority = find_stream(handle)->priority; });
}

CUresult cuStreamGetFlags(CUstream handle, unsigned* flags) {
  return api(__func__, [&] {
    StreamPtr stream = find_stream(handle);
    *flags = stream->blocking || stream->legacy ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* user_data) {
  return api(__func__, [&] {
    require(function);
    enqueue(use_stream(handle), [=](Context& context) {
      std::lock_guard one_at_a_time(host_function_lock);
      inside_callback = "a host function";
      if (context.sticky_error == CUDA_SUCCESS) function(user_data);
      inside_callback = nullptr;
      return CUDA_SUCCESS;
    });
  });
}
