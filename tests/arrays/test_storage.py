"""hostline holds an array's memory, whatever its owner does, and tells autograd of writes."""

import contextlib
import mmap

import numpy as np
import pytest

import hostline as hl
from support.call_tools import explode, held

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


KINDS = {
    "plain": lambda: torch.ones(SIZE),
    "borrowed": lambda: torch.from_numpy(np.ones(SIZE, np.float32)),
    "shared": lambda: torch.ones(SIZE).share_memory_(),
    "pinned": lambda: torch.ones(SIZE).pin_memory(),
    "on a GPU": lambda: torch.ones(SIZE, device="cuda"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_is_as_it_was_once_its_work_is_done(kind, cuda):
    def traits(x):
        storage = x.untyped_storage()
        try:
            clones = x.sum() == x._lazy_clone().sum()
        except RuntimeError:
            clones = False
        return clones, x.is_shared(), x.is_pinned(), storage.resizable()

    x, stream = KINDS[kind](), cuda.create_stream()
    view = hl.asview(x)
    hl.call(len, x, stream=stream).result()
    assert (x.is_shared(), x.is_pinned()) == traits(KINDS[kind]())[1:3]
    del view
    assert traits(x) == traits(KINDS[kind]())


def test_a_lazy_clone_that_is_made_under_a_view_owns_the_memory_afterwards():
    x = torch.full((SIZE,), 7.0)
    view, twin = hl.asview(x), x._lazy_clone()
    del view, x
    _reusers = [torch.zeros(SIZE) for _ in range(8)]
    assert hl.call(np.sum, twin).result() == 7 * SIZE
    assert twin.resize_(2 * SIZE)[0] == 7


def test_a_shared_tensor_cannot_be_resized_under_queued_work():
    x = torch.zeros(SIZE).share_memory_()
    with held(stream := CPU.create_stream()):
        hl.copy(torch.ones(SIZE), x, stream=stream)
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(0)
    stream.synchronize()
    assert x.all()


@pytest.mark.parametrize("way", ["stream", "queue", "join"])
@pytest.mark.parametrize(("kind", "change"), [("on a GPU", "freed"), ("pinned", "share_memory_")])
def test_a_queued_write_never_lands_in_the_tensor_that_comes_next(kind, change, way, cuda):
    x, zeros = KINDS[kind](), torch.zeros(SIZE, device="cuda")
    stream, gate, address = cuda.create_stream(), cuda.create_semaphore(), x.data_ptr()
    torch.cuda.synchronize()
    if way == "queue":
        cuda.queue_copy(zeros, x, wait=(gate, 1))
    elif way == "join":
        task = hl.call(np.zeros, SIZE, np.float32, out=x, stream=stream, join=False)
    else:
        stream.wait(gate, 1)
        hl.copy(zeros, x, stream=stream)
    CHANGES[change](x)
    options = {"device": "cuda"} if kind == "on a GPU" else {"pin_memory": True}
    assert torch.empty(SIZE, **options).data_ptr() != address
    gate.signal(1)
    if way == "join":
        task.join()
    cuda.synchronize()


def test_a_gpu_tensors_old_memory_is_freed_after_its_last_view(cuda):
    x = torch.ones(SIZE, device="cuda")
    views, before = [hl.asview(x), hl.asview(x[1:])], torch.cuda.memory_allocated()
    x.untyped_storage().resize_(0)
    views.pop()
    assert torch.cuda.memory_allocated() == before
    views.pop()
    assert torch.cuda.memory_allocated() == before - 4 * SIZE


@pytest.mark.parametrize("name", ["int1", "int4", "int7", "uint2", "uint4"])
def test_integers_that_do_not_fill_a_byte_are_refused(name):
    x = torch.zeros(2, dtype=torch.uint8)
    with pytest.raises(TypeError, match=name):
        hl.fill(x.view(getattr(torch, name)), 100)
    assert not x.any()


@pytest.mark.parametrize("is_known", [True, False])
def test_only_a_known_torch_has_its_private_layout_used(run_script, is_known):
    def program(is_known):
        if not is_known:
            torch.__version__ = "2.99.0"
        with torch.inference_mode(), torch.device("meta"):
            hl.asview(torch.zeros(1, device="cpu"))
        x, y = torch.ones(3), torch.zeros(3)
        view = hl.asview(x)
        hl.copy(view, y)
        assert y.all() and y._version == 1
        # The public way to keep the memory is to forbid resizing.
        assert x.untyped_storage().resizable() == is_known

    run_script(program, is_known)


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
