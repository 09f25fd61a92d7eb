// A device's profiling and external capture.
#include "hostline/python/device.rs.h"
#include "hostline/python/profile.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(ContextManager, "ContextManager[None]");

}  // namespace

HOSTLINE_TOPIC(profile, module) {
  nb::borrow<Class<PyDevice>>(module.attr("Device"))
      .def("begin_profiling", typed<void(py::PathLike, py::Str)>(&begin_profiling), "path"_a.none(),
           "mode"_a.none() = "device",
           "Starts a Chrome-format trace of the work queued from now on, which Perfetto opens.\n\n"
           "`mode=\"queue\"` records host times only, and adds nothing to a GPU's streams.")
      .def("flush_profiling", &flush_profiling,
           "Writes what has finished so far, and leaves a complete file. Waits for no work.")
      .def("end_profiling", typed<void(py::Float)>(&end_profiling), "timeout"_a = nb::none(),
           "Waits for the traced work, writes it, and ends the trace.\n\n"
           "Raises `TimeoutError` after `timeout` seconds; the trace goes on.")
      .def("profile", typed<ContextManager(py::PathLike, py::Str)>(&profile), "path"_a.none(),
           "mode"_a.none() = "device",
           "`begin_profiling` and `end_profiling` around a `with` block.")
      .def("begin_external_capture",
           typed<void(py::Str, py::PathLike, py::Str)>(&begin_external_capture),
           "provider"_a.none(), "file_path"_a = nb::none(), "label"_a = nb::none(),
           "For `\"nsight\"`: starts the CUDA profiler and an NVTX range named `label`.\n\n"
           "Nsight names its own report; `file_path` gets a trace in the mode `\"queue\"`.")
      .def("end_external_capture", &end_external_capture,
           "Ends the capture. Call it on the thread that began it.");
}

}  // namespace hostline::python
