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
the handle stay valid while any process holds the buffer. The operating system frees both when
the last holder has gone, so a crash leaves nothing behind. A forked child can use the host
buffers that it inherits, but holds one only after exporting it again.

A handle or a pickle keeps nothing alive, so keep the buffer until it has been opened. The
queues, pipes and pools of `multiprocessing` do that for you. A worker that is about to exit
waits up to two seconds for its buffers to be received. A buffer that is received after its
last holder has gone raises `ValueError` when it is used.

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

If `device` is a GPU and the buffer is in host memory, the buffer is pinned for that GPU. If
the buffer is on another GPU, it is mapped for `device`. That needs peer access, and creates no
context on the other GPU. With no `device`, and when unpickling, a GPU's buffer is opened on
the GPU that has it.

- The opener asks a holder for the memory over an abstract Unix socket, and the holder needs no
  GIL to answer. So both processes must be on one host and in one network namespace. If they
  are not, or if the opener cannot see the GPU, `open` raises `ValueError`. If no holder
  answers within 20 s, it raises `TimeoutError`.
- To pin shared host memory, the GPU must be able to access registered memory at its host
  address. If it cannot, `open` raises `DeviceError`. `Isolated` calls on a GPU have the same
  requirement.
- A buffer takes two file descriptors in each holder, and one more for each `multiprocessing`
  message that is carrying it. If they run out, you get a `MemoryError`: raise `ulimit -n`.
)doc")
      .def("_pickled_handle", typed<py::Bytes(bool)>(&buffer_pickled_handle), "in_transit"_a);

  nb::borrow<Class<PyView>>(module.attr("BufferView"))
      .def_prop_ro("_offset", typed<size_t()>(&view_offset));

  module.def("_wait_for_couriers", typed<void(py::Float)>(&wait_for_couriers), "timeout"_a);
  module.def("is_nvls_supported", &is_nvls_supported,
             "Whether there are GPUs, and all of them can multicast over NVLink.");
}

}  // namespace hostline::python
