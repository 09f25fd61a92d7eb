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
          nb::kw_only(), "stream"_a = nb::none(), "values"_a,
          "Has the replays queued after it call `fn(*args, **values)`, until the next feed.\n\n"
          "It is for a captured or recorded call, and takes its place in `stream`, which must be\n"
          "the one that replays the call; `None` is `current_stream`. It never waits for a\n"
          "replay, and no skip, failure or timeout puts values and replays out of step. Each feed\n"
          "replaces all values of the last, which are let go once the stream has reached it and\n"
          "the runs that had them have ended.\n\n"
          "A task has one set of values at a time, so let one stream's replays end before another\n"
          "stream's feed. "
          "A queue is no stream: order `Device.queue_execute` after a feed with "
          "`Stream.signal`.\n\n"
          "Values pass by reference, arrays too, so leave them unchanged until their replays have\n"
          "run. An `Isolated` method gets them pickled, as they are now. Values that refer to the\n"
          "call's own graph or command buffer keep it alive until `close`.\n\n"
          "Raises `TypeError` for a name that `fn` lacks and for a `Native`, and `ValueError`\n"
          "under capture and for a task that is closed or runs only once. Any thread may call it.");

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
