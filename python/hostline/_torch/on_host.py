"""A torch module that runs on the host, in the middle of a model that runs on a GPU."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hostline._entry import call
from hostline._isolated import Isolated
from hostline._torch import operators, queuing, weights
from hostline._torch.changes import Snapshot
from hostline._torch.host_module import HostModule, put_tensors, take_tensors
from hostline._torch.private import eager

_OPTIONS = ("max_stall", "name", "on_error", "spin", "stream")
# A refresh moves weights, which another module or another thread may be about to move too.
_refreshing = threading.Lock()


class OnHost(eager.ConvertibleModule):
    """Runs `module`, a module or a function, on the CPU, wherever the rest of the model is.

        layer.mlp.experts = hostline.torch.OnHost(layer.mlp.experts)

    Calling it queues `module` in the stream's order, as `hostline.call` does, and returns new
    tensors on the arguments' device. `module` gets CPU copies of the tensors, of any dtype, also
    inside tuples, lists and dicts. It works eagerly, in a CUDA graph and under `torch.compile`, and
    sizes may change from call to call. To let the GPU work meanwhile, use `submit`.

    `OnHost` must know the results' shapes and dtypes before `module` runs. By default it expects
    one result, with the shape and dtype of the first tensor argument. Otherwise pass `like`, a
    function that takes the same arguments as `module` and returns tensors that look like its
    results. Their values are not used, so they may be meta tensors.

    `call_options` are `max_stall`, `name`, `on_error`, `spin` and `stream`, as for `hostline.call`.

    **Weights** stay on the host through `.cuda()` and `.to("cuda")`, and follow a change of dtype.
    They keep their keys in `state_dict`, so a checkpoint loads as before. They are not among the
    parent's `parameters()`: reach them through `.module`. Memory-mapped weights stay mapped, even
    in a deep copy.

    **Gradients** are not computed: `module` runs under `torch.no_grad()`, and a backward pass
    through it raises. To train through a host function, use `pure_callback`.

    With **`isolated=True`** the module runs in a process of its own, which this process's GIL
    cannot delay. That process shares the weights, and has a copy of everything else. `to`, `train`,
    `eval` and `load_state_dict` update that copy at once. An eager call updates it if a parameter,
    a buffer, a child, a hook or an attribute has changed. Call `refresh` yourself in two cases: if
    only compiled code or a CUDA graph calls the module after the change, since they run none of
    its Python here; and after a change deep inside an attribute, such as to a NumPy array's values.
    """

    __module__ = "hostline.torch"

    def __init__(
        self,
        module: Callable[..., Any],
        *,
        like: Callable[..., Any] | None = None,
        isolated: bool = False,
        **call_options: Any,
    ) -> None:
        super().__init__()
        if not callable(module):
            raise TypeError(f"OnHost: module must be a module or a function, not {module!r:.80}")
        if like is not None and not callable(like):
            raise TypeError(
                f"OnHost: like must be a function of the arguments, not a {type(like).__name__}; "
                "write like=lambda x: torch.empty(shape, dtype=dtype, device='meta')"
            )
        if unknown := sorted(call_options.keys() - _OPTIONS):
            raise TypeError(
                f"OnHost: there is no option {unknown[0]!r}; the options are {_OPTIONS}"
            )
        if isinstance(module, torch.nn.Module):
            _untie_from_other_modules(module)
            self.training = module.cpu().training
        name = f"OnHost({getattr(module, '__name__', type(module).__name__)})"
        self._options = {"name": name, **call_options}
        self._like = like
        self._is_isolated = isolated
        # A plain object holds the module, which hides it from the parent's `parameters()`.
        self._host = HostModule(module)
        self.register_load_state_dict_pre_hook(_load_weights)
        self._start()

    @property
    def module(self) -> Any:
        """The module or function that runs on the host."""
        return self._host.module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the module's results. On a GPU, the stream waits but the caller does not."""
        return self._queue(args, kwargs, join=True)._results()

    def submit(self, *args: Any, **kwargs: Any) -> "Submitted":
        """Starts the module without making the stream wait for it.

        Call `join` on the returned `Submitted` to get the module's results:

            routed = experts.submit(hidden, index, weights)
            shared = shared_expert(hidden)  # runs on the GPU meanwhile
            return routed.join(after=shared) + shared
        """
        return self._queue(args, kwargs, join=False)

    def refresh(self) -> None:
        """Sends the module as it is now to the isolated process, if there is one."""
        if self._is_isolated:
            _finish_queued_calls()
            with _refreshing:
                self._function.adopt(self._shared.share(self.module), torch.get_num_threads())
                self._sent = Snapshot(self.module, self._shared.unshared)

    def _refresh_if_changed(self) -> None:
        if self._sent.is_current():
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "OnHost: the module has changed, and its process cannot be updated during a "
                "capture; call refresh() before the capture"
            )
        self.refresh()

    def _start(self) -> None:
        self._shared = weights.SharedWeights()
        self._function: Any = Isolated(HostModule) if self._is_isolated else self._host
        self.refresh()

    def _queue(self, args: Any, kwargs: Any, join: bool) -> "Submitted":
        if self._is_isolated and not torch.compiler.is_compiling():
            self._refresh_if_changed()
        tensors: list[Any] = []
        likes: list[Any] = []
        structure = take_tensors((args, kwargs), tensors)
        if self._like is not None:
            results = take_tensors(self._like(*args, **kwargs), likes)
        else:
            results = take_tensors(tensors[0] if tensors else None, likes)
        if not likes:
            queuing.refuse_tracers()  # The arguments may be proxies of torch.fx.
            raise TypeError(
                "OnHost: the results' shapes and dtypes cannot be inferred from the arguments; "
                "pass like=, a function that gives tensors like the results"
            )
        devices = [it.device for it in tensors or likes if not (it.is_cpu or it.is_meta)]
        device = devices[0] if devices else "cpu"
        out = tuple([torch.empty(it.shape, dtype=it.dtype, device=device) for it in likes])
        options = {"out": out, "in_place": True, "join": join, **self._options}
        task = call(self._function, structure, *tensors, **options)
        differentiable = [it for it in tensors if it.requires_grad and torch.is_grad_enabled()]
        return Submitted(None if join else task, results, out, differentiable)

    def _convert(self, convert: Callable[[Any], Any]) -> None:
        def on_host(tensor: Any) -> Any:
            # An empty tensor shows where `convert` would move this one, and to which dtype.
            sample = convert(tensor.new_empty(0))
            return convert(tensor) if sample.is_cpu else tensor.to(sample.dtype)

        if isinstance(self.module, torch.nn.Module):
            _finish_queued_calls()
            eager.convert_tensors(self.module, on_host)
            self.refresh()

    def train(self, mode: bool = True) -> "OnHost":
        """Sets the mode of the module on the host too."""
        super().train(mode)
        module = self.module
        if isinstance(module, torch.nn.Module) and any(
            m.training != mode for m in module.modules()
        ):
            _finish_queued_calls()
            module.train(mode)
            self.refresh()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state of the module on the host, under the keys that it had before it was wrapped."""
        owner: Any = self.module if isinstance(self.module, torch.nn.Module) else super()
        return owner.state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        """Shows the module on the host when the model is printed."""
        return repr(self.module) + ", isolated=True" * self._is_isolated

    def __getstate__(self) -> dict[str, Any]:
        # A copy starts a process of its own.
        return {**super().__getstate__(), "_function": None, "_shared": None, "_sent": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnHost":
        weights.map_again(self.module, memo)
        new = memo[id(self)] = object.__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new


class Submitted:
    """A run of an `OnHost` module that has been started. `OnHost.submit` returns it."""

    __module__ = "hostline.torch"

    def __init__(self, task: Any, structure: Any, outs: Any, differentiable: Any) -> None:
        self._task = task
        self._structure = structure
        self._tensors = outs, differentiable

    def join(self, after: Any = None) -> Any:
        """Makes the stream wait for the module, and returns its results. Call it only once.

        `after` is a tensor or several. In compiled code, the kernels that make them are launched
        before the wait, so that they overlap the module. Eager code is already in order.
        """
        self._task.join(after=after)
        return self._results()

    def _results(self) -> Any:
        # This object may be left in an attribute, where it must not keep a graph's tensors alive.
        (outs, differentiable), self._tensors = self._tensors, ((), ())
        if differentiable:
            outs = [_NoGradient.apply(out, *differentiable) for out in outs]
        return put_tensors(self._structure, iter(outs))


def _finish_queued_calls() -> None:
    """No stream orders a change to host weights, so the calls that use them must end first."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _untie_from_other_modules(module: Any) -> None:
    """Gives the module its own `Parameter` objects, on the same memory.

    `cuda()` changes a parameter in place. So it would move a weight that is tied to another
    module's, as an embedding's often is to the output layer's.
    """
    copies = {id(it): copy.copy(it) for it in module.parameters()}
    for child in module.modules():
        for name, parameter in list(child.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(child, name, copies[id(parameter)])


def _load_weights(
    on_host: OnHost,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """A pre-hook of `load_state_dict`, which hands the keys under `prefix` to the hidden module."""
    if not isinstance(module := on_host.module, torch.nn.Module):
        return
    own = {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
    assign = metadata.get("assign_to_params_buffers", False)
    _finish_queued_calls()
    try:
        report = module.load_state_dict(own, strict=False, assign=assign)
        missing += [prefix + key for key in report.missing_keys]
        unexpected += [prefix + key for key in report.unexpected_keys]
    except RuntimeError as error:
        errors.append(f"under {prefix!r}: {error}")
    eager.convert_tensors(module, lambda tensor: tensor.cpu() if tensor.is_cuda else tensor)
    on_host.refresh()


def _raise_no_gradient(cotangent: Any, inputs: Sequence[Any]) -> list[Any]:
    raise RuntimeError(
        "OnHost: the backward pass has reached a module that runs without gradients; detach its "
        "arguments, or use hostline.torch.pure_callback with a vjp"
    )


# A compiler traces the backward pass whether or not it will run, so only an operator may raise.
_refuse_gradient = operators.define(
    "refuse_gradient",
    "(Tensor cotangent, Tensor[] inputs) -> Tensor[]",
    _raise_no_gradient,
    lambda cotangent, inputs: [torch.empty_like(it) for it in inputs],
    operators.BETWEEN_GRAPHS,
)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Makes a backward pass through a result raise. It would otherwise skip the module silently."""

    @staticmethod
    def forward(ctx: Any, result: Any, *inputs: Any) -> Any:
        ctx.save_for_backward(*inputs)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        return None, *_refuse_gradient(cotangent, list(ctx.saved_tensors))
