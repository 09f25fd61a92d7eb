"""hostline holds an array's memory, whatever its owner does, and tells autograd of writes."""

import contextlib
import mmap

import numpy as np
import pytest

import hostline as hl
from call_tools import explode, held

torch = pytest.importorskip("torch")

CPU = hl.device("cpu")
SIZE = 1 << 16

CHANGES = {
    "data": lambda x: setattr(x, "data", torch.zeros(3)),
    "set_": lambda x: x.set_(torch.zeros(3)),
    "swap": lambda x: torch.utils.swap_tensors(x, torch.zeros(3)),
    "resize_": lambda x: x.resize_(64 * SIZE).zero_(),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "share_memory_": lambda x: x.share_memory_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_queued_work_keeps_the_memory_that_a_tensor_gives_up(change):
    x, y = torch.full((SIZE,), 7.0), torch.zeros(SIZE)
    stream, out = CPU.create_stream(), np.zeros(SIZE, np.float32)
    with held(stream):
        hl.copy(x, out, stream=stream)
        total = hl.call(np.sum, x, stream=stream)
        hl.copy(out, y, stream=stream)
        CHANGES[change](x), CHANGES[change](y)
        reusers = [torch.full((SIZE,), -1.0) for _ in range(8)]
    stream.synchronize()
    assert (out == 7).all() and total.result() == 7 * SIZE
    assert all((tensor == -1).all() for tensor in reusers)


def test_a_view_keeps_that_memory_too_and_then_gives_it_back():
    def resident():
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * mmap.PAGESIZE

    x = torch.ones(1 << 24)
    views = [hl.asview(x), hl.asview(x[1:])]
    x.untyped_storage().resize_(0)
    assert views.pop().numpy()[-1] == views[0].numpy()[0] == 1
    before = resident()
    views.clear()
    assert before - resident() > 60e6


def test_shared_memory_stays_shared():
    x = torch.ones(4).share_memory_()
    assert hl.asview(x).numpy().sum() == 4 and x.is_shared()


def test_what_numpy_would_free_is_locked_until_the_work_is_done():
    owner, pages, data = np.arange(8.0), mmap.mmap(-1, 64), bytearray(64)
    frees = [lambda: owner.resize(SIZE, refcheck=False), pages.close, data.clear]
    stream = CPU.create_stream()
    with held(stream):
        hl.copy(owner[::-1], np.ndarray(8, buffer=pages), stream=stream)
        hl.copy(owner, np.ndarray(8, buffer=data), stream=stream)
        for free in frees:
            with pytest.raises((ValueError, BufferError), match="resiz|re-siz|close"):
                free()
    stream.synchronize()
    for free in frees:
        free()


def executed(record):
    def prepare(y):
        commands = CPU.create_command_buffer()
        record(commands, y)
        commands.end()
        return lambda: CPU.queue_execute([commands])

    return prepare


def viewed(y):
    view = hl.asview(y)[1:]
    return lambda: hl.copy(np.zeros(2, np.float32), view)


def failing(y):
    with contextlib.suppress(hl.CallbackError):
        hl.call(explode, out=y)


def zeros():
    return torch.zeros(3)


# Each prepares a write before autograd saves `y`, and gives the function that queues it.
WRITES = {
    "copy": lambda y: lambda: hl.copy(zeros(), y),
    "slice": lambda y: lambda: hl.copy(zeros()[:1], y.detach()[:1], stream=CPU.stream),
    "transpose": lambda y: lambda: hl.transpose(zeros(), out=y),
    "call": lambda y: lambda: hl.call(zeros, out=y),
    "in place": lambda y: lambda: hl.call(lambda out: None, out=(None, y), in_place=True),
    "on_error": lambda y: lambda: failing(y),
    "join": lambda y: hl.call(zeros, out=y, join=False).join,
    "view": viewed,
    "fill_zero": lambda y: hl.asview(y).buffer.fill_zero,
    "queue_copy": lambda y: lambda: CPU.queue_copy(zeros(), y),
    "queue_call": lambda y: lambda: CPU.queue_call(zeros, out=y),
    "commands.copy": executed(lambda commands, y: commands.copy(zeros(), y)),
    "commands.fill": executed(lambda commands, y: commands.fill(y, 0)),
    "commands.call": executed(lambda commands, y: commands.call(zeros, out=y)),
}


@pytest.mark.parametrize("write", WRITES)
def test_backward_refuses_saved_values_that_were_overwritten(write):
    x, y = torch.ones(3, requires_grad=True), torch.ones(3)
    queue = WRITES[write](y)
    loss = (x * y).sum()
    queue()
    CPU.synchronize()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reads_and_refused_writes_leave_autograd_alone():
    x = torch.zeros(3, requires_grad=True)
    y = x.exp()
    hl.call(len, y), hl.contiguous(y), hl.asview(y)
    with pytest.raises(ValueError, match="shape"):
        hl.copy(torch.zeros(4), y)
    y.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_leaves_and_inference_tensors_can_be_written_and_gradients_pass():
    with torch.inference_mode():
        frozen = torch.zeros(3)
    leaf = torch.nn.Parameter(torch.zeros(3))
    doubled = leaf * 2
    for tensor in (frozen, leaf, doubled):
        hl.copy(torch.ones(3), tensor)
        assert tensor.tolist() == [1, 1, 1]
    doubled.sum().backward()
    assert leaf.grad.tolist() == [2, 2, 2]


def test_a_lazy_clone_is_not_written_through():
    x = torch.ones(3)
    twin = x._lazy_clone()
    hl.copy(zeros(), twin, stream=CPU.stream)
    CPU.synchronize()
    assert (x.tolist(), twin.tolist()) == ([1, 1, 1], [0, 0, 0])


def test_a_gpu_tensors_old_storage_is_not_reused(cuda):
    x, out = torch.full((SIZE,), 7.0, device="cuda"), torch.zeros(SIZE, device="cuda")
    stream, address = cuda.create_stream(), x.data_ptr()
    torch.cuda.synchronize()
    with held(stream):
        hl.copy(x, out, stream=stream)
        x.data = torch.empty(3, device="cuda")
        assert torch.empty(SIZE, device="cuda").data_ptr() != address
    stream.synchronize()
    assert (out == 7).all() and out._version == 1


@pytest.mark.parametrize(
    "make",
    [torch.from_numpy, torch.from_dlpack, lambda array: hl.contiguous(torch.from_numpy(array))],
    ids=["from_numpy", "from_dlpack", "contiguous"],
)
def test_queued_work_keeps_the_memory_that_a_tensor_has_borrowed(make):
    x, out = make(np.full(SIZE, 7, np.float32)), np.zeros(SIZE, np.float32)
    with held(stream := CPU.create_stream()):
        hl.copy(x, out, stream=stream)
        x.share_memory_()
        _reusers = [make(np.full(SIZE, -1, np.float32)) for _ in range(8)]
    stream.synchronize()
    assert (out == 7).all()


def test_a_gpu_copy_that_fails_when_it_has_written_a_part_raises_the_version(cuda):
    y = torch.zeros(4, device="cuda")
    with pytest.raises(IndexError):
        hl.copy(torch.ones(2, device="cuda"), hl.select(y, np.array([0, 9])))
    assert y._version == 1
