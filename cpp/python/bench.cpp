// The measuring loops. hostline.bench is their only caller.
#include "hostline/python/bench.rs.h"
#include "shim.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(bench, m) {
  m.def("bench_run_state",
        typed<py::Any(py::Function, py::Tuple<Object, py::Etc>, py::Optional<py::StreamLike>,
                      py::Dict<py::Str, py::Any>)>(&bench_run_state),
        "fn"_a, "args"_a, "stream"_a.none(), "settings"_a,
        "Measures one state. Gives its summaries, log, times, clock rates and skip reason.");
  m.def("bench_measure",
        typed<py::Dict<py::Str, py::Any>(py::Thunk, py::Optional<py::StreamLike>,
                                         py::Dict<py::Str, py::Any>)>(&bench_measure),
        "fn"_a, "stream"_a.none(), "options"_a, "Times a callable on a stream, or on the host.");
  m.def("bench_compare",
        typed<py::Any(py::Thunk, py::Thunk, py::Optional<py::StreamLike>,
                      py::Dict<py::Str, py::Any>)>(&bench_compare),
        "ref"_a, "new"_a, "stream"_a.none(), "options"_a,
        "Times two callables in turn. Gives their ratio, its interval, a status and both figures.");
  m.def("bench_mark", &bench_mark, "start"_a, "Starts or stops the running launcher's timer.");
  m.def("bench_gpus", typed<py::Tuple<py::Dict<py::Str, py::Any>, py::Etc>()>(&bench_gpus),
        "What NVBench records about each GPU. Empty without a driver.");
  m.def("bench_gpu_in_use", typed<py::Optional<py::Int>()>(&bench_gpu_in_use),
        "A GPU that this process has a context on.");
  m.def("bench_call_on", typed<Object(size_t, py::Thunk)>(&bench_call_on), "gpu"_a, "fn"_a,
        "Calls `fn` with a GPU current.");
  m.def("bench_timed_stream", typed<py::Stream(size_t)>(&bench_timed_stream), "gpu"_a,
        "The stream that is timed on a GPU by default.");
  m.def("bench_spin", typed<void(py::StreamLike, double)>(&bench_spin), "stream"_a, "seconds"_a,
        "Queues a kernel that takes a known time.");
}

}  // namespace hostline::python
