// Running and feeding recorded steps, and the commands that only a command buffer has.
#include "hostline/python/call.rs.h"
#include "hostline/python/commands.rs.h"
#include "hostline/python/device.rs.h"
#include "hostline/python/steps.rs.h"
#include "submit.hpp"

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(Launcher, "Callable[[Stream], object]");

}  // namespace

HOSTLINE_TOPIC(steps, module) {
  nb::borrow<Class<PyTask>>(module.attr("Task"))
      .def(
          "feed",
          [](const Object& self, const py::StreamLike& stream, const nb::kwargs& values) {
            task_feed(self, stream, values);
          },
          nb::kw_only(), "stream"_a = nb::none(), "values"_a, R"doc(
Makes the replays that you queue after this call `fn(*args, **values)`, until the next feed.

It is for a captured or recorded call, and never waits for a replay. Each feed replaces all
values of the last one. A skip, a failure or a timeout cannot put values and replays out of
step.

- **A command buffer on streams.** A feed with no `stream` goes to later replays on every
  stream. A feed with a `stream` is that stream's own, so two streams can each have their own
  values. A stream that has none of its own gets the latest feed.
- **A framework's CUDA graph.** hostline cannot see its replays, so the feed takes its place in
  `stream`, by default the current one. That must be the stream that replays the graph. The
  graph has one set of values at a time, so to replay on two streams at once, capture it twice.
- **A device's queue.** Its replay gets the latest feed that a stream has reached. Order
  `Device.queue_execute` after the feed with `Stream.signal`.

Values pass by reference, arrays too, so leave them unchanged until their replays have run. An
`Isolated` method gets them pickled, as they are now. They are let go once later feeds have
replaced them and their replays have ended.

Raises `TypeError` for a name that `fn` lacks and for a `Native`. Raises `ValueError` under
capture, and for a task that is closed or runs only once. Any thread may call it.
)doc");

  nb::borrow<Class<PyStream>>(module.attr("Stream"))
      .def(
          "execute",
          [](const Object& self, const py::CommandBuffer& commands) {
            execute(commands, on_stream(self));
          },
          "commands"_a.none(),
          R"doc(
Queues one run of a command buffer that has ended.

The buffer is kept alive until the run is over. Its commands fail as they would if you had
queued them one by one. Raises `ValueError` while the stream is being captured.
)doc");

  nb::borrow<Class<PyCommandBuffer>>(module.attr("CommandBuffer"))
      .def("join", typed<void(py::Task)>(&commands_join), "task"_a.none(),
           R"doc(
Records the wait for one of this buffer's `join=False` calls, which then fills its `out`.

Join each such call once, before `end`.
)doc")
      .def("launch", typed<void(Launcher)>(&commands_launch), "fn"_a.none(),
           R"doc(
Records whatever `fn(stream)` queues on that stream, such as a framework's kernels.

Inside `fn`, `stream=None` means that stream. Calls and copies that `fn` queues there fail
as the buffer's own commands do.

**On a GPU**, `end` calls `fn` once, and raises whatever it raises.

- The stream is being captured, and is torch's and CuPy's current stream. What they
  allocate comes from a pool that the buffer holds.
- As for any CUDA graph, run the code once beforehand, and never wait for the GPU in it.
- The buffer keeps `fn` alive, and with it the arrays that `fn` refers to.
- torch draws random numbers only in its own graphs.

**On the CPU device**, a worker thread calls `fn` in every run, without the caller's torch
modes. What `fn` queues is done before the next command. If it raises, it fails as a
recorded call does.
)doc");
}

}  // namespace hostline::python
