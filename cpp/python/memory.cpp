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
      .def_prop_ro("capacity", &buffer_capacity, "The size after rounding. Views reach `nbytes`.")
      .def_prop_ro("memory_type", typed<py::MemoryType()>(&buffer_memory_type),
                   "Whose memory it is, and who can reach it.")
      .def_prop_ro("usage", typed<py::BufferUsage()>(&buffer_usage), "What it may be used for.")
      .def_prop_ro("address", &buffer_address, "The address of the first byte.")
      .def_prop_ro("device", typed<py::Device()>(&buffer_device),
                   "The device that holds the memory: the CPU if it is pinned.")
      .def("fill_zero", typed<void(py::Index, py::Index, py::StreamLike)>(&buffer_fill_zero),
           "offset"_a = 0, "length"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
           R"doc(
Zeroes `length` bytes from `offset`, by default up to the end.

On host memory with no `stream` it is done on return, and otherwise queued.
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
| JAX | `jax.numpy.from_dlpack` | Dense views, which it takes for constant |

`__dlpack__` needs `copy=True` for strides that are not whole elements, and for a read-only
view if the consumer gives no `max_version`. With `stream=-1` it orders no GPU work.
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
                   "The device that holds the memory: the CPU if it is pinned.")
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
           "It first waits for queued writes, as `numpy` does. Types that the buffer protocol "
           "lacks show as unsigned integers.")
      .def("numpy", typed<py::NumPyArray()>(&view_numpy),
           R"doc(
Returns a NumPy array over host memory, or a copy of a GPU's memory.

For a GPU's memory it waits for the work that is queued on it. For hostline's host memory it
waits for the writes that hostline has queued to it on streams, as every export does. That
leaves out graphs and a device's `queue_` operations, and it never waits inside a host
function.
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

`device=None` is the current GPU if there is one, else the CPU. With `pinned` it is host
memory that GPUs copy at full speed, and without a wait.

Pinned memory has the CPU as its `device`, and with no GPU it is ordinary memory. Host
memory is aligned to 64 bytes.
)doc");
  module.def("zeros",
             typed<py::BufferView(py::Integers, py::DTypeLike, py::DeviceLike, bool)>(&zeros),
             "shape"_a, "dtype"_a, "device"_a = nb::none(), "pinned"_a = false,
             "As `empty`, with zeros that are in place on return.");
  module.def("asview", typed<py::BufferView(py::Array)>(&asview), "array"_a.none(),
             R"doc(
A view of an array or a DLPack capsule, never a copy. Read-only stays read-only.

A capsule can be imported once. One whose type, shape, device or version is refused stays
unconsumed.
)doc");
}

}  // namespace hostline::python
