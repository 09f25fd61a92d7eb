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

It replaces the file at `path`, and raises `ValueError` if it cannot. Devices of the same GPU
share one trace. A trace that is still open when the program exits is flushed then. While no
device is being profiled, the only cost to queued work is reading a flag.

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

Spans that overlap get further rows, such as `queue (2)`, and an arrow leads from a signal to
the work that waited for it. For a CUDA graph that you capture yourself, the trace shows the
host functions of each replay. For other libraries' kernels, use `begin_external_capture`.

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

A call's span has the category `call`. On a GPU, the call has a second span, of category
`doorbell`, which shows it as the GPU saw it. The file's `otherData` has `format`
(`"hostline-trace"`), `version` (1), `device`, `mode` and `dropped_spans`.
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

Raises `TimeoutError` after `timeout` seconds. After a timeout or a failed write, the trace
stays open and nothing is lost, so you can try again.
)doc")
      .def("_end_profiling_now", &end_profiling_now)
      .def("begin_external_capture",
           typed<void(py::Str, py::PathLike, py::Str)>(&begin_external_capture),
           "provider"_a.none(), "file_path"_a = nb::none(), "label"_a = nb::none(),
           R"doc(
Starts the CUDA profiler, and an NVTX range named `label`. `provider` must be `"nsight"`.

Run the program under `nsys profile --capture-range=cudaProfilerApi`. Nsight chooses the name
of its own report. If you give `file_path`, hostline also writes its own trace there, in the
mode `"queue"`.

The default label is `hostline`. On the CPU device, only the range is started. Each
`hostline.span`, the queuing of each call and copy, and each run of a function is an NVTX range
too.
)doc")
      .def("end_external_capture", &end_external_capture,
           "Ends the capture. Call it on the thread that began it.");
}

}  // namespace hostline::python
