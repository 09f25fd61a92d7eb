// call, notify and Task.
#include "hostline/python/call.rs.h"
#include "submit.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(call, module) {
  Class<PyTask>(module, "Task", collected<PyTask>(), nb::is_weak_referenceable(), nb::is_final(),
                R"doc(
A queued call, or all replays of a captured one. Dropping it cancels nothing.

Any thread may use it, and asyncio can await it.

CUDA does not tell the host which stream a graph was replayed on. That has three effects:

- `Stream.synchronize` waits for the notifications of every graph on its GPU, and raises their
  failures.
- A captured function takes turns with the functions of the stream that it was captured on.
- If two replays of one call overlap on different streams, they run one after the other.
)doc")
      .def("result", typed<py::Any(py::Float)>(&task_result), "timeout"_a = nb::none(),
           R"doc(
Waits until `out` is written, and returns the function's value (`None` with `out`).

Raises `CallbackError` if the call failed, and `TimeoutError` after `timeout` seconds. For a
`join=False` call that is not joined yet, it waits only for the function. A captured task does
not wait, and raises its oldest failure that nobody has seen. In asyncio, use `await task`.
)doc")
      .def("done", &task_done,
           "Whether the function has ended or failed; for a captured task, at least once.")
      .def_prop_ro("runs", &task_runs, "How many runs have ended, failed ones included.")
      .def("join", typed<void(py::StreamLike, py::Any)>(&task_join), "stream"_a = nb::none(),
           nb::kw_only(), "after"_a = nb::none(), R"doc(
Makes a stream wait for a `join=False` call, and fills `out`.

The stream is the call's own, unless you name another. Join a task once, and join a captured
call before its capture ends.

`after` is a tensor or several. Under `torch.compile`, the kernels that compute them are
launched between the call and its join, so that they overlap with the function. Eager code
already runs in the order that you wrote it, so there `after` changes nothing.
)doc")
      .def("close", &task_close,
           "Lets go of the function. A run that has not started fails, as do later replays.")
      .def("_print_failures", &task_print_failures)
      .def("__repr__", &task_repr);

  // The public functions are in Python, where torch.compile can trace them.
  const auto any = nb::arg().none();
  module.def(
      "_call",
      [](const py::Function& fn, const py::Tuple<py::Any, py::Etc>& args, const py::Array& out,
         const py::StreamLike& stream, const py::Bool& in_place, const py::Bool& join,
         const py::Any& on_error, const py::Optional<py::Float>& max_stall, const py::Bool& spin,
         const py::Optional<py::Array>& when, const py::Optional<py::Str>& name) {
        return named<py::Task>(call(fn, args,
                                    {out, in_place, join, on_error, max_stall, spin, when, name},
                                    on_stream(stream)));
      },
      any, any, any, any, any, any, any, any, any, any, any);
  module.def(
      "_notify",
      [](const py::Function& fn, const py::Tuple<py::Any, py::Etc>& args,
         const py::Optional<py::StreamLike>& stream, const py::Optional<py::Array>& when,
         const py::Optional<py::Str>& name) {
        return named<py::Task>(notify(fn, args, {when, name}, on_stream(stream)));
      },
      any, any, any, any, any);
  module.def("_call_here", typed<void(py::Any, py::Any, py::Any, bool)>(&call_here), "fn"_a,
             "args"_a, "out"_a, "copies"_a);
  module.def("current_run", &current_run,
             "Inside a callback: which replay this is, from 0, counting failed ones too.");
  module.def("check", &check, R"doc(
Raises the oldest failure that nobody has seen. Never waits.

A failure is seen once it has been raised: by this, `Task.result`, a `synchronize`, a wait for
a semaphore that it has failed, or the next call. For a call with no `on_error`, the exception
also counts the other such failures of its stream, which are then seen too.

A failure that nobody has seen is printed to stderr within a second, five times in ten seconds
at most. Up to 1,024 are kept, and the rest are counted in the newest one's message.
)doc");
}

}  // namespace hostline::python
