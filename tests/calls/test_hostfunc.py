"""`@hl.hostfunc`, and the form of `launch_hostfunc` that has `low_latency`."""

import gc
import inspect
import time

import pytest

import hostline as hl
from support.call_tools import explode


class Decoder:
    def __init__(self):
        self.seen = []

    @hl.hostfunc
    def advance(self, *args, **keywords):
        """Notes its arguments."""
        self.seen.append((args, keywords))


def test_a_decorated_method_is_captured_with_its_arguments_untouched():
    torch = pytest.importorskip("torch")
    decoder, x = Decoder(), torch.ones(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert decoder.advance(x, stream=1, out=2, name=3) is None
    gc.collect()
    assert decoder.seen == []
    graph.replay(), graph.replay()
    torch.cuda.synchronize()
    assert len(decoder.seen) == 2
    assert all(it[0][0] is x and it[1] == {"stream": 1, "out": 2, "name": 3} for it in decoder.seen)


def test_it_compiles_whole():
    torch = pytest.importorskip("torch")
    seen = []

    @hl.hostfunc(name="note")
    def note(word):
        seen.append(word)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        note("step")
        return x + 1

    step(step(torch.ones(1)))
    hl.device().synchronize()
    assert seen == ["step"] * 2


def test_it_keeps_the_functions_name_and_passes_on_its_options():
    assert Decoder.advance.__qualname__ == "Decoder.advance"
    assert inspect.getdoc(Decoder.advance) == "Notes its arguments."
    device = hl.device()
    with pytest.raises(hl.CallbackError, match="host function explode failed.*boom"):
        hl.hostfunc(explode)(), device.synchronize()
    with pytest.raises(hl.CallbackTimeout, match="host function nap failed"):
        hl.hostfunc(max_stall=0.05, name="nap", spin=False)(time.sleep)(0.5), device.synchronize()
    with pytest.raises(TypeError, match="hostfunc: fn must be a callable"):
        hl.hostfunc(30)


@pytest.mark.parametrize("low_latency", [False, True])
def test_launch_hostfunc_takes_low_latency_before_the_function(stream, low_latency):
    seen = []
    assert hl.launch_hostfunc(stream, True, low_latency, seen.append, True) is None
    stream.synchronize()
    assert seen == [True]
    with pytest.raises(TypeError, match="fn must be a callable"):
        hl.launch_hostfunc(stream, True, low_latency)
