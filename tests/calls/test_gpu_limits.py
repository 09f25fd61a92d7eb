"""Calls with torch's and CuPy's own streams and graphs."""

import numpy as np
import pytest

import hostline as hl

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_torch_current_stream(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x = torch.arange(1024.0, device="cuda", requires_grad=True) + 1
        out = torch.empty(1024, device="cuda")
        hl.call(lambda a: a[::-1], x, out=out)
        assert (out * 2).tolist() == list(range(2048, 0, -2))


@pytest.mark.parametrize("join", [True, False])
@pytest.mark.parametrize("size", [1024, 1 << 20])
def test_torch_graph(torch, join, size):
    x, mask = torch.zeros(size, device="cuda"), torch.zeros(size, device="cuda")
    x.add_(mask)
    graph, seen = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        task = hl.call(lambda a: a + 1, x, out=mask, join=join)
        hl.notify(lambda a: seen.append(a[0]), x[:1])
        if not join:
            task.join()
        x.add_(mask)
    for _ in range(5):
        graph.replay()
    hl.current_stream().synchronize()
    assert (task.runs, seen) == (5, [0, 1, 3, 7, 15])
    assert (x == 31).all()


def test_a_call_cannot_slip_out_of_a_torch_capture(torch):
    x = torch.zeros(1, device="cuda").add_(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        for arrays in ([np.zeros(1)], [x, np.zeros(1)]):
            with pytest.raises(ValueError, match="would run once now and not be captured"):
                hl.call(print, *arrays)


def test_cupy_stream_and_graph():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(8, "int32")
        hl.call(lambda a: a + 1, x, out=x)
        x += 1
        stream.begin_capture()
        hl.call(lambda a: a * 2, x, out=x)
        x += 1
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch(stream)
        assert x.get().tolist() == [23] * 8


def test_compiled_kernels_that_fill_the_queue_do_not_deadlock(run_script):
    def child():
        import torch

        x = torch.ones(1024, device="cuda")
        compiled = torch.compile(lambda t: t.sin() + 1)
        compiled(x)
        torch.cuda._sleep(400_000_000)
        task = hl.call(lambda a: a + 1, x, out=x, max_stall=1)
        for _ in range(5000):
            compiled(x)
        try:
            task.result(60)
        except hl.CallbackTimeout as error:
            assert "GIL" in str(error)
        else:
            assert (x == 2).all()

    run_script(
        child,
        timeout=200,
    )
