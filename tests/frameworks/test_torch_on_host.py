"""hostline.torch.OnHost, beside the same module run plainly."""

import copy
import os
import pickle
import threading

import pytest

import hostline as hl
from support.call_tools import PATIENCE
from support.torch_tools import compiled, graphed, replayed_graphs, torch

OnHost = pytest.importorskip("hostline.torch").OnHost
pytestmark = pytest.mark.usefixtures("fresh_compiler")
modules = pytest.importorskip("support.torch_modules")
close, nn = torch.testing.assert_close, torch.nn


@pytest.fixture(autouse=True)
def for_inference():
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        yield


def with_copy(module, **options):
    """A model whose second module is on the host, and the plain model."""
    model = nn.Sequential(nn.Linear(4, 4), module)
    plain = copy.deepcopy(model)
    model[1] = OnHost(model[1], **options)
    return model, plain


def mapped_linear(path):
    torch.save(nn.Linear(4, 4).state_dict(), path)
    (linear := nn.Linear(4, 4)).load_state_dict(torch.load(path, mmap=True), assign=True)
    return linear


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float8_e4m3fn", "complex64"])
def test_any_dtype_and_structure(device, dtype):
    def host(first, scale, *, rest):
        seen.extend([first.device.type, first.dtype, scale, rest["name"]])
        kept = first.clone()
        first.view(torch.uint8).zero_()
        return {"same": kept, "more": (rest["pair"][1].sum(), None)}

    def like(first, scale, *, rest):
        return {"same": first, "more": (torch.empty((), device="meta"), None)}

    x, seen = torch.tensor([[1.0, 0], [1, 1]]).to(getattr(torch, dtype)), []
    given, ones = x.to(device.kind).T, torch.ones(3, device=device.kind)
    result = OnHost(host, like=like)(given, 2.5, rest={"pair": (1, ones), "name": "x"})
    assert result["same"].device == given.device and result["more"][0].item() == 3
    assert result["same"].cpu().tolist() == given.cpu().tolist() == x.T.tolist()
    assert seen == ["cpu", x.dtype, 2.5, "x"] and result["more"][1] is None


def test_submit_does_not_wait(device):
    go = threading.Event()
    x = torch.ones(2, device=device.kind)
    pending = OnHost(lambda a: a + go.wait(PATIENCE)).submit(x)
    assert x.mul_(5).tolist() == [5, 5]
    go.set()
    assert pending.join(after=x).tolist() == [2, 2]
    with pytest.raises(ValueError, match="join"):
        pending.join()


def test_in_the_user_s_cuda_graph():
    (model, plain), x = with_copy(nn.Linear(4, 4)), torch.zeros(4, device="cuda")
    model.cuda()(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    for n in range(3):
        x.fill_(n)
        graph.replay()
        close(y.cpu(), plain(x.cpu()))


def test_compiled_with_sizes_that_change():
    def step(x):
        pending, other = model[1].submit(x), x.cos()
        return pending.join(after=other) + other + model(x)

    model, plain = with_copy(nn.Linear(4, 4))
    step = compiled(step)
    for rows in (5, 1, 3, 0):
        x = torch.randn(rows, 4)
        close(step(x), plain[1](x) + x.cos() + plain(x))


@pytest.mark.parametrize("isolated", [False, True])
def test_each_size_is_one_cuda_graph_in_bfloat16(isolated):
    @graphed
    def step(x):
        pending, other = on_host.submit(x * 2), x * 4
        return pending.join(after=other) + 0, other

    plain = nn.Linear(4, 4).bfloat16()
    on_host = OnHost(copy.deepcopy(plain), isolated=isolated)
    with replayed_graphs() as graphs:
        for rows in (3, 3, 3, 2, 2, 2):
            x = torch.randn(rows, 4).bfloat16()
            close(step(x.cuda())[0].cpu(), plain(x * 2))
    assert len(set(graphs)) == 2


def test_weights_stay_on_the_host_and_follow_dtype_and_mode():
    model, plain = with_copy(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
    model.to("cuda", torch.float64).eval(), plain.double().eval()
    assert [it.device.type for it in model.parameters()] == ["cuda"] * 2
    state = model[1].module.state_dict().values()
    assert {(it.device.type, it.dtype) for it in state} == {
        ("cpu", torch.float64),
        ("cpu", torch.int64),
    }
    x = torch.randn(2, 4, dtype=torch.float64)
    close(model(x.cuda()).cpu(), plain(x))


def test_a_tied_weight_stays_on_the_host():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    expected, model[1] = model(torch.ones(4)), OnHost(model[1])
    close(model.cuda()(torch.ones(4, device="cuda")).cpu(), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_loads_as_before(assign):
    model, _ = with_copy(nn.Linear(4, 4))
    other = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model.load_state_dict(state := other.state_dict(), assign=assign)
    close(model.state_dict(), state)
    close(model(torch.ones(4)), other(torch.ones(4)))
    state["1.extra"] = state.pop("1.bias")
    assert tuple(model.load_state_dict(state, strict=False)) == (["1.bias"], ["1.extra"])
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        model.load_state_dict({"1.weight": torch.ones(1)}, strict=False)


def test_copies_are_independent_and_mapped_weights_stay_mapped(tmp_path):
    model, plain = with_copy(mapped_linear(path := tmp_path / "weights.pt"))
    deep, pickled = copy.deepcopy(model.cuda().cpu()), pickle.loads(pickle.dumps(model))
    assert (
        modules.file_of(model[1].module.weight)
        == modules.file_of(deep[1].module.weight)
        == str(path)
    )
    model[1].module.weight.zero_()
    x = torch.ones(4)
    close([deep(x), pickled(x)], [plain(x)] * 2)
    close(copy.deepcopy(model)(x), plain[1].bias)


def test_an_isolated_module_shares_its_weights_and_follows_changes(device, tmp_path):
    def check(is_mapped):
        x = torch.ones(4, dtype=plain[0].weight.dtype)
        y, facts = on_host(x.to(device.kind))
        close(y.cpu(), plain(x))
        assert facts[0] != os.getpid() and facts[1:].tolist() == [on_host.training, is_mapped]

    module = modules.Reporter(nn.Linear(4, 4), mapped_linear(tmp_path / "weights.pt"))
    plain, facts = copy.deepcopy(nn.Sequential(*module)), torch.empty(3, dtype=torch.int64)
    on_host = OnHost(module, like=lambda x: (x, facts), isolated=True).to(device.kind)
    check(is_mapped=True)
    on_host.module[0].weight.add_(1), plain[0].weight.add_(1)
    check(is_mapped=True)
    plain[1].reset_parameters()
    on_host.load_state_dict(plain.state_dict())
    check(is_mapped=False)
    on_host.double().eval(), plain.double()
    check(is_mapped=False)


def test_weights_that_move_to_shared_memory_leave_no_copy_in_the_heap(run_script):
    def program():
        import re

        import torch

        from hostline.torch import OnHost

        def private_mib():
            with open("/proc/self/smaps") as lines:
                return sum(map(int, re.findall(r"^Anonymous: +(\d+)", lines.read(), re.M))) >> 10

        # What is allocated between the weights keeps the heap from shrinking by itself.
        pairs = [(torch.nn.Linear(512, 512), torch.ones(512, 512)) for _ in range(96)]
        module, before = torch.nn.Sequential(*(pair[0] for pair in pairs)), private_mib()
        with torch.no_grad():
            OnHost(module, like=lambda x: x, isolated=True)(torch.ones(512))
        assert private_mib() < before - 48

    # glibc reaches this threshold by itself in a program that has freed large blocks.
    run_script(program, env={"MALLOC_MMAP_THRESHOLD_": str(32 << 20)})


def test_an_isolated_module_follows_changes_that_nobody_announces(device, tmp_path, monkeypatch):
    module = nn.Sequential(mapped_linear(tmp_path / "weights.pt"), nn.Linear(4, 4), nn.LeakyReLU())
    on_host, x = OnHost(module, isolated=True), torch.randn(8, 4)
    changes = [
        lambda: module[0].weight.mul_(2),
        lambda: setattr(module[1], "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: setattr(module[1].bias, "data", torch.randn(4)),
        lambda: module.load_state_dict({"1.bias": torch.randn(4)}, strict=False, assign=True),
        lambda: setattr(module[2], "negative_slope", 0.5),
        lambda: module.append(nn.Tanh()),
        module.double,
    ]
    for change in changes:
        change()
        x = x.to(module[1].weight.dtype)
        close(on_host(x.to(device.kind)).cpu(), module(x))

    # A write to a shared weight needs no new copy of the module.
    monkeypatch.setattr(OnHost, "refresh", None)
    module[1].weight.add_(1)
    close(on_host(x.to(device.kind)).cpu(), module(x))


def test_two_isolated_modules_share_a_tensor(monkeypatch):
    norms, x = [nn.BatchNorm1d(4).eval() for _ in range(2)], torch.randn(8, 4)
    norms[1].running_mean = norms[0].running_mean
    on_hosts = [OnHost(norm, isolated=True) for norm in norms]
    monkeypatch.setattr(OnHost, "refresh", None)
    norms[0].running_mean.add_(3)
    for on_host, norm in zip(on_hosts, norms, strict=True):
        close(on_host(x), norm(x))


@pytest.mark.parametrize("run", [lambda it: it, compiled], ids=["eager", "compiled"])
def test_a_gradient_is_refused_when_it_is_asked_for(run):
    model, plain = with_copy(nn.Linear(4, 4))
    with torch.enable_grad():
        y = run(model)(torch.ones(4))
        close(y, plain(torch.ones(4)))
        with pytest.raises(RuntimeError, match="OnHost: the backward pass.*pure_callback"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("module", "got"),
    [
        (torch.sum, r"float32 of shape \(\)"),
        (torch.Tensor.double, "float64"),
        (lambda x: (x, x), r"\(2,\) and torch"),
        (lambda x: None, "no tensor"),
    ],
)
def test_a_like_that_disagrees_fails_and_leaves_the_stream_usable(device, module, got):
    x = torch.ones(2, device=device.kind)
    with pytest.raises(hl.CallbackError, match=f"OnHost.*returned.*{got}.*pass like="):
        OnHost(module)(x)
        hl.current_stream(device).synchronize(PATIENCE)
    assert OnHost(torch.neg, spin=False)(x).tolist() == [-1, -1]


def test_misuse():
    with pytest.raises(TypeError, match="module must be"):
        OnHost(3)
    with pytest.raises(TypeError, match="like must be a function"):
        OnHost(torch.neg, like=torch.ones(1))
    with pytest.raises(TypeError, match="no option 'out'"):
        OnHost(torch.neg, out=torch.ones(1))
    with pytest.raises(TypeError, match="pass like="):
        OnHost(torch.ones)(3)
