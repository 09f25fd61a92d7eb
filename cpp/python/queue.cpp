// A device's queue operations, CommandBuffer, and the debug sink.
#include "hostline/python/call.rs.h"
#include "hostline/python/commands.rs.h"
#include "hostline/python/copy.rs.h"
#include "hostline/python/device.rs.h"
#include "hostline/python/queue.rs.h"
#include "submit.hpp"

#define ORDER_ARGUMENTS "wait"_a = nb::none(), "signal"_a = nb::none()
#define CALL_ARGUMENTS                                                                            \
  "fn"_a.none(), "args"_a, "out"_a = nb::none(), "in_place"_a = false, "on_error"_a = nb::none(), \
                           "max_stall"_a = nb::none(), "spin"_a = true, "when"_a = nb::none(),    \
                           "name"_a = nb::none()

namespace hostline::python {
namespace {

HOSTLINE_PYTHON_NAME(DebugSink, "DebugSink");

}  // namespace

HOSTLINE_TOPIC(queue, module) {
  Class<PyCommandBuffer>(module, "CommandBuffer", collected<PyCommandBuffer>(),
                         nb::is_weak_referenceable(), nb::is_final(),
                         R"doc(
Work that is recorded once and run any number of times.

Record the commands in order, and call `end`. Then run the buffer with `Stream.execute` or
`Device.queue_execute`. On a GPU it is a CUDA graph. Each run reads the arrays, flags,
indices and counts as they are at that time.

The buffer keeps alive all that it records, and any thread may use it. A function may refer
back to its buffer: Python collects that cycle once no run is queued.
)doc")
      .def_prop_ro("device", typed<py::Device()>(&commands_device), "The device that runs it.")
      .def(
          "copy",
          [](const Object& self, const py::Operands& src, const py::Operands& dst,
             const py::Str& name) { copy(src, dst, name, recorded_in(self)); },
          "src"_a.none(), "dst"_a.none(), nb::kw_only(), "name"_a = nb::none(),
          R"doc(
Records a copy. It takes the same arrays and buffers as `Device.queue_copy`.

If a selection has a bad index or count, that run of the copy fails as a call does.
)doc")
      .def(
          "convert",
          [](const Object& self, const py::Operands& src, const py::Operands& dst,
             const py::Factor& scale, const py::Factor& bias, const py::Str& name) {
            convert_elements(src, dst, scale, bias, name, recorded_in(self));
          },
          "src"_a.none(), "dst"_a.none(), nb::kw_only(), "scale"_a = nb::none(),
          "bias"_a = nb::none(), "name"_a = nb::none(), "Records what `hostline.convert` does.")
      .def(
          "fill",
          [](const Object& self, const py::Array& dst, const py::Any& value, const py::Str& name) {
            fill(dst, value, name, recorded_in(self));
          },
          "dst"_a.none(), "value"_a.none(), nb::kw_only(), "name"_a = nb::none(),
          "Records what `hostline.fill` does.")
      .def(
          "call",
          [](const Object& self, const py::Function& fn, const nb::args& args, const py::Array& out,
             const py::Bool& in_place, const py::Any& on_error, const py::Float& max_stall,
             const py::Bool& spin, const py::Array& when, const py::Str& name,
             const py::Bool& join) {
            return named<py::Task>(
                call(fn, args, {out, in_place, join, on_error, max_stall, spin, when, name},
                     recorded_in(self)));
          },
          CALL_ARGUMENTS, "join"_a = true,
          R"doc(
Records what `hostline.call` does, and returns one task for all its runs.

Use `Task.feed` to give each run its own values. With `join=False`, record `join(task)`
later in the buffer.

If the call fails, the rest of the buffer still runs. Under `Stream.execute` the failure is
raised as any call's is. Under `Device.queue_execute` it fails the operation's signals, and
the task does not raise it.
)doc")
      .def(
          "notify",
          [](const Object& self, const py::Function& fn, const nb::args& args,
             const py::Array& when, const py::Str& name) {
            return named<py::Task>(notify(fn, args, {when, name}, recorded_in(self)));
          },
          "fn"_a.none(), "args"_a, "when"_a = nb::none(), "name"_a = nb::none(),
          "Records what `hostline.notify` does, and returns one task for all its runs.")
      .def(
          "trace",
          [](const Object& self, const py::Str& key, const nb::args& arrays) {
            trace(self.attr("device"), key, arrays, recorded_in(self));
          },
          "key"_a.none(), "arrays"_a, "Records what `Device.trace` does.")
      .def("end", &commands_end, R"doc(
Ends the recording, so that the buffer can be executed.

Recording after this, or executing before it, raises `ValueError`. On a GPU it builds the
graph. Any buffer from `queue_alloca` that the commands use gets its memory now, and the
graph holds that memory for as long as it lives.
)doc")
      .def("__repr__", &commands_repr);

  nb::borrow<Class<PyDevice>>(module.attr("Device"))
      .def(
          "queue_copy",
          [](const Object& self, const py::Operands& src, const py::Operands& dst,
             const py::Timepoints& wait, const py::Timepoints& signal) {
            copy(src, dst, nb::none(), in_queue(self, wait, signal));
          },
          "src"_a.none(), "dst"_a.none(), ORDER_ARGUMENTS,
          R"doc(
Copies once `wait` is reached, and then signals `signal`. Nothing else orders the copy.

`wait` and `signal` are each a `Fence`, a `(semaphore, value)` pair or a list of pairs. You
may queue a wait before the signal that ends it. Queuing never blocks, and a waiting
operation holds no thread.

`src` and `dst` are arrays, as for `hostline.copy`, and are kept alive. If both are
buffers, `dst` may be the larger, and `src` is copied to its start.

If a wait fails, the copy is skipped and the signals fail. They also fail if a selection
has a bad index or count. With no signals, `hostline.check` raises that failure.
)doc")
      .def(
          "queue_convert",
          [](const Object& self, const py::Operands& src, const py::Operands& dst,
             const py::Factor& scale, const py::Factor& bias, const py::Timepoints& wait,
             const py::Timepoints& signal) {
            convert_elements(src, dst, scale, bias, nb::none(), in_queue(self, wait, signal));
          },
          "src"_a.none(), "dst"_a.none(), nb::kw_only(), "scale"_a = nb::none(),
          "bias"_a = nb::none(), ORDER_ARGUMENTS,
          "Does what `hostline.convert` does. `wait` and `signal` are as for `queue_copy`.")
      .def(
          "queue_call",
          [](const Object& self, const py::Function& fn, const nb::args& args, const py::Array& out,
             const py::Bool& in_place, const py::Any& on_error, const py::Float& max_stall,
             const py::Bool& spin, const py::Array& when, const py::Str& name,
             const py::Timepoints& wait, const py::Timepoints& signal) {
            call(fn, args, {out, in_place, nb::bool_(true), on_error, max_stall, spin, when, name},
                 in_queue(self, wait, signal));
          },
          CALL_ARGUMENTS, ORDER_ARGUMENTS,
          R"doc(
Does what `hostline.call` does. `wait` and `signal` are as for `queue_copy`.

If the call fails, its signals fail, even with an `on_error`. With no signals,
`hostline.check` raises the failure.
)doc")
      .def(
          "queue_execute",
          [](const Object& self,
             const py::Union<py::CommandBuffer, py::Sequence<py::CommandBuffer>>& commands,
             const py::Timepoints& wait,
             const py::Timepoints& signal) { execute(commands, in_queue(self, wait, signal)); },
          "commands"_a.none(), ORDER_ARGUMENTS,
          R"doc(
Runs command buffers one after another. `wait` and `signal` are as for `queue_copy`.

The signals also wait for the buffers' `notify` functions and traces. An empty list does
nothing but pass `wait` on to `signal`.

If a command fails, the rest of its buffer still runs. Later buffers are skipped, and the
signals fail.

A `Task.feed` takes effect only when a stream reaches it. To feed a run in a queue, call
`Stream.signal` after the feed, and have the run wait for that signal.
)doc")
      .def(
          "queue_alloca",
          [](const Object& self, const py::Int& nbytes, const py::Timepoints& wait,
             const py::Timepoints& signal) {
            return named<py::Buffer>(queue_alloca(nbytes, in_queue(self, wait, signal)));
          },
          "nbytes"_a.none(), ORDER_ARGUMENTS,
          R"doc(
Returns a buffer that gets its memory when `wait` is reached. Its contents are unspecified.

You can queue work on the buffer at once. You can map or export it only between `signal` and
its release by `queue_dealloca`. At other times, that raises `BufferError`.
)doc")
      .def(
          "queue_dealloca",
          [](const Object& self, const py::Buffer& buffer, const py::Timepoints& wait,
             const py::Timepoints& signal) {
            queue_dealloca(buffer, in_queue(self, wait, signal));
          },
          "buffer"_a.none(), ORDER_ARGUMENTS,
          R"doc(
Releases a buffer from `queue_alloca` when `wait` is reached.

After the release, queuing work on the buffer raises `ValueError`. Work that was queued
earlier and has not started fails, so make `wait` cover the buffer's last use.
)doc")
      .def("create_command_buffer", &create_command_buffer, "Starts recording a command buffer.")
      .def_prop_rw("debug_sink", typed<py::Optional<DebugSink>()>(&debug_sink),
                   typed<void(py::Optional<DebugSink>)>(&set_debug_sink),
                   nb::for_setter(nb::arg().none()),
                   R"doc(
The function that receives every trace, as `fn(key, arrays)`. `None` prints them to stderr.

`arrays` is a list of NumPy arrays, which the function may keep. A trace goes to the sink
that is set when the trace arrives.
)doc")
      .def(
          "trace",
          [](const Object& self, const py::Str& key, const nb::args& arrays,
             const py::StreamLike& stream) { trace(self, key, arrays, on_stream(stream)); },
          "key"_a.none(), "arrays"_a, "stream"_a = nb::none(),
          "Gives snapshots of arrays to `debug_sink` in stream order, as `hostline.notify` does.");
}

}  // namespace hostline::python
