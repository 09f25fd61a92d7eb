// Semaphore, Fence and Event.
#include "hostline/python/device.rs.h"
#include "hostline/python/timeline.rs.h"
#include "submit.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(Event, "Event");
}  // namespace

HOSTLINE_TOPIC(timeline, module) {
  Class<PyEvent>(module, "Event", collected<PyEvent>(), nb::is_weak_referenceable(), nb::is_final(),
                 R"doc(
A CUDA event from `Semaphore.export_timepoint`.

`wait_event` of a torch or CuPy stream accepts it. Keep it alive while its handle is in use.

If the semaphore fails, `query` and `synchronize` raise that failure, and `wait` passes it on
to the stream. A bare CUDA event cannot carry a failure. So if another library waits for the
event, check for a failure afterwards with `Semaphore.query`.
)doc")
      .def_prop_ro("handle", &event_handle, "The `cudaEvent_t`. Do not record or destroy it.")
      .def_prop_ro("cuda_event", &event_handle, "`handle`, by torch's name.")
      .def_prop_ro("ptr", &event_handle, "`handle`, by CuPy's name.")
      .def("__int__", &event_handle)
      .def("query", &event_query, "Whether the work before the event has ended.")
      .def("synchronize", typed<void(py::Float)>(&event_synchronize), "timeout"_a = nb::none(),
           "Waits for the event. Raises `TimeoutError` after `timeout` seconds.")
      .def("wait", typed<void(py::StreamLike)>(&event_wait), "stream"_a = nb::none(),
           "Does what `Stream.wait` does, on a GPU's stream. The default is the current one.")
      .def("__repr__", &event_repr);

  Class<PySemaphore>(module, "Semaphore", collected<PySemaphore>(), nb::is_weak_referenceable(),
                     nb::is_final(),
                     R"doc(
A rising 64-bit counter, from `Device.create_semaphore`.

Any thread and any device may use it. Other processes may too, if it is shareable.

A host function that would have to wait for a semaphore of its own device gets an error,
since that could deadlock. A forked child can use only its parent's shareable semaphores.
)doc")
      .def("export", typed<py::Bytes()>(&semaphore_handle),
           "The handle of a shareable semaphore, valid while any process holds the semaphore.")
      .def_static("open", typed<py::Semaphore(py::Bytes, py::DeviceLike)>(&semaphore_open),
                  "handle"_a, "device"_a = nb::none(),
                  R"doc(
Opens a semaphore that a process of the same user has exported. Pickling does the same.

Waits, fences, queues, streams, asyncio and failure all work across processes. The semaphore's
`device` is the CPU by default, but any device may use it.

A process *holds* the semaphore from when it creates or opens it until it drops it and has no
queued work that uses it. A forked worker of `multiprocessing` holds an inherited semaphore
from when it first uses it. Any other forked child can use the semaphore, but holds it only if
it opens it.

A holder can leave in three ways:

- If the holder drops it or exits normally (by returning, `sys.exit` or C's `exit`), the
  semaphore goes on working. At an exit, the holder's queued work that would signal it gets two
  seconds. If that work has not run by then, the semaphore fails.
- If the holder is killed, crashes, or calls `os._exit` or `exec`, the semaphore fails within
  0.1 s. The message has that process's id.
- If the holder ends by an uncaught exception, the semaphore fails with a message that names
  the exception. On some versions of Python, such as 3.13, `multiprocessing` handles a worker's
  exception before the exit handlers run. That counts as a normal exit.

Other processes get up to 64 KiB of a failure's message, but not its `__cause__`. They see a
GPU's signal only after the signalling process has seen it on the host, and cannot export that
value as an event any earlier.

While a process waits for the semaphore, it checks every 40 ms whether a holder has died. While
nothing waits, the semaphore uses no CPU.
)doc")
      .def("_pickled_handle", typed<py::Bytes(bool)>(&semaphore_pickled_handle), "in_transit"_a)
      .def_prop_ro("device", typed<py::Device()>(&semaphore_device), "The device that made it.")
      .def("query", &semaphore_query, "The current value. Raises `SemaphoreError` after a failure.")
      .def("signal", typed<void(py::Int)>(&semaphore_signal), "value"_a.none(),
           "Sets the semaphore to `value`.\n\n"
           "Raises `ValueError` unless `value` is above the current value.")
      .def("wait", typed<bool(py::Int, py::Float)>(&semaphore_wait), "value"_a.none(),
           "timeout"_a = nb::none(),
           "Waits until the value is at least `value`. Returns `False` after `timeout` seconds.\n\n"
           "Raises `SemaphoreError` if the semaphore has failed or fails meanwhile.")
      .def("fail", typed<void(py::Str)>(&semaphore_fail), "message"_a.none(),
           "Fails the semaphore, so that every wait and query raises `SemaphoreError`.\n\n"
           "The error has `message`, unless the semaphore had failed already.\n"
           "Queued work that waits for the semaphore is skipped, and its signals fail too.")
      .def("import_timepoint", typed<void(py::Int, py::Any)>(&semaphore_import), "value"_a.none(),
           "event"_a.none(),
           "Signals `value` when a CUDA event that has been recorded completes.\n\n"
           "`event` is a torch or CuPy event, or a handle. You may record it again or destroy it\n"
           "as soon as this returns.")
      .def("export_timepoint", typed<Event(py::Int)>(&semaphore_export), "value"_a.none(),
           R"doc(
Returns a CUDA event that ends when `value` is reached.

Raises `ValueError` if the signal of that value has not been issued to a GPU yet.

A queue operation that waits for a call normally stays on the host, so that it can be skipped
if the call fails. If the event depends on such operations, they are all sent to the GPU now.
They then run even if the call fails, though their signals still fail.
)doc")
      .def("__repr__", &semaphore_repr);

  Class<PyFence>(
      module, "Fence", collected<PyFence>(), nb::is_weak_referenceable(), nb::is_final(),
      "A set of timepoints, each of which is a semaphore and a value.\n\n"
      "A fence is reached when every one of its semaphores has reached its value, so an\n"
      "empty fence is always reached. It keeps only the highest value for each semaphore.")
      .def(
          "__init__", [](Instance<PyFence>* self) { new (self) Instance<PyFence>{fence_new()}; },
          "Makes an empty fence.")
      .def_static("create_at", typed<py::Fence(py::Semaphore, py::Int)>(&fence_create_at),
                  "semaphore"_a.none(), "value"_a.none(), "A fence of one timepoint.")
      .def_static("join", typed<py::Fence(py::Timepoints)>(&fence_join), "fences"_a,
                  "A new fence that is reached when all of `fences` are.")
      .def("insert", typed<void(py::Semaphore, py::Int)>(&fence_insert), "semaphore"_a.none(),
           "value"_a.none(), "Adds a timepoint. Of two for one semaphore, the higher is kept.")
      .def("extend", typed<void(py::Timepoints)>(&fence_extend), "fence"_a,
           "Inserts every timepoint of another fence.")
      .def_prop_ro("timepoint_count", &fence_timepoint_count, "How many semaphores it has.")
      .def("signal", &fence_signal,
           "Signals every timepoint.\n\n"
           "If a semaphore has failed or has already reached its value, it raises an error and\n"
           "signals none.")
      .def("fail", typed<void(py::Str)>(&fence_fail), "message"_a.none(), "Fails every semaphore.")
      .def("wait", typed<bool(py::Float)>(&fence_wait), "timeout"_a = nb::none(),
           "Waits for every timepoint. Returns `False` after `timeout` seconds.\n\n"
           "Raises `SemaphoreError` as soon as any of the semaphores fails.")
      .def("__repr__", &fence_repr);

  nb::borrow<Class<PyDevice>>(module.attr("Device"))
      .def("create_semaphore", typed<py::Semaphore(py::Int, bool)>(&create_semaphore),
           "initial_value"_a.none() = 0, "shareable"_a = false,
           "Makes a semaphore, which other devices may use too.\n\n"
           "Other processes can open a `shareable` one: see `Semaphore.open`.");

  module.def("_hold_inherited_semaphores", &hold_inherited_semaphores);
  module.def("_release_semaphores", typed<void(py::Optional<py::Str>)>(&release_semaphores),
             "failure"_a.none());

  nb::borrow<Class<PyStream>>(module.attr("Stream"))
      .def(
          "signal",
          [](const Object& self, const py::Semaphore& semaphore, const py::Int& value) {
            stream_signal(semaphore, value, on_stream(self));
          },
          "semaphore"_a.none(), "value"_a.none(),
          R"doc(
Signals `value` after the work queued so far. Raises `ValueError` under capture.

If some of that work fails, the semaphore fails instead, so that no waiter reads what was never
written. The work that counts is a copy, a `wait`, or a call with no `on_error`. A failure does
not count if it was raised before you called `signal`.

The signal does not wait for `notify`, or for a `join=False` call before its join. If one
of those fails later, the semaphore fails then.

hostline cannot see which stream replays a graph. So if a replay of a graph or a command buffer
fails, the pending signals of every stream on its device fail.
)doc")
      .def(
          "wait",
          [](const Object& self, const py::Semaphore& semaphore, const py::Int& value,
             const py::Float& max_stall) {
            stream_wait(semaphore, value, max_stall, on_stream(self));
          },
          "semaphore"_a.none(), "value"_a.none(), "max_stall"_a = nb::none(),
          R"doc(
Makes later work wait until the semaphore reaches `value`. It holds no thread.

If the semaphore fails, or after `max_stall` seconds, the stream goes on. The signals behind
the wait then fail, and `synchronize` raises `SemaphoreError` or `CallbackTimeout`. `wait`
itself raises if the semaphore has failed already, or if the stream is being captured.

On a GPU there are two cases:

- If the signal has been queued on a GPU, the stream waits for its CUDA event, with no
  time limit.
- Otherwise the stream waits for the host, as it does in a call with `spin=False`. That suits a
  signal that comes from the host. But such a wait can hold up GPU work that is queued later,
  even on other streams. So if the signal depends on such work, wait for it with a queue
  operation instead.
)doc");
}

}  // namespace hostline::python
