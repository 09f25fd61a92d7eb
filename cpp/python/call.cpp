// call, notify and Task.
#include "hostline/python/call.rs.h"
#include "submit.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(call, module) {
  Class<PyTask>(module, "Task", collected<PyTask>(), nb::is_weak_referenceable(), nb::is_final(),
                R"doc(
The handle of a queued call. A captured call has one task for all its replays.

Dropping a task cancels nothing. Any thread may use it, and asyncio can await it.

CUDA does not tell the host which stream a graph was replayed on. That has three effects:

- `Stream.synchronize` waits for the notifications of every graph on its GPU, and raises their
  failures. `queue_execute` waits for those notifications too, if its command buffer has any. Either
  wait can include a graph that is replayed meanwhile, so a captured notification must not block
  until such a wait ends.
- A captured function runs in turn with the other functions of the stream that it was captured
  on, one at a time, whichever stream replays it.
- If two replays of one call overlap on different streams, they run one after the other.
)doc")
      .def("result", typed<py::Any(py::Float)>(&task_result), "timeout"_a = nb::none(),
           R"doc(
Waits until the call has ended and `out` is written, and returns what the function returned.

If the call has an `out`, it returns `None`. It raises `CallbackError` if the call failed, and
`TimeoutError` after `timeout` seconds. In asyncio, use `await task` instead.

- For a `join=False` call that you have not joined yet, it waits only for the function. `out`
  is not written until the join.
- For a captured call, it does not wait. It raises the oldest failure of a replay that has not
  been raised yet, if there is one.
)doc")
      .def("done", &task_done,
           "Whether the function has ended, failed or been skipped.\n\n"
           "For a captured call, it is true once the first replay has got that far.")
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
           "Releases the call's function, so that a graph no longer keeps it alive.\n\n"
           "A run that has not started yet fails, and so does every later replay.")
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
             "Inside a host function, returns the number of the replay that is running.\n\n"
             "The first is 0. Replays that failed or were skipped count too.");
  module.def("check", &check, R"doc(
Raises the oldest failure of queued work that has not been raised yet. It never waits.

Call it once in each step of a loop that only replays a graph, since torch's `replay` and
`synchronize` do not raise hostline's failures.

`check` leaves out a failure that one of these has already raised:

- an earlier `check`, `Task.result`, or one of hostline's `synchronize` methods;
- a wait for a semaphore that failed because of it;
- a later call on the same stream.

If several calls with no `on_error` have failed on one stream, one exception covers them all.
It is that of the oldest, and its message says how many others failed.

A failure that has not been raised within a second is printed to stderr. At most five are
printed in ten seconds. hostline keeps up to 1,024 failures that have not been raised. It only
counts further ones, in the message of the newest failure that it has kept.
)doc");
}

}  // namespace hostline::python
