"""torch's other tracers must record hostline's work, or refuse it. None may leave it out."""

import numpy as np
import pytest

import hostline as hl
from support.torch_tools import add, torch

make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
hostline_torch = pytest.importorskip("hostline.torch")
pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_fake_mode(layer, x):
    with torch._subclasses.FakeTensorMode() as mode:
        layer(mode.from_tensor(x))


TRACERS = {
    "make_fx": lambda layer, x: make_fx(layer)(x),
    "make_fx, before dispatch": lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
    "jit": lambda layer, x: torch.jit._trace.trace(layer, x, check_trace=False),
    "symbolic": lambda layer, x: torch.fx.symbolic_trace(layer),
    "export": lambda layer, x: torch.export.export(layer, (x,)),
    "strict export": lambda layer, x: torch.export.export(layer, (x,), strict=True),
    "fake": in_fake_mode,
    "functionalize": lambda layer, x: torch.func.functionalize(layer)(x),
    "vmap": lambda layer, x: torch.vmap(layer)(x),
}
RECORDERS = list(TRACERS)[:3]


def into_new(work):
    def function(x):
        work(x, out := torch.zeros_like(x))
        return out

    return function


WORK = {
    "call": into_new(lambda x, out: hl.call(add, x, out=out)),
    "notify": into_new(lambda x, out: hl.notify(add, x)),
    "copy": into_new(hl.copy),
    "fill": into_new(lambda x, out: hl.fill(out, 1)),
    "transpose": lambda x: hl.transpose(x),
    "OnHost": hostline_torch.OnHost(torch.neg),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("tracer", TRACERS)
def test_work_that_a_tracer_cannot_see_is_refused_by_name(tracer, work):
    names = "torch.fx|torch.jit|torch.export|fake tensor|functionalize|vmap|nanobind|nb_func"
    with pytest.raises(Exception, match=names):
        TRACERS[tracer](Layer(WORK[work]), torch.ones(2, 2))
    WORK[work](torch.ones(2, 2))
    hl.current_stream().synchronize()


@pytest.mark.parametrize("tracer", RECORDERS)
def test_work_on_a_gpu_and_work_with_no_tensor_are_refused_too(tracer):
    for function in (WORK["copy"], lambda x: (hl.notify(print), x + 1)[1]):
        with pytest.raises(TypeError, match="is tracing this code"):
            TRACERS[tracer](Layer(function), torch.ones(2, device="cuda"))


@torch.library.custom_op("tracers::add", mutates_args=())
def in_an_operator(x: torch.Tensor) -> torch.Tensor:
    return WORK["call"](x)


def as_a_pure_callback(x):
    return hostline_torch.pure_callback(np.add, x, x, np.float32(1))


class InAFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return WORK["call"](x)


@pytest.mark.parametrize(
    ("tracer", "function"),
    [(tracer, in_an_operator) for tracer in RECORDERS]
    + [(tracer, as_a_pure_callback) for tracer in RECORDERS[:2]]
    + [("jit", InAFunction.apply)],
)
def test_operators_are_recorded(device, tracer, function):
    graph = TRACERS[tracer](Layer(function), torch.ones(2, device=device.kind))
    assert graph(torch.full((2,), 3.0, device=device.kind)).tolist() == [4, 4]


@pytest.mark.parametrize("tracer", ["jit", "symbolic", "export", "strict export"])
def test_a_pure_callback_is_refused_where_it_cannot_be_recorded(tracer):
    with pytest.raises(Exception, match="torch.(jit.trace|fx|export) cannot"):
        TRACERS[tracer](Layer(as_a_pure_callback), torch.ones(2))
