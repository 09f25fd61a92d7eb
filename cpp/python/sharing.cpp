// What Buffer and BufferView offer to other processes.
#include "hostline/python/buffer.rs.h"
#include "hostline/python/sharing.rs.h"
#include "hostline/python/view.rs.h"
#include "shim.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(sharing, module) {
  using Reduced = py::Tuple<py::Any, py::Any>;
  const auto deep_copy = typed<py::NoReturn(py::Any)>(&refuse_deep_copy);

  nb::borrow<Class<PyBuffer>>(module.attr("Buffer"))
      .def("export", typed<py::Bytes()>(&export_buffer),
           "The handle of a shareable buffer, valid while any process holds the buffer.\n\n"
           "It waits for no work on the buffer.")
      .def_static(
          "open", typed<py::Buffer(py::Bytes, py::DeviceLike)>(&open_buffer), "handle"_a,
          "device"_a = nb::none(),
          "Maps a buffer that a process of the same user has exported, without a copy.\n\n"
          "Given a GPU as `device`, host memory is pinned, and a peer's memory becomes that GPU's.")
      .def("_reduce", typed<Reduced(bool)>(&reduce_buffer), "in_transit"_a)
      .def("__reduce__",
           [](const Object& self) { return named<Reduced>(reduce_buffer(self, false)); })
      .def("__deepcopy__", deep_copy);

  nb::borrow<Class<PyView>>(module.attr("BufferView"))
      .def("__reduce__", typed<Reduced()>(&reduce_view))
      .def("__deepcopy__", deep_copy);

  module.def("is_nvls_supported", &is_nvls_supported,
             "Whether there are GPUs, and all of them can multicast over NVLink.");
}

}  // namespace hostline::python
