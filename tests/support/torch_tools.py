"""What the tests of torch.compile share. Importing it skips them where torch is missing."""

import contextlib
import ctypes
from unittest import mock

import pytest

import hostline as hl
from support.call_tools import PATIENCE, Tensor

torch = pytest.importorskip("torch")


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, backend=backend, fullgraph=True, **keywords)


def graphed(function, **keywords):
    return compiled(function, "inductor", mode="reduce-overhead", **keywords)


@contextlib.contextmanager
def replayed_graphs():
    """Gives a list of the CUDA graphs that torch replays in the block, with an id for each time."""
    replay, graphs = torch.cuda.CUDAGraph.replay, []

    def noted(graph):
        graphs.append(id(graph))
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", noted):
        yield graphs


def no_recompiling():
    return torch.compiler.set_stance("fail_on_recompile")


def add(a, amount=1):
    return a + amount


class Adder:
    def __init__(self, amount):
        self.amount = amount

    def add(self, a):
        return a + self.amount


def interleaved(x, log, stream):
    """Unused results, updates in place, and memory that a compiler would like to reuse."""
    y = x * 2
    first = hl.notify(lambda a: log.append(a.tolist()), y)
    y.add_(1)
    hl.call(lambda a: log.append(a), y)
    hl.call(lambda: log.append("bare"), stream=stream)
    hl.call(lambda a: log.append("unused") or a, x, out=torch.empty_like(x))
    hl.call(lambda a: a[::-1], y, out=y)
    hl.notify(lambda a: log.append(a.tolist()), x)
    x.add_(10)
    hl.call(add, x[:1], out=x[1:])
    hl.notify(lambda a, b: log.append((a.tolist(), b.item())), x, torch.tensor(7))
    return y * 3, first


def check_interleaved(step, device, steps):
    x = torch.zeros(2, device=device)
    stream = hl.device("cpu").create_stream() if device == "cpu" else None
    for n in range(steps):
        log = []
        x.copy_(torch.tensor([n, 2.0]))
        y, task = step(x, log, stream)
        hl.current_stream(device).synchronize(PATIENCE)
        assert (y.tolist(), x.tolist(), task) == ([15, 6 * n + 3], [n + 10, n + 11], None)
        kept = log.pop(1)
        assert device != "cpu" or kept.tolist() == [2 * n + 1, 5]
        assert log == [[2 * n, 4], "bare", "unused", [n, 2], ([n + 10, n + 11], 7)]


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.POINTER(Tensor), ctypes.c_int32] * 2)
def write_user_data(user_data, args, n_args, outs, n_outs):
    ctypes.c_float.from_address(outs[0].data + outs[0].byte_offset).value = user_data
    return 0
