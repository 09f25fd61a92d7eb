"""What importing a tensor needs of torch's private interfaces. Tensors work from torch 2.8 on."""

from typing import Any

import torch

from hostline._versions import is_tested

IS_TESTED = is_tested(torch, oldest="2.8")


def explain_tensor(tensor: Any) -> str | None:
    """Why a tensor has no plain memory, and what to pass instead."""
    if not IS_TESTED:
        return None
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


def torch_sample() -> dict[str, Any] | None:
    """A tensor and what torch says about it, against which Rust checks torch's private layout.

    It is `None` for a version of torch whose layout hostline has not been tested with.
    """
    if not IS_TESTED:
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
