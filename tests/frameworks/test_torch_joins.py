"""`join=False` and `Task.join` under torch.compile."""

import threading

import pytest

import hostline as hl
from support.call_tools import PATIENCE, explode
from support.torch_tools import add, compiled, graphed, no_recompiling, replayed_graphs, torch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_the_graph_goes_on_while_the_function_runs(backend):
    def slow(a, n):
        assert passed.wait(PATIENCE)
        return a * n

    @torch.library.custom_op("joins::meanwhile", mutates_args=())
    def meanwhile(x: torch.Tensor) -> torch.Tensor:
        passed.set()
        return x + 1

    def step(x, n):
        y, out = x * 2, torch.zeros_like(x)
        task = hl.call(slow, y, n, out=out, join=False)
        y.add_(100)
        other = meanwhile(y) + out
        task.join(after=other)
        return out, other

    meanwhile.register_fake(torch.empty_like)
    step, passed = compiled(step, backend), threading.Event()
    for n in (3, 4):
        passed.clear()
        assert [it.tolist() for it in step(torch.ones(2), n)] == [[2 * n] * 2, [103] * 2]


def partial_writes(x, flag, rows, stream):
    """Outputs that the join leaves partly as they are, and that the graph changes before it."""
    skipped, selected, kept = x + 1, x + 2, x + 3
    tasks = [
        hl.call(add, x, 10, out=skipped, when=flag, join=False, stream=stream),
        hl.call(add, x[:1], 20, out=hl.select(selected, rows), join=False, stream=stream),
        hl.call(explode, out=kept, on_error="keep", join=False, stream=stream),
    ]
    before = skipped.view(2, 1)[:, 0] + 0
    selected.mul_(2)
    kept.mul_(2)
    for task in reversed(tasks):
        task.join(stream, after=(before, selected))
    return torch.stack([before, skipped, selected, kept])


@pytest.mark.parametrize(("kind", "way"), [("cpu", "aot_eager"), ("cuda", "reduce-overhead")])
def test_only_what_eager_code_writes_is_written(kind, way):
    step = compiled(partial_writes) if kind == "cpu" else graphed(partial_writes)
    stream = hl.device("cpu").create_stream() if kind == "cpu" else None
    x = torch.zeros(2, device=kind)
    for n in (0, 1, 1, 0):
        flag, rows = torch.tensor(n, device=kind), torch.tensor([n], device=kind)
        expected = [[1, 1], [10 if n else 1] * 2, [4, 20] if n else [20, 4], [6, 6]]
        assert step(x, flag, rows, stream).tolist() == expected
        with pytest.raises(hl.CallbackError, match="boom"):
            (stream or hl.current_stream(kind)).synchronize(PATIENCE)


class First(torch.nn.Module):
    def forward(self, x, n):
        self.out = torch.empty_like(x)
        self.task = hl.call(add, x * 2, n, out=self.out, join=False)
        return x * 3


def test_a_task_passes_between_modules_in_one_cuda_graph():
    @graphed
    def step(x, n):
        hidden = first(x, n)
        first.task.join(after=hidden)
        return hidden + first.out

    first, x = First(), torch.ones(2, device="cuda")
    results = [step(x, 0).tolist()]
    with no_recompiling(), replayed_graphs() as graphs:
        results += [step(x, n).tolist() for n in range(1, 5)]
    assert results == [[5 + n] * 2 for n in range(5)] and len(set(graphs)) == 1
    with pytest.raises(ValueError, match="already been joined"):
        first.task.join()
    with pytest.raises(AttributeError, match="only join may be called"):
        first.task.result()


def test_kernels_that_could_be_fused_with_earlier_ones_stay_behind_the_call():
    def step(x):
        out = torch.empty_like(x)
        task = hl.call(add, x.sin(), out=out, join=False)
        other = x.cos()
        task.join(after=other)
        return out + other

    x = torch.zeros(2)
    run_and_get_code = pytest.importorskip("torch._inductor.utils").run_and_get_code
    result, (code,) = run_and_get_code(compiled(step, "inductor"), x)
    body = code[code.index("def call(") :]
    places = [body.index(it) for it in ("_sin_", "hostline.call", "_cos_", "hostline.join")]
    assert result.tolist() == [2, 2] and places == sorted(places)


def test_a_cuda_graph_that_must_end_before_the_join_leaves_the_call_out():
    @graphed
    def step(x, host):
        out = torch.empty_like(x)
        task = hl.call(add, x * 2, out=out, join=False)
        other = (host + 1).cuda() * x
        task.join(after=other)
        return out + other

    x = torch.ones(1, device="cuda")
    assert [step(x, torch.tensor([float(n)])).item() for n in range(4)] == [4, 5, 6, 7]


def returned(x):
    return hl.call(add, x, out=x, join=False)


def across_a_break(x):
    task = hl.call(add, x, out=x, join=False)
    torch._dynamo.graph_break()
    task.join()


def waited_for(x):
    task = hl.call(add, x, out=x, join=False)
    task.join()
    task.result()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (returned, "is not joined in the graph"),
        (across_a_break, "break"),
        (waited_for, "only join"),
    ],
)
def test_a_task_that_is_needed_outside_the_graph_is_a_real_one(step, message):
    x = torch.zeros(1)
    with pytest.raises(Exception, match=message):
        compiled(step)(x)
    torch.compiler.reset()
    if task := torch.compile(step, backend="aot_eager")(x):
        task.join()
    assert x.item() == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_task_that_is_never_joined_is_refused(fullgraph):
    def step(x):
        hl.call(add, x, out=x, join=False)
        return x + 1

    with pytest.raises(Exception, match=r"is not joined.*call task.join\(\)"):
        torch.compile(step, backend="aot_eager", fullgraph=fullgraph)(torch.zeros(1))


def test_misuse_and_a_failure():
    def step(x, fn, times, after):
        task = hl.call(fn, x, out=x, join=False)
        for _ in range(times):
            task.join(after=after)

    x = torch.zeros(1)
    with pytest.raises(Exception, match="already been joined"):
        compiled(step)(x, add, 2, None)
    with pytest.raises(Exception, match="after must be a tensor"):
        compiled(step)(x, add, 1, "x")
    torch.compiler.reset()
    with pytest.raises(hl.CallbackError, match="boom"):
        compiled(step)(x, explode, 1, None)
    x.zero_()
    compiled(step)(x, add, 1, None)
    assert x.item() == 1
