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
it, on any stream. Memory that was exported, mapped or asked for its `address` is reused only
after hostline has waited for the whole GPU. `Device.synchronize` and `trim` are such waits,
and hostline makes one itself once it holds more than 256 MiB.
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
           "A dense copy of an array, done on return.\n\n"
           "`dtype` reinterprets the bytes, as `numpy.ndarray.view` does. It does not convert.")
      .def("allocate_host_staging_buffer_copy",
           typed<py::Buffer(py::Array)>(&allocate_staging_copy), "data"_a,
           "A copy of bytes or an array in host memory that the device reaches, done on return.")
      .def("trim", &allocator_trim,
           "Gives cached and dropped memory back to the system. It may wait for every GPU.\n\n"
           "Raises `hostline.Error` if the debug layer has found an overrun.")
      .def_prop_ro("statistics", typed<py::Dict<py::Str, py::Int>()>(&allocator_statistics),
                   R"doc(
`{host,device}_bytes_{peak,allocated,freed}`, in bytes as they were asked for.

It counts `empty`, `zeros`, `Buffer` and `queue_alloca` too. `DEVICE_LOCAL` memory is the
device's, also on the CPU, and the rest is the host's. A buffer is freed when its last view,
export and queued use have gone. Idle cached blocks, staging and buffers opened from other
processes are not counted.
)doc")
      .def_prop_ro("formatted_statistics", &allocator_formatted_statistics,
                   "The statistics as a table.")
      .def("__repr__", &allocator_repr);

  nb::borrow<Class<PyDevice>>(module.attr("Device"))
      .def_prop_ro("allocator", typed<Allocator()>(&device_allocator),
                   "The allocator of this device, which `hostline.empty` and `Buffer` use too.");
}

}  // namespace hostline::python
