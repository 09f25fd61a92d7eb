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
Work that is recorded once, and run by `Stream.execute` or `Device.queue_execute`.

Record the commands in order, call `end`, and run it any number of times. On a GPU it is a
CUDA graph. Each run reads its arrays, flags, indices and counts afresh. It keeps alive all
that it records, and any thread may use it.

Its functions may refer back to it: the cycle is collected once no run is queued.
)doc")
      .def_prop_ro("device", typed<py::Device()>(&commands_device), "The device that runs it.")
      .def(
          "copy",
          [](const Object& self, const py::Operands& src, const py::Operands& dst,
             const py::Str& name) { copy(src, dst, name, recorded_in(self)); },
          "src"_a.none(), "dst"_a.none(), nb::kw_only(), "name"_a = nb::none(),
          "Records a copy of arrays or buffers, as `Device.queue_copy` takes them.\n\n"
          "A selection's bad index or count fails as a recorded call does.")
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
          "Records writing a number to every element of an array.\n\n"
          "A `Buffer` is filled with bytes, or with elements of the type of a NumPy scalar.")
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
          "Records what `hostline.call` does. The task stands for all runs, and can be fed.\n\n"
          "With `join=False`, record `join(task)` later. If the call fails, the rest of the "
          "buffer\n"
          "still runs. Under `Device.queue_execute` the signals then fail, and nothing else tells.")
      .def(
          "notify",
          [](const Object& self, const py::Function& fn, const nb::args& args,
             const py::Array& when, const py::Str& name) {
            return named<py::Task>(notify(fn, args, {when, name}, recorded_in(self)));
          },
          "fn"_a.none(), "args"_a, "when"_a = nb::none(), "name"_a = nb::none(),
          "Records what `hostline.notify` does. The task stands for all runs, and can be fed.")
      .def(
          "trace",
          [](const Object& self, const py::Str& key, const nb::args& arrays) {
            trace(self.attr("device"), key, arrays, recorded_in(self));
          },
          "key"_a.none(), "arrays"_a,
          "Records giving snapshots of arrays to the device's `debug_sink`.")
      .def("end", &commands_end, R"doc(
Ends the recording, after which the buffer can be executed.

Recording afterwards, or executing before, raises `ValueError`. On a GPU, the queued
allocations that it uses get their memory now, and it holds that for as long as it lives.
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
          "Copies once `wait` is reached, then gives `signal`. Nothing else orders it.\n\n"
          "It takes arrays as `hostline.copy` does, or two buffers: all of `src` goes to the\n"
          "start of `dst`. It never blocks, and keeps both alive. If a wait fails, the work is\n"
          "skipped and the signals fail; so they do for a selection's bad index or count.")
      .def(
          "queue_convert",
          [](const Object& self, const py::Operands& src, const py::Operands& dst,
             const py::Factor& scale, const py::Factor& bias, const py::Timepoints& wait,
             const py::Timepoints& signal) {
            convert_elements(src, dst, scale, bias, nb::none(), in_queue(self, wait, signal));
          },
          "src"_a.none(), "dst"_a.none(), nb::kw_only(), "scale"_a = nb::none(),
          "bias"_a = nb::none(), ORDER_ARGUMENTS,
          "Does what `hostline.convert` does, ordered as `queue_copy` is.")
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
          "Does what `hostline.call` does, ordered as `queue_copy` is.\n\n"
          "If it fails, so do its signals; with none, `hostline.check` raises the failure.")
      .def(
          "queue_execute",
          [](const Object& self,
             const py::Union<py::CommandBuffer, py::Sequence<py::CommandBuffer>>& commands,
             const py::Timepoints& wait,
             const py::Timepoints& signal) { execute(commands, in_queue(self, wait, signal)); },
          "commands"_a.none(), ORDER_ARGUMENTS,
          R"doc(
Runs ended command buffers one after another, ordered as `queue_copy` is.

An empty list only passes `wait` on to `signal`.

If a function fails, the rest of its buffer runs, later buffers are skipped, and the signals
fail. The signals wait for the buffers' traces. Nothing orders `Task.feed` with it, so run a
buffer that is fed with `Stream.execute`.
)doc")
      .def(
          "queue_alloca",
          [](const Object& self, const py::Int& nbytes, const py::Timepoints& wait,
             const py::Timepoints& signal) {
            return named<py::Buffer>(queue_alloca(nbytes, in_queue(self, wait, signal)));
          },
          "nbytes"_a.none(), ORDER_ARGUMENTS,
          "A buffer of unspecified contents that gets its memory when `wait` is reached.\n\n"
          "Queued work can name it at once. It can be mapped between `signal` and its release.")
      .def(
          "queue_dealloca",
          [](const Object& self, const py::Buffer& buffer, const py::Timepoints& wait,
             const py::Timepoints& signal) {
            queue_dealloca(buffer, in_queue(self, wait, signal));
          },
          "buffer"_a.none(), ORDER_ARGUMENTS,
          R"doc(
Releases a buffer from `queue_alloca` when `wait` is reached. Later uses fail.

Work that names it after the release is refused, and work that was already waiting fails.
)doc")
      .def("create_command_buffer", &create_command_buffer, "Starts recording a command buffer.")
      .def_prop_rw("debug_sink", typed<py::Optional<DebugSink>()>(&debug_sink),
                   typed<void(py::Optional<DebugSink>)>(&set_debug_sink),
                   nb::for_setter(nb::arg().none()),
                   R"doc(
`fn(key, arrays)`, which gets every trace. `None` prints them to stderr.

`arrays` is a list of NumPy arrays, which it may keep. A trace goes to the sink that is set
when it arrives.
)doc")
      .def(
          "trace",
          [](const Object& self, const py::Str& key, const nb::args& arrays,
             const py::StreamLike& stream) { trace(self, key, arrays, on_stream(stream)); },
          "key"_a.none(), "arrays"_a, "stream"_a = nb::none(),
          "Gives snapshots of arrays to `debug_sink` in stream order, as `hostline.notify` does.");
}

}  // namespace hostline::python
