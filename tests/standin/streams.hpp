// Streams, events, and the graphs that a capture builds from them.
#pragma once

#include "scheduler.hpp"

namespace standin {

struct Capture;
struct Event;

struct Node {
  Work work;
  std::shared_ptr<Event> records;  // With CU_EVENT_RECORD_EXTERNAL.
  std::shared_ptr<Event> awaits;   // With CU_EVENT_WAIT_EXTERNAL.
  std::set<size_t> after;          // Indices of earlier nodes.
  Context* context;
};

struct Graph {
  std::vector<Node> nodes;
  std::multimap<CUuserObject, std::shared_ptr<void>> user_objects;  // An entry a reference.
  bool has_memory_nodes = false;
  std::weak_ptr<void> last_executable;
};

struct Stream {
  Context* context;
  bool blocking;  // Whether it orders itself with the legacy stream.
  bool legacy = false;
  int priority = 0;
  uint64_t id = next_id();
  size_t hardware_queue = 0;
  OpPtr tail;
  int unfinished = 0;
  std::shared_ptr<Capture> capture;
  std::set<size_t> frontier;  // The nodes that the next captured one comes after.
};

using StreamPtr = std::shared_ptr<Stream>;

struct Event {
  Context* context;
  bool timed;
  OpPtr op;                          // Its last record, outside a capture...
  std::shared_ptr<Capture> capture;  // ...or inside one.
  std::set<size_t> frontier;
};

struct Capture {
  CUstreamCaptureMode mode;
  CUgraph graph;
  std::vector<StreamPtr> streams;  // The first began it. Empty once it has ended.
  uint64_t thread = thread_id();
  uint64_t id = next_id();
  bool invalidated = false;

  [[noreturn]] void invalidate(CUresult error) {
    invalidated = true;
    throw error;
  }
};

inline Table<CUgraph, Graph> graphs("graphs");

// `find_stream` only resolves the handle. `use_stream` is for calls that queue or wait: it also
// refuses a dead context, an invalidated capture, and the legacy stream where a capture forbids it.
StreamPtr find_stream(CUstream handle);
StreamPtr use_stream(CUstream handle);

// Queues `work`, or captures it and returns null. Blocks while the launch queue is full.
OpPtr enqueue(const StreamPtr& stream, Work work);

// Under CUDA_LAUNCH_BLOCKING=1, waits for a kernel or graph that has just been queued.
void end_launch(const OpPtr& op);

// The steps of `enqueue`, for callers that queue more than plain work.
void wait_for_room(const StreamPtr& stream);
std::vector<OpPtr> predecessors(Stream& stream);
OpPtr append(const StreamPtr& stream, const std::vector<OpPtr>& after, Work work = {},
             std::function<void()> on_finish = {});
void add_node(Stream& stream, Node node);

// Each throws, and invalidates the captures concerned, where a real driver does.
void refuse_unsafe_call_under_capture();
void refuse_while_any_stream_captures(const Context& context);
void refuse_legacy_stream_under_capture(const Context& context);

}  // namespace standin
