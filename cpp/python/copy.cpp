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

**When it runs.** It is queued on the stream, can be captured, and keeps its arrays alive.
With an ordinary host array and no `stream` it is done on return instead, and Ctrl-C may
leave the destination partly written.

**Overlap.** If `src` and `dst` share bytes, the result is that of copying through a
temporary. Only the destination's elements are written. The gaps between the source's
elements may be read, but nothing before its first element or after its last.

**Lists.** Two lists of up to 1,048,576 items are copied pair by pair, as one piece of
work. All pairs are checked before any is written. No pair may write what another reads or
writes, its index and count included. That raises `ValueError` for dense arrays. You must
keep apart the slices that selections take, and arrays that interleave.

**Errors.** Unequal dtypes raise `TypeError`. `ValueError` is raised for unequal shapes,
for strides whose span overflows 63 bits, and for a destination that is read-only or
overlaps itself. It is also raised if the search for such an overlap takes about a million
steps; slices and transposes take a few.

**On a GPU**, pinned host memory is the faster choice. With pageable memory the stream has
to wait for the host's part of the copy, though that needs no GIL. One thread's copies on
one stream share the staging below, and a graph keeps its own.

| The other array | Staging |
|---|---|
| In the same GPU | None, unless they overlap |
| Pinned, with gaps or of up to 64 KiB | None |
| Pinned otherwise | Up to 32 MiB in the GPU |
| Pageable | Up to 64 MiB pinned, and 32 MiB in the GPU |
| In another GPU | Up to 32 MiB in each |

A broadcast source crosses the bus once. Selections, lists and conversions need no staging
between a GPU and pinned memory, and leave most of the GPU to other work; with pageable
memory or another GPU they go through a temporary of the pair's size.
)doc");
  module.def(
      "convert",
      [](const py::Operands& src, const py::Operands& dst, const py::Factor& scale,
         const py::Factor& bias, const py::StreamLike& stream,
         const py::Str& name) { convert_elements(src, dst, scale, bias, name, on_stream(stream)); },
      "src"_a.none(), "dst"_a.none(), nb::kw_only(), "scale"_a = nb::none(), "bias"_a = nb::none(),
      "stream"_a = nb::none(), "name"_a = nb::none(),
      "`dst = src * scale + bias` in one pass, between any two real dtypes.\n\n"
      "It takes what `copy` takes, and is queued as that is. `scale` and `bias` are\n"
      "numbers, or arrays that broadcast to the shape and are read when the work runs.\n\n"
      "Arithmetic is float32, or float64 where either side has more than 24 bits of\n"
      "precision: a multiply and then an add, so all devices give the same bits, a NaN's\n"
      "aside. With neither, integer to integer is exact. Rounding is to nearest even.\n"
      "Integers and fp8 saturate at their largest finite values, infinities too, and NaN\n"
      "becomes 0 in an integer. Complex types and fp4 are refused.");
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
A dense copy with its axes reordered as by `numpy.transpose`.

The result is `out`, or else a new array of the same kind as `x` (NumPy, torch, CuPy or JAX;
otherwise a `BufferView`). It is queued as `copy` is.

On a GPU, torch's and CuPy's results come from their own allocators. `out` saves an
allocation and its page faults, and may be `x`. Axes that repeat, are out of range or are
too few raise `ValueError`.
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
