// What Buffer and BufferView offer to other processes.
#include "hostline/python/buffer.rs.h"
#include "hostline/python/sharing.rs.h"
#include "hostline/python/view.rs.h"
#include "shim.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(sharing, module) {
  using Reduced = py::Tuple<py::Any, py::Any>;
  const auto deep_copy = typed<py::NoReturn(py::Any)>(&refuse_deep_copy);

  nb::borrow<Class<PyBuffer>>(module.attr("Buffer"))
      .def("export", typed<py::Bytes()>(&export_buffer),
           R"doc(
The 40-byte handle of a shareable buffer. It waits for no work on the buffer.

A process that has exported or opened a buffer holds it until it drops it. Memory and handle
stay valid while there is any holder, the exporter or not, and the kernel frees both with
the last, so a crash leaves nothing behind. A forked child can use the host buffers that it
inherits, and holds them by exporting them again.

A handle or a pickle keeps nothing alive, so hold the buffer until it has been opened. The
queues, pipes and pools of `multiprocessing` do that until the message is received or the
sender exits.

Host memory is an anonymous file, in whole pages, that takes no room in `/dev/shm`. A GPU's
comes from CUDA's virtual memory API, is mapped for every peer, and is rounded to the GPU's
granularity, or to the multicast one where `is_nvls_supported`.
)doc")
      .def_static("open", typed<py::Buffer(py::Bytes, py::DeviceLike)>(&open_buffer), "handle"_a,
                  "device"_a = nb::none(),
                  R"doc(
Maps a buffer that a process of the same user has exported, without a copy.

Given a GPU as `device`, host memory is pinned, and a peer's memory becomes that GPU's.

That needs peer access, and makes no context on the peer; unpickling, or no `device`, opens
the peer. A process that has the buffer already gets that one back. Nothing orders the work
of different processes: use a shareable semaphore.

- Holders answer on an abstract Unix socket, without the GIL, so both processes must be on
  one host and in one network namespace. Otherwise, or if the opener cannot see the GPU,
  this raises `ValueError`; with no answer in 20 s, `TimeoutError`.
- Pinning shared host memory needs a GPU that reaches registered memory at its host address,
  as do `Isolated` calls on a GPU. Otherwise it raises `DeviceError`.
- A buffer takes two file descriptors in each holder, and one for each message on its way.
  After a `MemoryError` for those, raise `ulimit -n`.
)doc")
      .def("_reduce", typed<Reduced(bool)>(&reduce_buffer), "in_transit"_a)
      .def("__reduce__",
           [](const Object& self) { return named<Reduced>(reduce_buffer(self, false)); })
      .def("__deepcopy__", deep_copy);

  nb::borrow<Class<PyView>>(module.attr("BufferView"))
      .def("__reduce__", typed<Reduced()>(&reduce_view))
      .def("__deepcopy__", deep_copy);

  module.def("is_nvls_supported", &is_nvls_supported,
             "Whether there are GPUs, and all of them can multicast over NVLink.");
}

}  // namespace hostline::python
