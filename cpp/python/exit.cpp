// The steps of the exit, and failures that stop a program.
#include "hostline/python/exit.rs.h"
#include "shim.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(exit, module) {
  module.def("_finish_work", &finish_work, "is_abrupt"_a);
  module.def("_shut_down", [] {
    const ExitOutcome outcome = shut_down();
    // A function that is still running keeps its arguments, which is no leak.
    if (!outcome.is_idle) nb::set_leak_warnings(false);
    return outcome.has_failed;
  });
  module.def("_has_unhandled", &has_unhandled);
  module.def("_raise_unhandled", typed<void(py::Any)>(&raise_unhandled), "stream"_a);
}

}  // namespace hostline::python
