// Layout copies.
#include "hostline/python/copy.rs.h"
#include "submit.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(copy, module) {
  module.def(
      "copy",
      [](const py::Operands& src, const py::Operands& dst, const py::StreamLike& stream,
         const py::Str& name) { copy(src, dst, name, on_stream(stream)); },
      "src"_a.none(), "dst"_a.none(), nb::kw_only(), "stream"_a = nb::none(), "name"_a = nb::none(),
      R"doc(
Copies between arrays of equal shape and dtype, in any strides, on any devices.

The copy is bit-exact: nothing is converted or broadcast. Either side may be a `select`.
`name` shows in traces and errors.

**When it runs.** It is queued on the stream, can be captured, and keeps its arrays alive. If
you pass no `stream` and an array is in unpinned host memory, `copy` instead blocks until it is
done. Ctrl-C during that wait may leave the destination partly written.

**Overlap.** If `src` and `dst` share bytes, the result is that of copying through a
temporary. Only the destination's elements are written. The gaps between the source's
elements may be read, but nothing before its first element or after its last.

**Lists.** Two lists of up to 1,048,576 items are copied pair by pair, as one piece of work.
All pairs are checked before any is written. No pair may write memory that another pair reads
or writes, which includes the index and count of a selection. For dense arrays, hostline checks
that and raises `ValueError`. It cannot check the slices that selections take, or arrays that
interleave, so you must keep those apart yourself.

**Errors.** Unequal dtypes raise `TypeError`. `ValueError` is raised for unequal shapes, for
strides whose span overflows 63 bits, and for a destination that is read-only or overlaps
itself. It is also raised if the destination's strides are so irregular that about a million
steps of search cannot rule out such an overlap. Slices and transposes need only a few steps.

**On a GPU**, pinned host memory is the faster choice. With pageable memory the stream has to
wait for the host's part of the copy, though that needs no GIL. A copy to or from a GPU may
need temporary *staging* memory, as the table shows. The copies that one thread queues on one
stream share that memory, and a graph keeps its own.

| The other array | Staging |
|---|---|
| In the same GPU | None, unless they overlap |
| Pinned, with gaps or of up to 64 KiB | None |
| Pinned otherwise | Up to 32 MiB in the GPU |
| Pageable | Up to 64 MiB pinned, and 32 MiB in the GPU |
| In another GPU | Up to 32 MiB in each |

If the source is broadcast, its repeated elements cross the bus only once. Between a GPU and
pinned memory, selections, lists and conversions need no staging, and leave most of the GPU
free for other work. With pageable memory or another GPU, they go through a temporary array as
large as the data that is copied.
)doc");
  module.def(
      "convert",
      [](const py::Operands& src, const py::Operands& dst, const py::Factor& scale,
         const py::Factor& bias, const py::StreamLike& stream,
         const py::Str& name) { convert_elements(src, dst, scale, bias, name, on_stream(stream)); },
      "src"_a.none(), "dst"_a.none(), nb::kw_only(), "scale"_a = nb::none(), "bias"_a = nb::none(),
      "stream"_a = nb::none(), "name"_a = nb::none(),
      R"doc(
Computes `dst = src * scale + bias` in one pass, between any two real dtypes.

It takes the same arrays as `copy`, and is queued in the same way. `scale` and `bias` are
numbers, or arrays that broadcast to the destination's shape. Such arrays are read when the
work runs. Complex types and fp4 are refused.

- The arithmetic is in float32, or in float64 if either dtype has more than 24 bits of
  precision. With no `scale` or `bias`, integers are converted to integers exactly.
- The multiplication and the addition are not fused, so every device gives the same bits.
  Only the bits of a NaN may differ.
- Results are rounded to the nearest value, and ties to the even one.
- In an integer or fp8 destination, a value that is out of range becomes the nearest finite
  one, and so does an infinity. In an integer destination, NaN becomes 0.
)doc");
  module.def(
      "fill",
      [](const py::Array& dst, const py::Any& value, const py::StreamLike& stream,
         const py::Str& name) { fill(dst, value, name, on_stream(stream)); },
      "dst"_a.none(), "value"_a.none(), nb::kw_only(), "stream"_a = nb::none(),
      "name"_a = nb::none(),
      "Writes a number to every element of an array or a `select`, queued as `copy` is.\n\n"
      "A `Buffer` is filled with bytes, or with elements of the type of a NumPy scalar.");
  module.def("_describe_selection",
             typed<py::Tuple<py::Tuple<py::Int, py::Etc>, py::Any>(py::Any)>(&describe_selection),
             "selection"_a);
  module.def("transpose",
             typed<py::Array(py::Array, py::Integers, py::Array, py::StreamLike)>(&transpose),
             "x"_a.none(), "axes"_a = nb::none(), nb::kw_only(), "out"_a = nb::none(),
             "stream"_a = nb::none(),
             R"doc(
Returns a dense copy of `x`, with its axes reordered as by `numpy.transpose`.

The result is `out`, or else a new array of the same kind as `x` (NumPy, torch, CuPy or JAX;
otherwise a `BufferView`). It is queued as `copy` is.

A new torch or CuPy array on a GPU comes from that framework's own allocator. Passing `out`
saves the allocation and its page faults, and `out` may be `x` itself. It raises `ValueError`
unless `axes` names each axis of `x` exactly once.
)doc");
  module.def("contiguous", typed<py::Array(py::Array, py::StreamLike)>(&contiguous), "x"_a.none(),
             nb::kw_only(), "stream"_a = nb::none(),
             R"doc(
Returns a dense copy of `x`, as `transpose` does with no reordering.

It is a new array even if `x` is dense already. As with `Tensor.contiguous`, the copy of a
pinned torch tensor is not pinned. Call `copy` with a pinned destination for that.
)doc");
}

}  // namespace hostline::python
