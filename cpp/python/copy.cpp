// Layout copies.
#include "hostline/python/copy.rs.h"
#include "shim.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(copy, module) {
  module.def("copy", typed<void(py::Operands, py::Operands, py::StreamLike, py::Str)>(&copy),
             "src"_a.none(), "dst"_a.none(), nb::kw_only(), "stream"_a = nb::none(),
             "name"_a = nb::none(),
             "Copies between arrays of equal shape and dtype, in any strides, on any devices.\n\n"
             "Either side may be a `select`. Overlap gives the result of copying through a\n"
             "temporary. The copy is queued, and keeps its arrays alive; with an ordinary host\n"
             "array and no `stream` it is done on return. `name` shows in traces and errors.\n\n"
             "Two lists, of up to 1,048,576 items, are copied pair by pair as one piece of work.\n"
             "All pairs are checked before any is written. None may write what another reads or\n"
             "writes.");
  module.def(
      "convert",
      typed<void(py::Operands, py::Operands, py::Factor, py::Factor, py::StreamLike, py::Str)>(
          &convert_elements),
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
  module.def("fill", typed<void(py::Array, py::Any, py::StreamLike, py::Str)>(&fill),
             "dst"_a.none(), "value"_a.none(), nb::kw_only(), "stream"_a = nb::none(),
             "name"_a = nb::none(),
             "Writes a number to every element of an array or a `select`, queued as `copy` is.\n\n"
             "A `Buffer` is filled with bytes, or with elements of the type of a NumPy scalar.");
  module.def("_describe_selection",
             typed<py::Tuple<py::Tuple<py::Int, py::Etc>, py::Any>(py::Any)>(&describe_selection),
             "selection"_a);
  module.def(
      "transpose", typed<py::Array(py::Array, py::Integers, py::Array, py::StreamLike)>(&transpose),
      "x"_a.none(), "axes"_a = nb::none(), nb::kw_only(), "out"_a = nb::none(),
      "stream"_a = nb::none(),
      "A dense copy with its axes reordered as by `numpy.transpose`.\n\n"
      "The result is `out`, or else a new array of the same kind as `x` (NumPy, torch, CuPy\n"
      "or JAX; otherwise a `BufferView`). It is queued as `copy` is.");
  module.def("contiguous", typed<py::Array(py::Array, py::StreamLike)>(&contiguous), "x"_a.none(),
             nb::kw_only(), "stream"_a = nb::none(),
             "A dense copy of the same kind as `x`: `transpose` with no reordering.");
}

}  // namespace hostline::python
