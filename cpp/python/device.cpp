// Device and Stream.
#include "hostline/python/device.rs.h"
#include "shim.hpp"

namespace hostline::python {

// The sink may be one of the device's own methods, and a method has no way to break a cycle.
static int clear_device(PyObject* self) {
  if (nb::inst_ready(self)) set_debug_sink(nb::borrow(self), nb::none());
  return 0;
}

HOSTLINE_TOPIC(device, module) {
  const PyType_Slot clear{Py_tp_clear, reinterpret_cast<void*>(clear_device)};
  Class<PyDevice>(module, "Device", collected<PyDevice>(clear), nb::is_weak_referenceable(),
                  nb::is_final(), R"doc(
The CPU, or one GPU. `hostline.device` opens one.

Besides its streams, a device has a *queue*, whose operations are ordered only by semaphores.
Each `queue_` method takes `wait` and `signal`, and each of those is a `Fence`, a
`(semaphore, value)` pair, or a list of them.

Nothing else orders a queue operation: neither the order in which you queue it, nor the stream
on which a framework writes its arrays. To run it after a stream's work, make it wait for a
`Stream.signal` or a `Semaphore.import_timepoint`.

Queuing never blocks, and the operation keeps its arrays alive. You may queue it before the
work that it waits for, which can be on any device. A host copy of up to 64 KiB is done at once
if it has nothing to wait for.

**Failures**

- If a semaphore in `wait` fails, the operation is skipped and its signals fail with the same
  message. That carries on down a chain of any length. So to cancel waiting work and free its
  arrays, fail a semaphore that it waits for.
- If a function raises or exceeds `max_stall`, or memory runs out, the signals fail, with the
  exception as the `__cause__`. If the operation has no signal, the failure is printed, and
  `check` or `synchronize` raises it.
- If you drop the last reference to a semaphore that no queued work will signal, the operations
  that wait for it fail. That does not apply to a shareable semaphore.
- Queuing raises `ValueError`, and queues nothing, if a signal's value is not above its
  semaphore's current one, or if the operation waits for its own signal. If the semaphore
  passes that value after you have queued the operation, the signal has no effect.

**Where work waits.** An operation normally waits on the host, where it makes no CUDA call and
blocks no stream. On a GPU, a copy or a command buffer without functions is sent to the GPU at
once, behind a CUDA event, if what it waits for is one of these:

- another such operation that has already been sent;
- exactly the value of a `Stream.signal` that has been sent to a GPU, or of an imported event.

Work that has been sent cannot be recalled. If its wait fails afterwards, it still runs, and
its signals fail. An operation that waits for a host function stays on the host until that
function has succeeded.
)doc")
      .def_prop_ro("uri", &device_uri, "A name that `hostline.device` accepts.")
      .def_prop_ro("name", &device_name, "The hardware's model.")
      .def_prop_ro("kind", &device_kind, "`\"cpu\"` or `\"cuda\"`.")
      .def_prop_ro("index", &device_index, "The CUDA ordinal, or 0 for the CPU.")
      .def_prop_ro("stream", typed<py::Stream()>(&device_stream),
                   "The default stream. On a GPU it is CUDA's legacy default stream.")
      .def("create_stream", typed<py::Stream()>(&device_create_stream),
           "Makes a stream that runs independently of all others.")
      .def("synchronize", typed<void(py::Float)>(&device_synchronize), "timeout"_a = nb::none(),
           R"doc(
Waits for the work queued so far on every stream of the device.

It also waits for queue operations, except those that cannot go on without a further signal. It
raises any failure of that work that has not been raised yet. After `timeout` seconds it raises
`TimeoutError`, and the work goes on. On a GPU, the driver's own wait may include work that other
threads queue meanwhile.
)doc")
      .def("__str__", &device_uri)
      .def("__repr__", &device_repr);

  Class<PyStream>(module, "Stream", collected<PyStream>(), nb::is_weak_referenceable(),
                  nb::is_final(),
                  R"doc(
Work that runs first in, first out. Dropping a stream cancels nothing.

It is asynchronous on the CPU device too, and any thread may use it.
)doc")
      .def_prop_ro("device", typed<py::Device()>(&stream_device), "The device that runs the work.")
      .def("synchronize", typed<void(py::Float)>(&stream_synchronize), "timeout"_a = nb::none(),
           R"doc(
Waits for the work queued so far, including the functions of `notify` and `join=False` calls.

It raises any failure of that work that has not been raised yet. After `timeout` seconds it
raises `TimeoutError`, and the work goes on. Inside a host function of the same device it
raises `Error`, since the wait would deadlock.
)doc")
      .def("query", &stream_query, "Whether all the work queued so far is done.")
      .def("__cuda_stream__", typed<py::Tuple<py::Int, py::Int>()>(&stream_protocol),
           "`(0, handle)`, for a GPU's stream.")
      .def("_on_behalf_of", typed<py::Stream(py::Stream)>(&stream_on_behalf_of), "other"_a)
      .def(
          "__eq__",
          [](const PyStream& self, const Object& other) {
            const PyStream* stream = unwrap<PyStream>(other);
            return nb::borrow<py::Bool>(stream ? nb::cast(stream_equals(self, *stream))
                                               : nb::handle(Py_NotImplemented));
          },
          nb::is_operator())
      .def("__hash__", &stream_hash)
      .def("__repr__", &stream_repr);

  module.def("device", typed<py::Device(py::DeviceLike)>(&open_device), "uri"_a = nb::none(),
             R"doc(
Opens a device. Two names for the same device give the same object.

`uri` is `"cpu"`, `"cpu://?threads=2"`, `"cuda"` (the thread's current GPU), `"cuda:1"`,
`"cuda://GPU-<uuid>"` or a `torch.device`. `None` is the current GPU if there is one, else
the CPU.

`threads` limits how many threads one copy on the host may use. hostline uses a GPU through its
primary context, and raises `DeviceError` with the reason if it cannot open that. If `None`
gives the CPU although a GPU driver is installed, a `RuntimeWarning` says why, once.
)doc");
  module.def("as_stream", typed<py::Stream(py::StreamLike)>(&as_stream), "stream"_a,
             "Wraps another library's stream, and keeps it alive.\n\n"
             "The stream behind an integer handle must outlive the work queued on it.");
  module.def("current_stream", typed<py::Stream(py::DeviceLike)>(&current_stream),
             "device"_a = nb::none(),
             "The stream that `stream=None` means on a device.\n\n"
             "It is the current torch or CuPy stream where that framework is using the GPU, else\n"
             "the device's default stream. Inside the function of a `CommandBuffer.launch`, it is\n"
             "the stream that the function was given.");

  module.def("_describe_cpu", typed<py::Tuple<py::Str, py::Int>()>(&describe_cpu));
  module.def(
      "_describe_cuda",
      typed<py::Tuple<py::Int, py::Tuple<py::Tuple<py::Str, py::Str>, py::Etc>>()>(&describe_cuda));
}

}  // namespace hostline::python
