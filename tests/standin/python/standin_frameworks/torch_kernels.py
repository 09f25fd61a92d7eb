"""Gives each of torch's CUDA operators the body of its CPU operator, as a kernel of the stand-in.

An operator first runs on CPU tensors of the same layouts, to learn those of its results. torch's
allocator then makes the results, and the real work is queued on the current stream, where a capture
records it. Like a kernel, it holds addresses only, so memory that is reused too early shows.
"""

import atexit
import ctypes
import functools
import itertools
import traceback
import warnings
from numbers import Number
from typing import NamedTuple

import torch
from torch._C._dynamo import eval_frame

from . import library

driver = library("libcuda.so.1")
driver_with_gil = ctypes.PyDLL(driver._name)

# These launch no kernel.
UNTOUCHED = {"_local_scalar_dense", "_efficientzerotensor", "is_set_to", "record_stream", "set_"}
UNTOUCHED |= {"empty", "empty_strided", "resize_", "_fused_sdp_choice"}

_queued = {}
_keys = itertools.count()


class Layout(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: torch.dtype
    address: int
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, t):
        return cls(tuple(t.shape), t.stride(), t.dtype, t.data_ptr(), t.is_conj(), t.is_neg())

    @property
    def nbytes(self):
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def over(self, storage):
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        tensor.set_(storage, 0, self.shape, self.strides)
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor

    def in_place(self):
        """A CPU tensor at the same address, which only a running kernel may touch."""
        where = (self.address, torch.device("cpu"), self.nbytes)
        return self.over(torch._C._construct_storage_from_data_pointer(*where))

    def filled_with(self, byte):
        return self.over(torch.UntypedStorage(self.nbytes, device="cpu").fill_(byte))


def _map(function, kind, value):
    """Applies the function to each value of a kind, inside lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {name: _map(function, kind, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(function, kind, item) for item in value)
    return value


def _all(kind, value):
    found = []
    _map(found.append, kind, value)
    return found


def _call(op, arguments):
    return op(*arguments[0], **arguments[1])


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t)
def _run(key):
    op, arguments, results, is_captured = _queued[key]
    if not is_captured:
        del _queued[key]
    try:
        values = _all(torch.Tensor, _call(op, _map(Layout.in_place, Layout, arguments)))
        for index, result in results.items():
            result.in_place().copy_(values[index])
    except Exception:
        traceback.print_exc()
        return False
    return True


def launch(name, op, device, arguments, results=None, keeps_gil=False):
    """Queues a call of `op` on CPU tensors, with `arguments` as a pair of a tuple and a dict.

    `results` says, by their places among the tensors that it returns, where to copy those.
    """
    results = results or {}
    arguments = _map(lambda t: Layout.of(t) if t.is_cuda else t.clone(), torch.Tensor, arguments)
    used = [layout for layout in (*_all(Layout, arguments), *results.values()) if layout.nbytes]
    ranges = [number for layout in used for number in (layout.address, layout.nbytes)]
    with torch.cuda.device(device):
        key = next(_keys)
        _queued[key] = (op, arguments, results, torch.cuda.is_current_stream_capturing())
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
        words = (ctypes.c_size_t * len(ranges))(*ranges)
        size = ctypes.c_size_t
        torch.cuda.set_device(device)  # A new thread has no context yet.
        name = name.encode()
        queue = (driver_with_gil if keeps_gil else driver).standin_launch_python
        error = queue(name, _run, size(key), words, size(len(used)), stream)
    torch.cuda.check_error(error)


def _needs_values(op, args):
    """Whether the shape of a result depends on values. On a GPU too, these wait for the stream."""
    if op.overloadpacket is torch.ops.aten.index:
        return any(it.dtype in (torch.bool, torch.uint8) for it in _all(torch.Tensor, args[1]))
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags})


def _rehearse(op, arguments, tensors):
    """Runs the operator on the CPU. Returns its result, and the tensors that it was given."""
    if "generator" in (argument.name for argument in op._schema.arguments[len(arguments[0]) :]):
        arguments = (arguments[0], arguments[1] | {"generator": torch.Generator()})

    def attempt(make):
        copies = {id(it): make(it) if it.is_cuda else it.clone() for it in tensors}
        return _call(op, _map(lambda it: copies[id(it)], torch.Tensor, arguments)), copies

    if _needs_values(op, arguments[0]):
        return attempt(torch.Tensor.cpu)
    try:
        return attempt(lambda it: Layout.of(it).filled_with(0))
    except RuntimeError:  # Zero is a good index, but a bad divisor or probability.
        return attempt(lambda it: Layout.of(it).filled_with(1))


def _restore_tensors(op, args):
    """torch turns the 1 of `x & 1` into a tensor, and then back into a number for Python."""
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    for argument, value in zip(op._schema.arguments, args, strict=False):
        if str(argument.type) == "Tensor" and isinstance(value, Number) and not takes_numbers:
            dtype = torch.result_type(_all(torch.Tensor, args)[-1], value)
            yield torch.tensor(value, dtype=dtype, device="cpu")
        else:
            yield value


def _emulate(op, args, kwargs):
    args = tuple(_restore_tensors(op, args))
    tensors = _all(torch.Tensor, (args, kwargs))
    devices = [it.device for it in tensors if it.is_cuda] or [kwargs["device"]]
    device = torch.device("cuda", torch.cuda._utils._get_device_index(devices[0], optional=True))
    if any(it.device != device and (it.is_cuda or it.dim()) for it in tensors) and not any(
        word in op.name() for word in ("index", "copy_")
    ):
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device")
    arguments = _map(lambda _: torch.device("cpu"), torch.device, (args, kwargs))
    arguments = _map(lambda _: None, torch.Generator, arguments)
    rehearsed, copies = _rehearse(op, arguments, tensors)

    originals = {id(copies[id(it)]): it for it in tensors}
    results, made = {}, {}
    for index, value in enumerate(_all(torch.Tensor, rehearsed)):
        if (tensor := originals.get(id(value))) is None:
            layout = (value.shape, value.stride())
            tensor = torch.empty_strided(*layout, dtype=value.dtype, device=device)
            results[index] = Layout.of(tensor)
        elif tensor.shape != value.shape:  # An `out` that has been resized.
            tensor.resize_(value.shape).as_strided_(value.shape, value.stride())
        made[id(value)] = tensor

    launch(op.name(), op, device, arguments, results)
    return _map(lambda value: made[id(value)], torch.Tensor, rehearsed)


@functools.cache
def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _is_plain_copy(to, source, *_):
    """Whether torch does it with `cudaMemcpyAsync`, perhaps after other copies on the GPU."""
    if not (isinstance(source, torch.Tensor) and to.is_cuda and source.is_cuda):
        return True
    first, second = (Layout.of(it)._replace(address=0, strides=()) for it in (to, source))
    return first == second and to.is_contiguous() and source.is_contiguous()


def _kernel(name, *args, **kwargs):
    op = _operator(name)
    with torch._C.DisableTorchFunction():
        if name == "copy_" and _is_plain_copy(*args):
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if name == "_foreach_copy_":  # Its tensors may be on any devices.
            for to, source in zip(*args[:2], strict=True):
                to.copy_(source, *args[2:])
            return None
        return _emulate(op, args, kwargs)


def _launches_kernels(name):
    if name.partition(".")[0] in UNTOUCHED:
        return False
    schema = torch._C._get_schema(*f"aten::{name}".partition(".")[::2])
    is_view = any(it.alias_info and not it.alias_info.is_write for it in schema.arguments)
    on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", "CPU")
    return on_cpu and not is_view


@functools.cache
def install():
    # torch.compile must not trace into a kernel, or into what that calls.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    on_cuda = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in on_cuda if name.startswith("aten::")]
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being overridden.
        for name in ("copy_", *filter(_launches_kernels, names)):
            kernels.impl(name, functools.partial(_kernel, name), "CUDA")
    # These libraries have operators of their own, with no counterpart on the CPU.
    torch.backends.cudnn.enabled = False
    for attention in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)
    atexit.register(driver.standin_end_python)
    return kernels  # The cache keeps it, and so the kernels.
