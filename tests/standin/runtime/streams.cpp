// Streams, events and graphs.
#include "runtime.hpp"

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return forward(cuStreamCreate, stream, 0); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return forward(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return forward(cuStreamCreateWithPriority, stream, flags, priority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return forward(cuStreamDestroy, stream); }

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return forward(cuStreamGetFlags, stream, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return forward(cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return forward(cuStreamQuery, stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return forward(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return forward(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return forward(cuLaunchHostFunc, stream, function, data);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return forward(cuEventCreate, event, 0); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return forward(cuEventCreate, event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return forward(cuEventDestroy, event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return forward(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return forward(cuEventRecordWithFlags, event, stream, flags);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return forward(cuEventQuery, event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return forward(cuEventSynchronize, event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return forward(cuEventElapsedTime, milliseconds, start, end);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return forward(cuStreamBeginCapture, stream, mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return forward(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return forward(cuStreamIsCapturing, stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  return forward(cuStreamGetCaptureInfo, stream, status, id, graph, nodes, edges, count);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return forward(cuThreadExchangeStreamCaptureMode, mode);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return forward(cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return forward(cuGraphDestroy, graph); }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return forward(cuGraphInstantiateWithFlags, executable, graph, flags);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return forward(cuGraphInstantiateWithFlags, executable, graph, flags);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return forward(cuGraphUpload, executable, stream);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return forward(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return forward(cuGraphExecDestroy, executable);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy,
                                 unsigned count, unsigned flags) {
  return forward(cuUserObjectCreate, object, pointer, destroy, count, flags);
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return forward(cuUserObjectRelease, object, count);
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  return forward(cuGraphRetainUserObject, graph, object, count, flags);
}
