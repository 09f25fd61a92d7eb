// A device's profiling and external capture.
#include "hostline/python/device.rs.h"
#include "hostline/python/profile.rs.h"
#include "hostline/python/span.rs.h"
#include "shim.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(Span, "_Span");

}  // namespace

HOSTLINE_TOPIC(profile, module) {
  Class<PySpan>(module, "_Span", nb::is_final())
      .def_prop_ro("path", &span_path)
      .def("end", typed<void(py::Any)>(&span_end), "error"_a.none());
  module.def("_begin_span", typed<Span(py::Str)>(&begin_span), "name"_a.none());

  nb::borrow<Class<PyDevice>>(module.attr("Device"))
      .def("begin_profiling", typed<void(py::PathLike, py::Str)>(&begin_profiling), "path"_a.none(),
           "mode"_a.none() = "device",
           R"doc(
Starts a Chrome-format trace of the work queued from now on, which Perfetto opens.

It replaces the file, or raises `ValueError`. Devices of one GPU share one trace, and one
that is open at exit is flushed. While no device is profiled, work pays only for the load of
a flag.

With `mode="device"`, a GPU's spans show when it ran the work, at the cost of two timed
events and a marker each. With `mode="queue"` they show when the host issued it, and nothing
is added to a stream. On the CPU device both show when the work ran.

| Track | Spans |
|---|---|
| `stream N` | Copies, fills, calls, signals and waits; on a GPU also queued copies and graphs |
| `stream N functions` | Every function of a GPU; `notify` and `join=False` on the CPU |
| `queue` | The queue operations that the host runs or waits for |
| `host` | Signals from the host |
| `spans` | Each `hostline.span` that ends during the trace, in the host's time |

Spans that overlap get further rows, such as `queue (2)`, and an arrow leads from a signal
to the work that waited for it. Of a CUDA graph that you capture yourself, the trace has
each replay's functions. For other libraries' kernels, use `begin_external_capture`.

| A span's argument | Meaning |
|---|---|
| `bytes` | The size of its arrays |
| `span` | The spans in which it was queued, captured or recorded, as `outer/inner` |
| `stall_us` | How long the stream waited for a function, as the host saw it |
| `gil_wait_us` | How long the function waited for the GIL before it could start |
| `wall_us` | How long the function then ran, until it returned |
| `cpu_us` | How much of that its thread was on a CPU. The rest was lost to the GIL, I/O or other threads. An `Isolated` call has none |
| `run` | Which replay it was |
| `held_us` | The time from the queuing of a queue operation to its start |
| `waits`, `signals` | Its timepoints |
| `error` | The message of failed work |

A call's category is `call`; on a GPU, a span of category `doorbell` is the same call as the
GPU saw it. The file's `otherData` has `format` (`"hostline-trace"`), `version` (1),
`device`, `mode` and `dropped_spans`.
)doc")
      .def("flush_profiling", &flush_profiling,
           R"doc(
Writes what has finished so far, and leaves a complete file. Waits for no work.

Up to 1,048,576 spans wait in memory. Later ones are dropped until the next flush, which
counts them in `dropped_spans` and says so on stderr.
)doc")
      .def("end_profiling", typed<void(py::Float)>(&end_profiling), "timeout"_a = nb::none(),
           R"doc(
Waits for the traced work, writes it, and ends the trace.

Raises `TimeoutError` after `timeout` seconds. After that, or a failed write, the trace goes
on with nothing lost.
)doc")
      .def("_end_profiling_now", &end_profiling_now)
      .def("begin_external_capture",
           typed<void(py::Str, py::PathLike, py::Str)>(&begin_external_capture),
           "provider"_a.none(), "file_path"_a = nb::none(), "label"_a = nb::none(),
           R"doc(
For `"nsight"`: starts the CUDA profiler and an NVTX range named `label`.

Nsight names its own report; `file_path` gets a trace in the mode `"queue"`.

Run the program under `nsys profile --capture-range=cudaProfilerApi`. The default label is
`hostline`, and the CPU device has the range alone. Each `hostline.span`, the queuing of
each call and copy, and each run of a function is an NVTX range too.
)doc")
      .def("end_external_capture", &end_external_capture,
           "Ends the capture. Call it on the thread that began it.");
}

}  // namespace hostline::python
