// What hostline/_asyncio.py and _done_callbacks.py are built on.
#include "hostline/python/call.rs.h"
#include "hostline/python/device.rs.h"
#include "hostline/python/timeline.rs.h"
#include "hostline/python/waiting.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(Subscription, "_Subscription");

}  // namespace

HOSTLINE_TOPIC(waiting, module) {
  Class<PySubscription>(module, "_Subscription", nb::is_final(), "Dropping it cancels a wake-up.");

  using Wait = py::Tuple<py::Fence, py::Optional<py::Float>>;
  const auto timeout = "timeout"_a = nb::none();

  nb::borrow<Class<PySemaphore>>(module.attr("Semaphore"))
      .def("_prepare_wait", typed<Wait(py::Int, py::Float)>(&semaphore_prepare_wait),
           "value"_a.none(), timeout);

  nb::borrow<Class<PyFence>>(module.attr("Fence"))
      .def("_prepare_wait", typed<Wait(py::Float)>(&fence_prepare_wait), timeout)
      .def("_when_reached", typed<Subscription(py::Thunk)>(&fence_when_reached));

  nb::borrow<Class<PyStream>>(module.attr("Stream"))
      .def("_prepare_wait", typed<Wait(py::Float)>(&stream_prepare_wait), timeout)
      .def("_check", typed<void()>(&stream_check));

  nb::borrow<Class<PyTask>>(module.attr("Task"))
      .def("_is_ready", typed<bool()>(&task_is_ready))
      .def("_when_ready", typed<Subscription(py::Thunk, bool)>(&task_when_ready), "callback"_a,
           "may_block"_a = false);
}

}  // namespace hostline::python
