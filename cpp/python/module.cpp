// The extension module: every topic, and the translation of Rust's errors.
#include <map>
#include <string_view>

#include "hostline/python/module.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

// Sorted by name, so that the stub does not depend on the order of linking.
auto& topics() {
  static std::map<std::string_view, void (*)(nb::module_&)> all;
  return all;
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const rust::Error&) {
    // Rust's `guard` has set the exception.
  }
}

void at_exit() {
  stop();
  // Python never frees the frames of a thread that outlives it, nor what they refer to.
  if (nb::len(nb::module_::import_("sys").attr("_current_frames")()) > 1) {
    nb::set_leak_warnings(false);
  }
}

}  // namespace

Topic::Topic(const char* name, void (*declare)(nb::module_&)) { topics()[name] = declare; }

}  // namespace hostline::python

NB_MODULE(_core, module) {
  using namespace hostline::python;
  nb::register_exception_translator(translate);
  start();
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(at_exit));
  module.attr("__version__") = version();
  module.def("_set_hooks", typed<void(py::Any)>(&set_hooks));
  for (const auto& [name, declare] : topics()) declare(module);
}
