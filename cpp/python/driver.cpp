// Driver.
#include "hostline/python/driver.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(Driver, "Driver");

}  // namespace

HOSTLINE_TOPIC(driver, module) {
  Class<PyDriver>(module, "Driver", nb::is_weak_referenceable(), nb::is_final(),
                  R"doc(
The devices of one kind. Each that it creates is new, with an allocator of its own.

Devices of one GPU share its primary context, and their arrays mix freely. `allocators` is a
list of layers; in either order the debug layer lies above the cache, and shareable buffers
pass through neither.

- `"caching"` keeps up to 1 GiB of freed blocks, and `"caching:268435456"` that many bytes.
  Sizes are rounded up to one of four steps for each power of two, and to 256 bytes. Past
  the limit, the longest idle go first. If memory runs out, the cache is emptied and the
  allocation tried again. A hit makes no driver call.
- `"debug"` fills new memory that is not zeroed with `0xCD`, freed memory with `0xDD`, and
  256 bytes on each side of a buffer with `0xFD`. A write to those guards is found when the
  buffer is freed: it is printed with its offset, and the next `Allocator.trim` raises it.
)doc")
      .def_prop_ro("name", &driver_name, "`\"cpu\"` or `\"cuda\"`.")
      .def("query_available_devices",
           typed<py::List<py::Dict<py::Str, py::Any>>()>(&driver_devices),
           R"doc(
The `device_id`, `path` and `name` of each device. It opens none.

A GPU's `path` is its UUID, so its URI is `f"cuda://{path}"`.
)doc")
      .def("create_default_device",
           typed<py::Device(py::Sequence<py::Str>)>(&create_default_device),
           "allocators"_a = nb::none(),
           "The CPU, or the thread's current GPU.\n\n"
           "`allocators` names layers: `\"caching\"`, `\"caching:<limit in bytes>\"` and "
           "`\"debug\"`.")
      .def("create_device",
           typed<py::Device(py::Union<py::Index, py::Dict<py::Str, py::Any>>,
                            py::Dict<py::Str, py::Any>, py::Sequence<py::Str>)>(&create_device),
           "device_id"_a, "params"_a = nb::none(), "allocators"_a = nb::none(),
           "The device with an id, or of an entry of `query_available_devices`.\n\n"
           "`params` are those of a URI, such as `{\"threads\": 2}` for the CPU.")
      .def("create_device_by_uri",
           typed<py::Device(py::Str, py::Sequence<py::Str>)>(&create_device_by_uri), "uri"_a,
           "allocators"_a = nb::none(),
           "The device of this driver that `hostline.device` knows by `uri`.")
      .def("__repr__", &driver_repr);

  module.def("drivers", typed<py::List<py::Str>()>(&usable_drivers),
             "The names of the drivers that can be used here.");
  module.def("driver", typed<Driver(py::Str)>(&open_driver), "name"_a,
             "The driver of a name. Raises `DeviceError`, with the reason, if it cannot be used.");
}

}  // namespace hostline::python
