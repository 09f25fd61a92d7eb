// Events, which also carry a capture from one stream to another.
#include <sys/mman.h>

#include "memory.hpp"
#include "streams.hpp"

using namespace standin;

namespace {

Table<CUevent, Event> events("events");

void record(CUevent handle, CUstream stream_handle, unsigned flags) {
  auto event = events.get(handle);
  StreamPtr stream = use_stream(stream_handle);
  require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
  if (flags == CU_EVENT_RECORD_EXTERNAL) {
    require(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    return add_node(*stream, {.records = event});
  }
  event->op = stream->capture ? nullptr : enqueue(stream, {});
  event->capture = stream->capture;
  event->frontier = stream->frontier;
}

void join_capture(const StreamPtr& stream, const Event& event) {
  Capture& capture = *event.capture;
  require(!capture.streams.empty());
  require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (stream->legacy) capture.invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream->capture) {
    stream->capture = event.capture;
    capture.streams.push_back(stream);
  } else if (stream->capture != event.capture) {
    stream->capture->invalidated = true;
    capture.invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  stream->frontier.insert(event.frontier.begin(), event.frontier.end());
}

// The event's last record, for the host to look at; null if there is none.
OpPtr observe(CUevent handle) {
  auto event = events.get(handle);
  require_alive(*event->context);
  if (event->capture) event->capture->invalidate(CUDA_ERROR_CAPTURED_EVENT);
  refuse_unsafe_call_under_capture();
  return event->op;
}

// A real handle points to memory, which callers may check before they trust one.
CUevent fresh_address() {
  static auto* next = static_cast<uint64_t*>(mmap(
      nullptr, size_t{1} << 32, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return reinterpret_cast<CUevent>(next++);
}

}  // namespace

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return api(__func__, [&] {
    bool timed = !(flags & CU_EVENT_DISABLE_TIMING);
    *handle =
        events.add(std::make_shared<Event>(Event{&current_context(), timed}), fresh_address());
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return api(__func__, [&] { require_alive(*events.take(handle)->context); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return api(__func__, [&] { record(handle, stream, CU_EVENT_RECORD_DEFAULT); });
}

CUresult cuEventRecordWithFlags(CUevent handle, CUstream stream, unsigned flags) {
  return api(__func__, [&] { record(handle, stream, flags); });
}

CUresult cuCtxRecordEvent(CUcontext context_handle, CUevent handle) {
  return api(__func__, [&] {
    auto event = events.get(handle);
    Context& context = context_of(context_handle);
    require_alive(context);
    require(event->context == &context, CUDA_ERROR_INVALID_HANDLE);
    refuse_while_any_stream_captures(context);
    std::vector<OpPtr> everything;
    for (auto& [id, op] : context.unfinished) everything.push_back(op);
    *event = {&context, event->timed, submit(context, everything)};
  });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
  return api(__func__, [&] {
    auto event = events.get(handle);
    StreamPtr stream = use_stream(stream_handle);
    if (flags == CU_EVENT_WAIT_EXTERNAL) {
      require(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
      return add_node(*stream, {.awaits = event});
    }
    if (event->capture) return join_capture(stream, *event);
    OpPtr recorded = event->op;
    if (!recorded) return;
    if (stream->capture) stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    wait_for_room(stream);
    std::vector<OpPtr> after = predecessors(*stream);
    after.push_back(recorded);
    append(stream, after);
  });
}

CUresult cuEventQuery(CUevent handle) {
  return api(__func__, [&] {
    OpPtr op = observe(handle);
    require(!op || op->done, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return api(__func__, [&] {
    wait_for(observe(handle));
    trim_pools();
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return api(__func__, [&] {
    OpPtr first = observe(start), last = observe(end);
    bool timed = events.get(start)->timed && events.get(end)->timed;
    require(timed && first && last && first->context == last->context, CUDA_ERROR_INVALID_HANDLE);
    require(first->done && last->done, CUDA_ERROR_NOT_READY);
    *milliseconds = float(int64_t(last->finished_ns - first->finished_ns) * 1e-6);
  });
}

// The version that drivers before CUDA 12.8 have.
#undef cuEventElapsedTime
EXPORT CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
