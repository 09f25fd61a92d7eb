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
        return (
            "has a mask that hides some elements; pass x.filled(value), or pass the data and the "
            "mask as two arrays"
        )
    for name in ("unit", "units"):
        if getattr(array, name, None) is not None:
            return f"has {name} that its bytes do not carry; pass its bare values"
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
        return f"{array.dtype} is not a whole number of bytes; pass x.astype('int8')"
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
