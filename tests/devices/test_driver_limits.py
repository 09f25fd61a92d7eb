"""hostline under the driver's own settings, and while the driver makes it wait."""

import importlib
import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE


def every_way_to_call():
    gpu, stream = hl.device("cuda"), cu.Stream()
    limit = {"max_stall": 20, "stream": stream}
    for size in (4, 1 << 18):
        x = cu.zeros(size, np.int32)
        hl.call(np.add, x, 1, out=x, **limit)
        task = hl.call(np.add, x, 2, out=x, join=False, **limit)
        cu.spin(stream, 1000)
        task.join()
        with cu.capture(stream) as graph:
            hl.call(np.multiply, x, 2, out=x, **limit)
            task = hl.call(np.add, x, 1, out=x, join=False, **limit)
            cu.spin(stream, 1000)
            task.join()
        graph.replay(times=2)
        seen = []
        hl.notify(lambda a, log: log.append(a.max()), x, seen, stream=stream)
        hl.as_stream(stream).synchronize(60)
        assert seen == [15] and (x.numpy() == 15).all()

    line, view, result = gpu.create_semaphore(), hl.empty(3, "int64", gpu), np.zeros(3, np.int64)
    gpu.queue_copy(view, result, wait=[(line, 3)], signal=[(line, 4)])
    gpu.queue_call(np.negative, view, out=view, wait=[(line, 2)], signal=[(line, 3)])
    gpu.queue_copy(np.arange(3), view, wait=[(line, 1)], signal=[(line, 2)])
    line.signal(1)
    assert line.wait(4, 60) and result.tolist() == [0, -1, -2]
    hl.check()


@pytest.mark.parametrize("variable", ["CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING"])
def test_calls_and_queues_work_with_one_operation_at_a_time(run_script, variable):
    run_script(every_way_to_call, env={variable: "1"})


@pytest.mark.parametrize(
    "first_use",
    [
        "hl.asview(x)",
        "hl.asview(cupy.asarray(x))",
        "hl.asview(torch.asarray(x))",
        "hl.as_stream(stream)",
    ],
)
def test_other_threads_run_while_the_first_use_opens_the_gpu(run_script, first_use):
    """Loading kernels waits for the GPU, which here waits for a thread that needs the GIL."""
    modules = [name for name in ("torch", "cupy") if name in first_use]
    for name in modules:
        pytest.importorskip(name)

    def child(first_use, modules):
        names = {name: importlib.import_module(name) for name in modules}
        x, stream = cu.zeros(4), cu.Stream()
        for module in names.values():
            module.asarray(x)
        with cu.Latch(stream, limit=10) as latch:
            threading.Timer(0.2, latch.release).start()
            exec(first_use, names | {"hl": hl, "x": x, "stream": stream})

    run_script(child, first_use, modules)


@pytest.mark.parametrize("busy_with", ["a call", "an unjoined call", "a notification", "a replay"])
def test_synchronize_keeps_to_the_callers_deadline(cuda, busy_with):
    stream, go, foreign = cuda.create_stream(), threading.Event(), cu.Stream()
    if busy_with == "a replay":
        with cu.capture(foreign) as graph:
            hl.call(go.wait, PATIENCE, stream=foreign, max_stall=PATIENCE)
        graph.replay(cu.Stream(handle=stream.__cuda_stream__()[1]))
    elif busy_with == "a notification":
        hl.notify(go.wait, PATIENCE, stream=stream)
    else:
        hl.call(go.wait, PATIENCE, stream=stream, join=busy_with == "a call", max_stall=PATIENCE)
    waits = []
    for _ in range(5):
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            stream.synchronize(0.01)
        waits.append(time.monotonic() - start)
    go.set()
    stream.synchronize(PATIENCE)
    assert 0.01 <= min(waits) < 0.5 and stream.query()


@pytest.mark.standin
def test_nothing_calls_cuda_once_exit_has_begun(run_script):
    def child():
        import numpy as np

        x, stream = hl.zeros(4, "int32", "cuda"), hl.device("cuda").create_stream()
        _kept = hl.Buffer(8, "cuda", shareable=True), hl.zeros(4, "int32", "cpu", pinned=True)
        with cu.capture(foreign := cu.Stream()) as graph:
            hl.call(np.negative, x, out=x, stream=foreign)
        graph.replay()
        for _ in range(20):
            hl.call(np.negative, hl.zeros(4, "int32", "cuda"), out=x, stream=stream)

    assert run_script(child, env={"STANDIN_LOG": "1"}).stderr == ""


@pytest.mark.standin
@pytest.mark.parametrize("hardware_queues", [2, 8])
def test_queues_make_no_more_streams_than_there_are_hardware_queues(run_script, hardware_queues):
    def child(hardware_queues):
        gpu, outside = hl.device("cuda"), cu.Stream()
        source, lines = hl.zeros(4, "int32", gpu), [gpu.create_semaphore() for _ in range(40)]
        targets = [hl.empty(4, "int32", gpu) for _ in lines]
        before = cu.standin.calls("cuStreamCreate")
        with cu.Latch(outside):
            for line, target in zip(lines, targets, strict=True):
                line.import_timepoint(1, (_event := outside.record()).handle)
                gpu.queue_copy(source, target, wait=[(line, 1)], signal=[(line, 2)])
        assert all(line.wait(2, 60) for line in lines)
        assert cu.standin.calls("cuStreamCreate") - before <= hardware_queues
        assert not any(target.numpy().any() for target in targets)

    run_script(child, hardware_queues, env={"CUDA_DEVICE_MAX_CONNECTIONS": str(hardware_queues)})
