// Executable graphs and their launches.
#include "streams.hpp"

using namespace standin;

namespace {

struct Executable {
  Graph graph;  // A copy, which shares the references to user objects.
  OpPtr last_launch;
};

Table<CUgraphExec, Executable> executables("graph_execs");

CUgraphExec instantiate(CUgraph handle) {
  current_context();
  auto graph = graphs.get(handle);
  require(!graph->has_memory_nodes || graph->last_executable.expired(), CUDA_ERROR_NOT_SUPPORTED);
  auto executable = std::make_shared<Executable>(Executable{*graph});
  graph->last_executable = executable;
  return executables.add(executable);
}

void launch(const std::shared_ptr<Executable>& executable, const StreamPtr& stream) {
  std::vector<OpPtr> before = predecessors(*stream);
  before.push_back(executable->last_launch);
  OpPtr start = submit(*stream->context, before);
  std::vector<OpPtr> ops;
  for (const Node& node : executable->graph.nodes) {
    std::vector<OpPtr> after{start, node.awaits ? node.awaits->op : nullptr};
    for (size_t index : node.after) after.push_back(ops[index]);
    ops.push_back(submit(*node.context, after, node.work));
    if (node.records) *node.records = {node.records->context, node.records->timed, ops.back()};
  }
  ops.push_back(start);
  // A launch keeps its graph's user objects until it ends.
  OpPtr end = submit(*stream->context, ops, {}, [executable] {});
  executable->last_launch = append(stream, {end});
}

}  // namespace

CUresult cuGraphDestroy(CUgraph handle) {
  return api(__func__, [&] { graphs.take(handle); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph, unsigned long long) {
  return api(__func__, [&] { *handle = instantiate(graph); });
}

CUresult cuGraphInstantiateWithParams(CUgraphExec* handle, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS* params) {
  return api(__func__, [&] {
    params->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    *handle = instantiate(graph);
    params->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  return api(__func__, [&] { executables.take(handle); });
}

CUresult cuGraphUpload(CUgraphExec handle, CUstream stream) {
  return api(__func__, [&] {
    executables.get(handle);
    use_stream(stream);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  return api(__func__, [&] {
    auto executable = executables.get(handle);
    StreamPtr stream = use_stream(stream_handle);
    if (stream->capture) stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    wait_for_room(stream);
    launch(executable, stream);
    end_launch(executable->last_launch);
  });
}
