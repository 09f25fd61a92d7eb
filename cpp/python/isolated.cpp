// The process behind hostline.Isolated.
#include "hostline/python/isolated.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(Process, "_Process");

}  // namespace

HOSTLINE_TOPIC(isolated, module) {
  Class<PyProcess>(module, "_Process", nb::is_final(), "A child process that serves calls.")
      .def_static("create", typed<Process(py::Bytes, py::Sequence<py::Bytes>)>(&new_process))
      .def_prop_ro("pid", &process_id)
      .def_prop_ro("state", &process_state)
      .def("start", typed<py::Bytes(py::Bytes)>(&process_start))
      .def("abort", &process_abort)
      .def("ask", typed<py::Bytes(py::Bytes)>(&process_ask))
      .def("close", typed<void(py::Optional<py::Float>)>(&process_close), "timeout"_a.none());

  module.def("_serve_parent", typed<void(int, Object)>(&serve_parent));
}

}  // namespace hostline::python
