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
Lists and creates the devices of one kind: the CPU, or CUDA's GPUs.

Each `create_` method returns a new `Device`, with an allocator of its own. Devices of the same
GPU share its primary context, so you can mix their arrays freely.

`allocators` lists layers to add to the new device's allocator. If you give both layers, the
debug layer wraps the cache, whatever their order in the list. Shareable buffers bypass both.

- `"caching"` keeps up to 1 GiB of freed blocks, and `"caching:268435456"` that many bytes.
  Sizes are rounded up to one of four steps for each power of two, and to 256 bytes. Past the
  limit, the blocks that have been idle longest are freed first. If memory runs out, hostline
  empties the cache and tries again. An allocation from the cache makes no driver call.
- `"debug"` fills new memory that is not zeroed with `0xCD`, freed memory with `0xDD`, and 256
  bytes on each side of a buffer with `0xFD`. If something has written to those guard bytes,
  hostline finds that when the buffer is freed. It prints the offset, and the next
  `Allocator.trim` raises an error.
)doc")
      .def_prop_ro("name", &driver_name, "`\"cpu\"` or `\"cuda\"`.")
      .def("query_available_devices",
           typed<py::List<py::Dict<py::Str, py::Any>>()>(&driver_devices),
           R"doc(
Returns the `device_id`, `path` and `name` of each device, without opening any.

A GPU's `path` is its UUID, so its URI is `f"cuda://{path}"`.
)doc")
      .def("create_default_device",
           typed<py::Device(py::Sequence<py::Str>)>(&create_default_device),
           "allocators"_a = nb::none(),
           "Creates a device for the CPU, or for this thread's current GPU.\n\n"
           "`allocators` names layers: `\"caching\"`, `\"caching:<limit in bytes>\"` and "
           "`\"debug\"`.")
      .def("create_device",
           typed<py::Device(py::Union<py::Index, py::Dict<py::Str, py::Any>>,
                            py::Dict<py::Str, py::Any>, py::Sequence<py::Str>)>(&create_device),
           "device_id"_a, "params"_a = nb::none(), "allocators"_a = nb::none(),
           "Creates a device from its id, or from an entry of `query_available_devices`.\n\n"
           "`params` are those of a URI, such as `{\"threads\": 2}` for the CPU.")
      .def("create_device_by_uri",
           typed<py::Device(py::Str, py::Sequence<py::Str>)>(&create_device_by_uri), "uri"_a,
           "allocators"_a = nb::none(),
           "Creates a device of this driver from a `uri`, as `hostline.device` spells it.")
      .def("__repr__", &driver_repr);

  module.def("drivers", typed<py::List<py::Str>()>(&usable_drivers),
             "The names of the drivers that can be used here.");
  module.def("driver", typed<Driver(py::Str)>(&open_driver), "name"_a,
             "Returns the driver called `name`, which is `\"cpu\"` or `\"cuda\"`.\n\n"
             "It raises `DeviceError`, with the reason, if that driver cannot be used.");
}

}  // namespace hostline::python
