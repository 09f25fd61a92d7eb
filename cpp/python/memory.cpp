// Buffer and BufferView.
#include "hostline/python/buffer.rs.h"
#include "hostline/python/view.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(DType, "numpy.dtype[Any] | str");

void construct_buffer(nb::pointer_and_handle<Instance<PyBuffer>> self, const py::Index& nbytes,
                      const py::DeviceLike& device, bool pinned, bool shareable) {
  new (self.p)
      Instance<PyBuffer>{new_buffer(nb::borrow(self.h), nbytes, device, pinned, shareable)};
}

void declare_buffer(nb::module_& module, nb::type_slots slots) {
  Class<PyBuffer>(module, "Buffer", slots, nb::is_weak_referenceable(), nb::is_final(),
                  R"doc(
Bytes on a device. As an array, it is flat and of type `uint8`.

Views, buffers, mappings and exports each keep the memory alive, so they can be dropped in
any order and on any thread.
)doc")
      .def("__init__", &construct_buffer, "nbytes"_a, "device"_a = nb::none(), "pinned"_a = false,
           "shareable"_a = false,
           "Allocates zeroed memory; `device` and `pinned` are as for `hostline.empty`.\n\n"
           "Other processes can open a `shareable` buffer, through `export` or pickling.")
      .def_prop_ro("nbytes", &buffer_nbytes, "The size in bytes.")
      .def_prop_ro(
          "capacity", &buffer_capacity,
          "The size after the allocator's rounding. A view can use only the first `nbytes`.")
      .def_prop_ro("memory_type", typed<py::MemoryType()>(&buffer_memory_type),
                   "Which of the host and the device owns the memory, and which can access it.")
      .def_prop_ro("usage", typed<py::BufferUsage()>(&buffer_usage),
                   "The operations that the buffer allows.")
      .def_prop_ro("address", &buffer_address, "The address of the first byte.")
      .def_prop_ro("device", typed<py::Device()>(&buffer_device),
                   "The device that holds the memory. For pinned memory that is the CPU.")
      .def("fill_zero", typed<void(py::Index, py::Index, py::StreamLike)>(&buffer_fill_zero),
           "offset"_a = 0, "length"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
           R"doc(
Zeroes `length` bytes from `offset`, by default up to the end.

For host memory with no `stream`, it returns when the bytes are zeroed. Otherwise it queues the
work and returns at once.
)doc")
      .def(
          "view",
          typed<py::BufferView(py::Integers, py::DTypeLike, py::Integers, py::Index)>(&buffer_view),
          "shape"_a, "dtype"_a, "strides"_a = nb::none(), "offset"_a = 0,
          "An array over this memory, checked against its bounds.\n\n"
          "`strides` and `offset` are in bytes. The dtype `\"V4\"` is an opaque 4-byte element.")
      .def("map", typed<py::MemoryView()>(&buffer_map),
           "The bytes of host memory, for use in a `with` block. It does not copy.\n\n"
           "It first waits for queued writes, as `BufferView.numpy` does.")
      .def("to_dlpack",
           typed<py::Any(py::DTypeLike, py::Integers, py::Integers)>(&buffer_to_dlpack), "dtype"_a,
           "shape"_a = nb::tuple(), "strides"_a = nb::tuple(),
           "A DLPack capsule that keeps this memory alive.\n\n"
           "`strides` are in elements. With no shape the tensor is flat and covers the buffer.")
      .def("__repr__", &buffer_repr);
}

void declare_view(nb::module_& module, nb::type_slots slots) {
  Class<PyView>(module, "BufferView", slots, nb::is_weak_referenceable(), nb::is_final(),
                R"doc(
An array that every framework can share: a shape, strides and a dtype over a `Buffer`.

| Consumer | Call | Limits |
|---|---|---|
| NumPy | `np.asarray`, `np.from_dlpack` | Host memory. Its DLPack has no bfloat16 or fp8 |
| torch | `torch.from_dlpack` | No negative strides. It ignores the read-only flag |
| CuPy | `cupy.from_dlpack`, `cupy.asarray` | It ignores the read-only flag |
| JAX | `jax.numpy.from_dlpack` | Dense views only. JAX assumes that they never change |

`__dlpack__` needs `copy=True` in two cases: if a stride is not a whole number of elements, and
if the view is read-only and the consumer gives no `max_version`. With `stream=-1`, the
consumer is not made to wait for any GPU work.
)doc")
      .def_prop_ro("shape", typed<py::Tuple<py::Int, py::Etc>()>(&view_shape),
                   "The extent of each axis.")
      .def_prop_ro("ndim", &view_ndim, "The number of axes.")
      .def_prop_ro("size", &view_size, "The number of elements.")
      .def_prop_ro("strides", typed<py::Tuple<py::Int, py::Etc>()>(&view_strides),
                   "The step of each axis, in bytes.")
      .def_prop_ro("dtype", typed<DType()>(&view_dtype),
                   "The element type, which prints as its plain name.\n\n"
                   "It is a string where NumPy has no such type.")
      .def_prop_ro("device", typed<py::Device()>(&view_device),
                   "The device that holds the memory. For pinned memory that is the CPU.")
      .def_prop_ro("buffer", typed<py::Buffer()>(&view_buffer),
                   "The memory that the elements lie in.")
      .def_prop_ro("address", &view_address, "The address of the first element.")
      .def_prop_ro("nbytes", &view_nbytes, "The size of the elements, without gaps.")
      .def_prop_ro("readonly", &view_readonly, "Whether writes are refused.")
      .def("__len__", &view_len)
      .def("__getitem__", typed<py::BufferView(py::Any)>(&view_select), nb::arg().none(),
           "A view chosen by integers, slices, `None` and `...`, as in NumPy.")
      .def("transpose", typed<py::BufferView(py::Integers)>(&view_transpose), "axes"_a = nb::none(),
           "A view with its axes reordered as by `numpy.transpose`.")
      .def("reshape", typed<py::BufferView(py::Integers, nb::args)>(&view_reshape),
           "shape"_a.none(), "extents"_a,
           "A view of the same elements in another shape, of which one extent may be -1.\n\n"
           "It never copies, and raises `ValueError` where the strides would need that.")
      .def("view", typed<py::BufferView(py::DTypeLike)>(&view_reinterpret), "dtype"_a.none(),
           "A view of the same bytes as another type. It converts no values.\n\n"
           "A type of another size changes the last axis, which must be dense.")
      .def("map", typed<py::MemoryView()>(&view_map),
           "The elements of host memory, for use in a `with` block. It does not copy.\n\n"
           "It first waits for queued writes, as the method `numpy` does. If the buffer "
           "protocol\nhas no format for the dtype, the elements appear as unsigned integers.")
      .def("numpy", typed<py::NumPyArray()>(&view_numpy),
           R"doc(
Returns a NumPy array over host memory, or a copy of a GPU's memory.

For a GPU's memory it waits for the work that is queued on it. For host memory that hostline
allocated, it waits for the writes that hostline has queued on streams, as every export does.
It does not wait for the writes of a graph's replay or of a device's `queue_` operations.
Inside a host function it never waits.
)doc")
      .def("__array__", typed<py::NumPyArray(py::Any, py::Bool)>(&view_array),
           "dtype"_a = nb::none(), "copy"_a = nb::none(), "A NumPy array over host memory.")
      .def("__dlpack__",
           typed<py::Any(py::Int, py::Tuple<py::Int, py::Int>, py::Tuple<py::Int, py::Int>,
                         py::Bool)>(&view_dlpack),
           nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none(),
           "A DLPack capsule. On a GPU, `stream` waits for the work queued on this memory.")
      .def("__dlpack_device__", typed<py::Tuple<py::Int, py::Int>()>(&view_dlpack_device),
           "DLPack's device type and index.")
      .def_prop_ro("__cuda_array_interface__",
                   typed<py::Dict<py::Str, py::Any>()>(&view_cuda_interface),
                   "Version 3 of the interface. Host memory has no such attribute.")
      .def("__repr__", &view_repr);
}

}  // namespace

HOSTLINE_TOPIC(memory, module) {
  const auto [get, release] = buffer_slots();
  const PyType_Slot getter{Py_bf_getbuffer, reinterpret_cast<void*>(get)};
  const PyType_Slot releaser{Py_bf_releasebuffer, reinterpret_cast<void*>(release)};
  declare_buffer(module, collected<PyBuffer>(getter, releaser));
  declare_view(module, collected<PyView>(getter, releaser));

  module.def("empty",
             typed<py::BufferView(py::Integers, py::DTypeLike, py::DeviceLike, bool)>(&empty),
             "shape"_a, "dtype"_a, "device"_a = nb::none(), "pinned"_a = false,
             R"doc(
Allocates a dense array of unspecified contents.

`device=None` is the current GPU if there is one, else the CPU. With `pinned=True`, the array
is in pinned host memory. A GPU copies such memory at full speed, and the copy does not block
your thread.

Pinned memory has the CPU as its `device`, and with no GPU it is ordinary memory. Host
memory is aligned to 64 bytes.
)doc");
  module.def("zeros",
             typed<py::BufferView(py::Integers, py::DTypeLike, py::DeviceLike, bool)>(&zeros),
             "shape"_a, "dtype"_a, "device"_a = nb::none(), "pinned"_a = false,
             "Allocates a dense array of zeros. The arguments are as for `empty`.\n\n"
             "The zeros have been written when it returns, so any stream may read them.");
  module.def("asview", typed<py::BufferView(py::Array)>(&asview), "array"_a.none(),
             R"doc(
Returns a view of an array or a DLPack capsule. It never copies.

The view of a read-only array is read-only. A capsule can be imported only once. If hostline
refuses a capsule for its type, shape, device or version, the capsule is not consumed.
)doc");
}

}  // namespace hostline::python
