// What a step that is recorded once is made of, and run and fed by.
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
          "Queues one run of an ended command buffer: a replay, on either device.\n\n"
          "The buffer is kept until the run has ended. Its commands fail as they would if they\n"
          "were queued one by one. Raises `ValueError` while the stream is being captured.");

  nb::borrow<Class<PyCommandBuffer>>(module.attr("CommandBuffer"))
      .def("join", typed<void(py::Task)>(&commands_join), "task"_a.none(),
           "Records the wait for a `join=False` call of this buffer, and the filling of its "
           "`out`.\n\nEach such call is joined once, before `end`.")
      .def("launch", typed<void(Launcher)>(&commands_launch), "fn"_a.none(),
           "Records whatever `fn(stream)` queues on that stream, such as a framework's kernels.\n\n"
           "Inside `fn`, that is the stream which `stream=None` means. Calls and copies that `fn`\n"
           "queues there fail as the buffer's own commands do.\n\n"
           "On a GPU `fn` is called once, by `end`, which raises what it raises. The stream is\n"
           "then being captured, and is torch's and CuPy's current one; what they allocate comes\n"
           "from a pool that the buffer holds. As for any CUDA graph, run the code once before,\n"
           "and never wait for the GPU in it. The buffer keeps `fn`, and so the arrays that `fn`\n"
           "refers to. torch draws random numbers only in its own graphs.\n\n"
           "On the CPU device `fn` is called in every run, on a worker thread, which has none\n"
           "of the caller's torch modes. What it queues is done before the next command. If it\n"
           "raises, it fails as a recorded call does.");
}

}  // namespace hostline::python
