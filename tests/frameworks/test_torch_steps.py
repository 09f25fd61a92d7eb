"""Compiled steps that change from one to the next: `when`, selections, `"keep"` and `name`."""

import functools

import pytest

import hostline as hl
from support.call_tools import PATIENCE, explode
from support.torch_tools import add, compiled, no_recompiling, torch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(params=["cpu", "cuda"])
def kind(request):
    return request.param


@pytest.fixture
def prepare(kind):
    if kind == "cpu":
        return compiled
    return functools.partial(compiled, backend="inductor", mode="reduce-overhead")


def test_when_and_selections_follow_what_the_graph_computes(kind, prepare):
    def host(rows, amount):
        runs.append(hl.current_run())
        return rows + amount

    @prepare
    def step(x, live, count, amount):
        y, n = x * 2, count - 1
        rows = hl.select(y, live + 1, count=n)
        hl.call(host, rows, amount, out=rows, when=n > 0)
        hl.notify(lambda a: log.append(a.tolist()), hl.select(y, count=n), when=n == 1)
        return y + 1

    x, live = torch.arange(4.0, device=kind), torch.tensor([2, 0], device=kind)
    expected, runs, log = [[1, 3, 5, 7], [1, 3, 5, 17], [1, 13, 5, 17]], [], []
    for number, n in enumerate((2, 0, 1, 0, 2, 1)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            y = step(x, live, torch.tensor(n + 1, device=kind), 10 + number)
        assert y.tolist() == [it + number * (it > 10) for it in expected[n]]
    hl.current_stream(kind).synchronize(PATIENCE)
    assert (runs, log) == ([0, 1, 3, 4] if kind == "cuda" else [0] * 4, [[0], [0]])


def test_a_selection_made_outside_is_ordered_with_the_graph(kind, prepare):
    @prepare
    def step(rows):
        rows.array.mul_(2)
        hl.call(add, rows, out=rows)
        return rows.array + 100

    for n in (0, 1, 1, 1, 0):
        x, index = torch.ones(1, 2, device=kind), torch.tensor([n], device=kind)
        assert step(hl.select(x, index, axis=1)).tolist() == [[103 - n, 102 + n]]
        assert x.tolist() == [[3 - n, 2 + n]]


def test_a_count_that_is_a_python_number_is_each_step_s_own(kind, prepare):
    @prepare
    def step(x, n):
        y = x * 2
        hl.call(add, hl.select(y, count=n), out=hl.select(y, count=n))
        return y + 1

    x = torch.zeros(5, device=kind)
    for n in (1, 1, 1, 2, 3, 4, 5, 1):
        assert step(x, n).tolist() == [2] * n + [1] * (5 - n)


def test_a_kept_selection_stays_as_it_was_and_a_bad_one_is_refused():
    @compiled
    def step(x, count):
        hl.call(lambda a: kept.append(a), hl.select(x, count=count))
        return hl.select(x, count=1)

    x, kept = torch.ones(3), []
    assert step(x, torch.tensor(2)).shape == (1,)
    x.zero_()
    assert kept[0].tolist() == [1, 1]
    with pytest.raises(IndexError):
        step(x, torch.tensor(4))
    with pytest.raises(TypeError, match="count"):
        step(x, torch.tensor(1.5))


def test_a_named_failure_keeps_its_output(kind, prepare):
    @prepare
    def step(x, n):
        y = x * 2
        hl.call(
            lambda a: a + (n or explode()), x, out=y, on_error="keep", name="grammar", stream=stream
        )
        return y + 1

    x = torch.ones(1, device=kind)
    stream = hl.device("cpu").create_stream() if kind == "cpu" else None
    assert step(x, 5).item() == 7
    for _ in range(3):
        with no_recompiling():
            assert step(x, 0).item() == 3
        with pytest.raises(hl.CallbackError, match="grammar failed.*boom"):
            (stream or hl.current_stream(kind)).synchronize(PATIENCE)
