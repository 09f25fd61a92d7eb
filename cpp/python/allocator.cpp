// Allocator. Topics are declared in the order of their names, and this one needs Device.
#include "hostline/python/allocator.rs.h"
#include "hostline/python/device.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(Allocator, "Allocator");

}  // namespace

HOSTLINE_TOPIC(device_allocator, module) {
  Class<PyAllocator>(module, "Allocator", collected<PyAllocator>(), nb::is_weak_referenceable(),
                     nb::is_final(),
                     R"doc(
Allocates all of a device's buffers. Any thread may use it.

Allocating is legal during a capture. Dropping a buffer never blocks: a background thread
gives a GPU's memory back. A block is never reused while hostline's queued work or a graph
uses it.

You may also drop a tensor over GPU or pinned memory while another library's work still uses
it, on any stream. Once memory has been exported, mapped or asked for its `address`, hostline
waits for the whole GPU before it reuses that memory. `Device.synchronize` and `trim` make such
a wait. hostline also makes one itself when it holds more than 256 MiB of such dropped memory.
)doc")
      .def_prop_ro("device", typed<py::Device()>(&allocator_device),
                   "The device that it allocates for.")
      .def("allocate_buffer",
           typed<py::Buffer(py::Index, py::MemoryType, py::BufferUsage)>(&allocate_buffer),
           "nbytes"_a, "memory_type"_a = nb::none(), "usage"_a = nb::none(),
           R"doc(
Allocates a buffer of unspecified contents.

By default the memory is the device's own, and the usage is `BufferUsage.DEFAULT`.

`MemoryType` and `BufferUsage` say what each flag gives.
)doc")
      .def("allocate_buffer_copy",
           typed<py::BufferView(py::Array, py::MemoryType, py::BufferUsage, py::DTypeLike)>(
               &allocate_buffer_copy),
           "array"_a, "memory_type"_a = nb::none(), "usage"_a = nb::none(), "dtype"_a = nb::none(),
           "Allocates a dense copy of an array, and returns when the copy is done.\n\n"
           "`dtype` reinterprets the bytes, as `numpy.ndarray.view` does. It does not convert.")
      .def("allocate_host_staging_buffer_copy",
           typed<py::Buffer(py::Array)>(&allocate_staging_copy), "data"_a,
           "Copies bytes or an array into new host memory that the device can access.\n\n"
           "It returns when the copy is done.")
      .def("trim", &allocator_trim,
           "Gives cached and dropped memory back to the system. It may wait for every GPU.\n\n"
           "Raises `hostline.Error` if the debug layer has found an overrun.")
      .def_prop_ro("statistics", typed<py::Dict<py::Str, py::Int>()>(&allocator_statistics),
                   R"doc(
A dictionary of byte counts, with the keys `{host,device}_bytes_{peak,allocated,freed}`.

The sizes are those that were asked for, before rounding. Memory from `empty`, `zeros`,
`Buffer` and `queue_alloca` is counted too. `DEVICE_LOCAL` memory counts under `device_`, even
on the CPU, and all other memory under `host_`.

A buffer counts as freed once no view, export or queued work uses it. Idle blocks in the cache,
staging memory and buffers opened from other processes are not counted.
)doc")
      .def_prop_ro("formatted_statistics", &allocator_formatted_statistics,
                   "The statistics as a table.")
      .def("__repr__", &allocator_repr);

  nb::borrow<Class<PyDevice>>(module.attr("Device"))
      .def_prop_ro("allocator", typed<Allocator()>(&device_allocator),
                   "The allocator of this device, which `hostline.empty` and `Buffer` use too.");
  module.def("_pause_frees", &pause_frees);
}

}  // namespace hostline::python
