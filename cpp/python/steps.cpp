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
Sets keyword arguments of a captured or recorded call's function, for later replays.

Every replay that you queue after `feed` runs `fn(*args, **values)`, until the next `feed`.
Replays that are already queued on a stream keep their values, even if one of them is skipped,
fails or times out. A feed replaces all the values of the previous one, so pass every keyword
each time. It never waits for a replay, and any thread may call it.

What `stream` means depends on how you replay the call:

- **With a framework's CUDA graph,** such as torch's, the feed is queued on `stream`, and takes
  effect when that stream reaches it. `stream` must be the stream that replays the graph, and
  is the current one by default. A graph has only one set of values at a time. To replay a step
  on two streams at once, capture it twice.
- **With `Stream.execute`,** a feed with no `stream` sets the values for every stream. A feed
  with a `stream` sets that stream's own values, so two streams can run one command buffer with
  different values. A stream that has no values of its own uses those of the latest feed.
- **With `Device.queue_execute`,** a replay uses the latest feed that any stream has reached
  when the replay runs. So call `Stream.signal` after the feed, and make `queue_execute` wait
  for that signal.

The values are not copied, even if they are arrays. Do not change them until their replays have
run. An `Isolated` method is the exception: its values are pickled when you call `feed`.
hostline releases the values once a later feed has replaced them and their replays have ended.

It raises `TypeError` if `fn` does not take one of the keywords, or is a `Native`. It raises
`ValueError` during a capture, if the task is closed, or if the call was neither captured nor
recorded.
)doc");

  nb::borrow<Class<PyStream>>(module.attr("Stream"))
      .def(
          "execute",
          [](const Object& self, const py::CommandBuffer& commands) {
            execute(commands, on_stream(self));
          },
          "commands"_a.none(),
          R"doc(
Queues one run of a command buffer. Call the buffer's `end` first.

The buffer is kept alive until the run is over. Its commands fail as they would if you had
queued them one by one. Raises `ValueError` while the stream is being captured.
)doc");

  nb::borrow<Class<PyCommandBuffer>>(module.attr("CommandBuffer"))
      .def("join", typed<void(py::Task)>(&commands_join), "task"_a.none(),
           R"doc(
Records the wait for a `join=False` call of this buffer. The call's `out` is filled there.

Join each such call once, before `end`.
)doc")
      .def("launch", typed<void(Launcher)>(&commands_launch), "fn"_a.none(),
           R"doc(
Records whatever `fn(stream)` queues on that stream, such as a framework's kernels.

Inside `fn`, `stream=None` means that stream. Calls and copies that `fn` queues there fail
as the buffer's own commands do.

**On a GPU**, `end` calls `fn` once, and raises whatever it raises.

- The stream is being captured, and is torch's and CuPy's current stream. Arrays that torch or
  CuPy allocates in `fn` come from a pool that the buffer holds.
- As for any CUDA graph, run the code once beforehand, and never wait for the GPU in it.
- The buffer keeps `fn` alive, and with it the arrays that `fn` refers to.
- `fn` cannot use torch's random numbers, which torch can capture only in its own graphs.

**On the CPU device**, a worker thread calls `fn` in every run. The caller's torch modes, such
as `no_grad`, do not apply there. The work that `fn` queues is done before the next command
starts. If `fn` raises, that counts as the failure of a recorded call.
)doc");
}

}  // namespace hostline::python
