// Layout copies.
#include "hostline/python/copy.rs.h"
#include "shim.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(copy, module) {
  module.def("copy", typed<void(py::Array, py::Array, py::StreamLike)>(&copy), "src"_a.none(),
             "dst"_a.none(), nb::kw_only(), "stream"_a = nb::none(),
             "Copies between arrays of equal shape and dtype, in any strides, on any devices.\n\n"
             "Overlap gives the result of copying through a temporary. The copy is queued, and\n"
             "keeps both arrays alive; with an ordinary host array and no `stream` it is done on\n"
             "return.");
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
