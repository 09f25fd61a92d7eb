"""The rare steps of importing and returning arrays, which are simpler in Python."""

from sys import modules
from typing import Any

import numpy as np


def explain_subclass(array: Any) -> str | None:
    """What a subclass of `ndarray`, or an array's proxy, means beyond its bytes, if anything."""
    if isinstance(array, np.ndarray) and array.dtype.names is not None:
        return None  # Its fields may be attributes, and its type is refused.
    mask = getattr(array, "mask", None)
    if isinstance(mask, np.ndarray | np.bool_) and mask.any():
        return "has a mask that hides some elements; pass x.filled(value), or data and mask apart"
    for name in ("unit", "units"):
        if getattr(array, name, None) is not None:
            return f"has {name} that its bytes do not carry; pass its bare values"
    return None


def explain_tensor(tensor: Any) -> str | None:
    """Why a tensor has no plain memory, and what to pass instead."""
    torch = modules["torch"]
    functorch = torch._C._functorch
    callback = "use hostline.torch.pure_callback there"
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return "it is uninitialised; run its lazy module once first"
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return f"it is a fake tensor, as in tracing; {callback}"
    if functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor):
        return f"it is batched, inside torch.vmap; {callback}"
    if functorch.is_gradtrackingtensor(tensor):
        return f"it is a wrapper inside torch.func.grad, vjp or jvp; {callback}"
    if torch._is_functional_tensor(tensor):
        return f"it is a functional tensor, inside torch.func.functionalize; {callback}"
    if tensor.is_nested:
        return "it is nested; pass its parts, or tensor.to_padded_tensor(0)"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return (
            "it is a wrapper subclass, whose __torch_dispatch__ says what it holds; pass a plain "
            "tensor, such as a DTensor's to_local()"
        )
    if tensor.layout != torch.strided:
        return f"its layout is {tensor.layout}; pass tensor.to_dense()"
    if tensor.is_quantized:
        return "it is quantised; pass tensor.dequantize() or tensor.int_repr()"
    if str(tensor.dtype).startswith("torch.bits"):
        return f"{tensor.dtype} holds no numbers; pass tensor.view(torch.uint8)"
    if tensor.is_meta:
        return "it is a meta tensor; pass one on the CPU or a GPU"
    if tensor._is_zerotensor():
        return "it is one of autograd's zero tensors; pass tensor.clone()"
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((extent - 1) * step for extent, step in axes)
    needed, nbytes = (last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if tensor.numel() and needed > nbytes:
        return (
            f"its storage has been freed or resized, and has {nbytes} bytes of the {needed} that "
            "it needs; restore the storage first"
        )
    return None


def explain_jax_array(array: Any) -> str | None:
    """Why JAX cannot export an array, and what to pass instead."""
    jax = modules["jax"]
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return "it holds random keys; pass jax.random.key_data(keys)"
    if array.is_deleted():
        return "it has been deleted or donated; pass a live one"
    if len(array.sharding.device_set) > 1:
        return "it is sharded or replicated; pass one shard, such as x.addressable_data(0)"
    if array.dtype.name in ("int1", "uint1", "int2", "uint2", "int4", "uint4"):
        return f"{array.dtype} is not of whole bytes; pass x.astype('int8')"
    return None


def exportable_tensor(tensor: Any) -> Any:
    """The tensor's bytes, in a form that the `__dlpack__` of every torch takes."""
    if tensor.is_conj():
        raise BufferError("it has its conjugate bit set; pass tensor.resolve_conj()")
    if tensor.is_neg():
        raise BufferError("it has its negative bit set; pass tensor.resolve_neg()")
    tensor = tensor.detach()
    return tensor.view(modules["torch"].uint8) if tensor.element_size() == 1 else tensor


def jax_array_like(view: Any, original: Any) -> Any:
    """A view as a JAX array on the device of `original`, and in no narrower type."""
    jax = modules["jax"]
    with jax.enable_x64(True):
        array = jax.dlpack.from_dlpack(view)
        is_in_place = array.sharding == original.sharding
        return array if is_in_place else jax.device_put(array, original.sharding)


def forbid_resizing(tensor: Any) -> None:
    """Makes torch refuse, for good, to resize a host tensor's storage, as `tensor.numpy()` does."""
    torch = modules["torch"]
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def torch_sample() -> dict[str, Any] | None:
    """A tensor and what torch says about it, against which Rust checks torch's private layout.

    It is `None` for a version of torch whose layout hostline has not been tested with.
    """
    torch = modules["torch"]
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    if not (2, 8) <= version <= (2, 16):
        return None
    # The caller may be inside any mode or transform, which would give another kind of tensor.
    private = torch._C
    with (
        private.DisableTorchFunction(),
        private._DisableTorchDispatch(),
        private._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        tensor = torch.empty(37, dtype=torch.uint8, device="cpu").zero_().zero_().zero_()
        storage = tensor.untyped_storage()
        return {
            "tensor": tensor,
            "tensor_impl": tensor._cdata,
            "keys": private._dispatch_keys(tensor).raw_repr(),
            "version": tensor._version,
            "storage": storage,
            "storage_impl": storage._cdata,
            "data": storage.data_ptr(),
            "nbytes": storage.nbytes(),
        }
