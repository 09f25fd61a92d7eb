// What semaphores, fences, streams and tasks offer to event loops.
#include "hostline/python/call.rs.h"
#include "hostline/python/device.rs.h"
#include "hostline/python/timeline.rs.h"
#include "hostline/python/waiting.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(DoneCallback, "Callable[[Task], object]");
HOSTLINE_PYTHON_NAME(Generator, "Generator[Any, None, Any]");
HOSTLINE_PYTHON_NAME(Subscription, "_Subscription");

template <typename Result>
using Awaited = py::Coroutine<py::Any, py::Any, Result>;

}  // namespace

HOSTLINE_TOPIC(waiting, module) {
  Class<PySubscription>(module, "_Subscription", nb::is_final(), "Dropping it cancels a wake-up.");

  nb::borrow<Class<PySemaphore>>(module.attr("Semaphore"))
      .def("wait_async", typed<Awaited<py::Bool>(py::Int, py::Float)>(&semaphore_wait_async),
           "value"_a.none(), "timeout"_a = nb::none(),
           "`wait` as a coroutine for asyncio. It needs no thread, and can be cancelled.");

  nb::borrow<Class<PyFence>>(module.attr("Fence"))
      .def("wait_async", typed<Awaited<py::Bool>(py::Float)>(&fence_wait_async),
           "timeout"_a = nb::none(),
           "`wait` as a coroutine for asyncio, for the timepoints that the fence has now.\n\n"
           "It needs no thread, and can be cancelled.")
      .def("_when_reached", typed<Subscription(py::Thunk)>(&fence_when_reached));

  nb::borrow<Class<PyStream>>(module.attr("Stream"))
      .def("synchronize_async", typed<Awaited<py::None>(py::Float)>(&stream_synchronize_async),
           "timeout"_a = nb::none(),
           "`synchronize` as a coroutine for asyncio, for the work that is queued now.\n\n"
           "It queues a marker, needs no thread, and can be cancelled. The work then goes on, and\n"
           "its failure is left for the next to ask.")
      .def("_check", typed<void()>(&stream_check));

  nb::borrow<Class<PyTask>>(module.attr("Task"))
      .def("__await__", typed<Generator()>(&task_await))
      .def(
          "add_done_callback", typed<void(DoneCallback)>(&task_add_done_callback), "fn"_a.none(),
          "Calls `fn(task)` once `result` would not wait: here and now, or later on a worker.\n\n"
          "Later callbacks run one at a time, a task's in the order in which they were added, "
          "each\n"
          "in the context that added it. No stream waits for them. An exception is printed. Reach\n"
          "an event loop with `call_soon_threadsafe`. A captured task raises `ValueError`.")
      .def("remove_done_callback", typed<py::Int(DoneCallback)>(&task_remove_done_callback), "fn"_a,
           "Removes the waiting callbacks that equal `fn`, and returns how many there were.")
      .def("_when_ready", typed<Subscription(py::Thunk, bool)>(&task_when_ready), "callback"_a,
           "may_block"_a = false);
}

}  // namespace hostline::python
