"""Any framework, type, subclass and view gives NumPy's answer, or a refusal that names why."""

import array
import ctypes
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import hostline as hl
from support.samples import ALL_TYPES, NUMPY_TYPES, assert_same, noise, on

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
cupy = pytest.importorskip("cupy")

pytestmark = pytest.mark.filterwarnings("ignore")


class Wrapper(torch.Tensor):
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), storage_offset=2)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class Plain(torch.Tensor):
    pass


def as_tensor(values):
    """The same strides where torch has them, and `values` may be bfloat16 or fp8."""
    if not hasattr(torch, values.dtype.name):
        return values
    if any(stride < 0 for stride in values.strides):
        values = values.copy()
    if values.dtype.kind in "biuc":
        return torch.from_numpy(values)
    bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
    return bits.view(getattr(torch, values.dtype.name))


def on_tensor(change):
    def make(values):
        tensor = as_tensor(values)
        try:
            return change(tensor) if isinstance(tensor, torch.Tensor) else tensor
        except (RuntimeError, TypeError):  # torch has no such thing for this type.
            return tensor

    return make


def as_jax(values):
    with jax.enable_x64(True):
        return jax.device_put(values, jax.devices("cpu")[0])


def unaligned(values):
    copy = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), offset=1)
    copy[...] = values
    return copy


def as_buffer(values):
    if values.ndim == 1 and values.dtype.kind in "iu":
        return array.array(values.dtype.char, values.tolist())
    return memoryview(values) if values.dtype.isbuiltin == 1 else values


class Exporter:
    def __init__(self, values):
        self.__dlpack__ = hl.asview(values).__dlpack__


class LegacyExporter:
    def __init__(self, values):
        self.values = np.array(values)

    def __dlpack__(self, stream=None):
        return hl.asview(self.values).__dlpack__()


class CuPySubclass(cupy.ndarray):
    pass


def as_ctypes(values):
    has_type = values.dtype.name in NUMPY_TYPES and values.dtype.char not in "eFD" and values.size
    return np.ctypeslib.as_ctypes(np.array(values, order="C")) if has_type else values


def as_memmap(values):
    with tempfile.TemporaryFile() as file:
        pages = np.memmap(file, np.uint8, "w+", shape=values.nbytes + 1)
    mapped = pages[: values.nbytes].view(values.dtype).reshape(values.shape)
    mapped[...] = values
    return mapped


def swapped(values):
    return values.astype(values.dtype.newbyteorder()) if values.dtype.isbuiltin == 1 else values


def span(values):
    """The bytes from the lowest element to the highest, and the offset of the first element."""
    if values.size == 0:
        return np.zeros(16, np.uint8), 0
    low, high = np.lib.array_utils.byte_bounds(values)
    return np.frombuffer(ctypes.string_at(low, high - low), np.uint8), values.ctypes.data - low


def as_cupy(values):
    if values.dtype.name not in NUMPY_TYPES:
        return on("cuda", values)
    data, offset = span(values)
    return cupy.ndarray(
        values.shape, values.dtype, cupy.asarray(data).data + offset, values.strides
    )


def as_cupy_subclass(values):
    x = as_cupy(values)
    return x.view(type=CuPySubclass) if isinstance(x, cupy.ndarray) else x


def as_interface(values):
    if values.dtype.name not in NUMPY_TYPES:
        return on("cuda", values)
    data, offset = span(values)
    memory = on("cuda", data)
    interface = {"version": 3, "shape": values.shape, "strides": values.strides}
    interface |= {"typestr": values.dtype.str, "data": (memory.address + offset, False)}
    return SimpleNamespace(__cuda_array_interface__=interface, memory=memory)


def moved(move):
    """The same view of a storage that has been moved whole, which takes none of torch's kernels."""

    def change(x):
        storage = move(torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()))
        empty = torch.empty(0, dtype=x.dtype, device=storage.device)
        return empty.set_(storage.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    return on_tensor(change)


# Each makes something that means the given values, and says what refusing it must name.
KINDS = {
    "NumPy": (lambda values: values, None),
    "Fortran": (lambda values: np.array(values, order="F"), None),
    "unaligned": (unaligned, None),
    "recarray": (lambda values: values.view(np.recarray), None),
    "matrix": (lambda values: np.matrix(values) if values.ndim == 2 else values, None),
    "memmap": (as_memmap, None),
    "empty mask": (lambda values: np.ma.array(values, mask=False), None),
    "mask": (lambda values: np.ma.array(values, mask=True), "mask"),
    "swapped": (swapped, "byte order"),
    "buffer": (as_buffer, None),
    "ctypes": (as_ctypes, None),
    "DLPack": (Exporter, None),
    "legacy DLPack": (LegacyExporter, None),
    "view": (hl.asview, None),
    "GPU view": (lambda values: on("cuda", values.T).transpose(), None),
    "interface": (as_interface, None),
    "JAX": (as_jax, None),
    "CuPy": (as_cupy, None),
    "CuPy subclass": (as_cupy_subclass, None),
    "torch": (as_tensor, None),
    "GPU tensor": (moved(torch.Tensor.cuda), None),
    "pinned": (moved(torch.Tensor.pin_memory), None),
    "parameter": (on_tensor(torch.nn.Parameter), None),
    "subclass": (on_tensor(lambda x: x.as_subclass(Plain)), None),
    "lazy clone": (on_tensor(lambda x: x.clone()._lazy_clone()), None),
    "shared": (on_tensor(lambda x: x.clone().share_memory_()), None),
    "inference": (on_tensor(torch.inference_mode()(torch.clone)), None),
    "conjugate": (on_tensor(lambda x: x.conj().resolve_conj().conj()), "conjugate"),
    "negative": (on_tensor(lambda x: torch._neg_view(-x)), "negative"),
    "sparse": (on_tensor(lambda x: x.to_sparse()), "sparse"),
    "wrapper": (on_tensor(Wrapper), "wrapper"),
}


@st.composite
def views(draw):
    base = noise(
        draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0)),
        draw(st.sampled_from(ALL_TYPES)),
    )
    key = draw(arrays.basic_indices(base.shape, allow_newaxis=True))
    key = key if isinstance(key, tuple) else (key,)
    values = base[key if ... in key else (*key, ...)]
    values = values.transpose(draw(st.permutations(range(values.ndim))))
    return np.broadcast_to(values, (2, *values.shape)) if draw(st.booleans()) else values


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(views())
def test_any_array_gives_numpys_answer_or_a_named_refusal(kind, values):
    make, refusal = KINDS[kind]
    x = make(values)
    try:
        seen = hl.call(np.copy, x).result()
    except (BufferError, TypeError) as error:
        assert refusal is not None and refusal in str(error)
        return
    assert_same(seen, values)

    view, result = hl.asview(x), hl.transpose(x)
    assert_same(result, values.T)
    classes = [
        it for it in (np.ndarray, torch.Tensor, jax.Array, cupy.ndarray) if isinstance(x, it)
    ]
    assert isinstance(result, (*classes, hl.BufferView)[0])
    assert hl.asview(result).device == view.device

    out = np.empty_like(values)
    if view.device.kind == "cpu":
        hl.call(lambda: x, out=out)
        assert_same(out, values)

    others = np.flip(seen.reshape(-1)).reshape(seen.shape)
    try:
        hl.copy(others, x)
    except ValueError as error:
        repeats = any(n > 1 and step == 0 for n, step in zip(view.shape, view.strides, strict=True))
        assert ("read-only" in str(error) and view.readonly) or (
            "overlap" in str(error) and repeats
        )
    else:
        assert_same(x, others)
