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

Its `queue_` methods take `wait` and `signal`: a `Fence`, a `(semaphore, value)` pair, or a
list of those. Nothing else orders such an operation: not the order of queuing, and not the
stream on which a framework writes its arrays. Tie it to a stream with `Stream.signal` or
`Semaphore.import_timepoint`. It never blocks, keeps its arrays alive, and may be queued
before the work that it waits for, on any device. A host copy of up to 64 KiB that is ready
is done at once.

- If a wait fails, the work is skipped and its signals fail with the same message, down a
  chain of any length. So to cancel held work and free what it holds, fail a semaphore that
  it waits for.
- If a function raises or passes `max_stall`, or memory runs out, the signals fail, with the
  exception as the `__cause__`. With no signal it is printed, and `check` or `synchronize`
  raises it.
- If the last reference to an awaited semaphore goes, and nothing queued signals it, its
  waits fail, unless it is shareable.
- A signal that would not rise, or that the operation also waits for, is a `ValueError`, and
  nothing is queued. One that a higher value overtakes later changes nothing.

Waiting work is held on the host, where it makes no CUDA call and parks no stream. The
exception is a GPU's copy, or command buffer without functions, that waits for another such
operation already issued, or for exactly the value of an issued `Stream.signal` or an
imported event. That is issued at once, behind a CUDA event, and cannot be recalled: if its
wait fails afterwards, it runs and its signals fail. What waits for a function is always
held until the function has succeeded.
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
Waits for the work queued so far on every stream, and raises an unseen failure.

It waits for queue operations until none can go on without a further signal. Raises
`TimeoutError` after `timeout` seconds; the work goes on.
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
Waits for the work queued so far, and raises a failure that nobody has seen.

That work includes `notify` and `join=False` functions. Raises `TimeoutError` after
`timeout` seconds; the work goes on. From a callback on its own device it raises `Error`,
since it would deadlock.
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
Opens a device. Equal spellings give one object.

`uri` is `"cpu"`, `"cpu://?threads=2"`, `"cuda"` (the thread's current GPU), `"cuda:1"`,
`"cuda://GPU-<uuid>"` or a `torch.device`. `None` is the current GPU if there is one, else
the CPU.

`threads` caps the threads of one copy. A GPU is used through its primary context; if it
cannot be opened, `DeviceError` says why. If `None` gives the CPU although a GPU driver is
installed, one `RuntimeWarning` says why.
)doc");
  module.def("as_stream", typed<py::Stream(py::StreamLike)>(&as_stream), "stream"_a,
             "Wraps another library's stream, and keeps it alive.\n\n"
             "The stream behind an integer handle must outlive the work queued on it.");
  module.def("current_stream", typed<py::Stream(py::DeviceLike)>(&current_stream),
             "device"_a = nb::none(),
             "The stream that `stream=None` means on a device.\n\n"
             "It is the current torch or CuPy stream where that framework is using the GPU, else\n"
             "the device's default stream. Inside `CommandBuffer.launch` it is that launch's.");

  module.def("_describe_cpu", typed<py::Tuple<py::Str, py::Int>()>(&describe_cpu));
  module.def(
      "_describe_cuda",
      typed<py::Tuple<py::Int, py::Tuple<py::Tuple<py::Str, py::Str>, py::Etc>>()>(&describe_cuda));
}

}  // namespace hostline::python
