# The names on each page of the reference. tools/write_reference.py writes the pages from it.

calls:
  title: Calls
  names:
    - hostline.call
    - hostline.notify
    - hostline.Task
    - hostline.check
    - hostline.current_run
    - hostline.span
    - hostline.Isolated
    - hostline.restart
    - hostline.Native
    - hostline.hostfunc
    - hostline.launch_hostfunc
    - hostline.free_hostfunc_user_data

errors:
  title: Errors
  names:
    - hostline.Error
    - hostline.CallbackError
    - hostline.CallbackTimeout
    - hostline.DeviceError
    - hostline.SemaphoreError

devices:
  title: Devices and streams
  names:
    - hostline.device
    - hostline.Device
    - hostline.Stream
    - hostline.current_stream
    - hostline.as_stream
    - hostline.drivers
    - hostline.driver
    - hostline.Driver
    - hostline.get_cmake_dir

memory:
  title: Memory
  names:
    - hostline.empty
    - hostline.zeros
    - hostline.asview
    - hostline.BufferView
    - hostline.Buffer
    - hostline.Allocator
    - hostline.MemoryType
    - hostline.BufferUsage
    - hostline.is_nvls_supported

copies:
  title: Copies
  names:
    - hostline.copy
    - hostline.convert
    - hostline.fill
    - hostline.transpose
    - hostline.contiguous
    - hostline.select
    - hostline.Selection

timelines:
  title: Timelines
  introduction: |
    A semaphore is a counter that only rises. Work waits for one of its values, and signals another when it is done. That
    orders work between streams, devices and processes.

    | To | Use |
    |---|---|
    | Signal or wait in the order of a stream | [`Stream.signal` and `Stream.wait`](devices.md#hostline.Stream) |
    | Run work that only semaphores order | The `queue_` methods of [`Device`](devices.md#hostline.Device) |
    | Wait on the host | `Semaphore.wait`, or `await semaphore.wait_async(value)` |

    A semaphore can also fail, and then stays failed. Failure travels the way that signals do, so no consumer is told that
    data is ready when it was never written:

    | When | Then |
    |---|---|
    | A call with no `on_error`, a copy or a `Stream.wait` fails | The signals behind it on its stream fail |
    | A queue operation fails | Its signals fail |
    | A semaphore that a queue operation waits for fails | The operation is skipped, and its signals fail |
    | A semaphore that a stream waits for fails | The stream goes on, and the signals behind the wait fail |
  names:
    - hostline.Semaphore
    - hostline.Fence
    - hostline.Event
    - hostline.CommandBuffer

frameworks:
  title: torch and JAX
  names:
    - hostline.torch
    - hostline.jax

bench:
  title: Benchmarks
  names:
    - hostline.bench
    - hostline.bench.results
    - pytest_hostline.hostline_benchmark

types:
  title: Names in signatures
  names:
    - hostline._typing
