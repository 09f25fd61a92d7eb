// What Buffer and BufferView offer to other processes.
#include "hostline/python/buffer.rs.h"
#include "hostline/python/sharing.rs.h"
#include "hostline/python/view.rs.h"
#include "shim.hpp"

namespace hostline::python {

HOSTLINE_TOPIC(sharing, module) {
  nb::borrow<Class<PyBuffer>>(module.attr("Buffer"))
      .def("export", typed<py::Bytes()>(&export_buffer),
           R"doc(
Returns the 40-byte handle with which another process opens this shareable buffer.

It does not wait for work on the buffer.

A process *holds* a buffer from when it exports or opens it until it drops it. The memory and
the handle stay valid while any process holds the buffer. The kernel frees both with the last
holder, so a crash leaves nothing behind. A forked child can use the host buffers that it
inherits, but holds one only after exporting it again.

A handle or a pickle keeps nothing alive, so keep the buffer until it has been opened. The
queues, pipes and pools of `multiprocessing` do that for you. A worker that is about to exit
waits up to two seconds for its buffers to be received. One that is received after its last
holder has gone raises `ValueError` when it is used.

Host memory is an anonymous file of whole pages, and takes no room in `/dev/shm`. GPU memory
comes from CUDA's virtual memory API. Its size is rounded up to the GPU's granularity, or to
the multicast granularity where `is_nvls_supported`.
)doc")
      .def_static("open", typed<py::Buffer(py::Bytes, py::DeviceLike)>(&open_buffer), "handle"_a,
                  "device"_a = nb::none(),
                  R"doc(
Maps a buffer that a process of the same user has exported, without a copy.

If this process has the buffer already, it gets the same `Buffer` back. Nothing orders the
work of different processes on a buffer: use a shareable semaphore for that.

With a GPU as `device`, host memory is pinned for that GPU. Another GPU's memory is mapped
for it, which needs peer access and makes no context on the other GPU. With no `device`, and
when unpickling, the GPU that has the memory is opened.

- Holders answer on an abstract Unix socket, without the GIL, so both processes must be on
  one host and in one network namespace. Otherwise, or if the opener cannot see the GPU,
  this raises `ValueError`; with no answer in 20 s, `TimeoutError`.
- Pinning shared host memory needs a GPU that reaches registered memory at its host address,
  as do `Isolated` calls on a GPU. Otherwise it raises `DeviceError`.
- A buffer takes two file descriptors in each holder, and one for each message on its way.
  After a `MemoryError` for those, raise `ulimit -n`.
)doc")
      .def("_pickled_handle", typed<py::Bytes(bool)>(&buffer_pickled_handle), "in_transit"_a);

  nb::borrow<Class<PyView>>(module.attr("BufferView"))
      .def_prop_ro("_offset", typed<size_t()>(&view_offset));

  module.def("_wait_for_couriers", typed<void(py::Float)>(&wait_for_couriers), "timeout"_a);
  module.def("is_nvls_supported", &is_nvls_supported,
             "Whether there are GPUs, and all of them can multicast over NVLink.");
}

}  // namespace hostline::python
