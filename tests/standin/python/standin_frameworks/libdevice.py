"""What Triton's interpreter lacks of a GPU's arithmetic: CUDA's math library, and its rounding."""

import types

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# torch has these under the names that CUDA gives them.
SAME_NAMES = """
    acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1
    floor fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin
    sinh sqrt tan tanh trunc
""".split()  # noqa: SIM905

OPERATORS = {name: getattr(torch, name) for name in SAME_NAMES} | {
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erfcx": torch.special.erfcx,
    "fast_tanhf": torch.tanh,
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
    "ilogb": lambda x: torch.frexp(x).exponent - 1,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "llrint": lambda x: x.round().long(),
    "mul_rn": torch.mul,
    "nearbyint": torch.round,
    "rcp_rn": torch.reciprocal,
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
}
TRITON_TYPES = {
    torch.bool: tl.int1,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


def _on_blocks(operator):
    """Makes a torch operator take and return the interpreter's blocks."""

    def function(*args):
        blocks = [tl.core.to_tensor(arg) for arg in args]
        result = operator(*(torch.from_numpy(block.handle.data.copy()) for block in blocks))
        dtype = TRITON_TYPES[result.dtype]
        is_scalar = not any(block.type.is_block() for block in blocks)
        kind = dtype if is_scalar else tl.block_type(dtype, list(result.shape))
        return tl.tensor(interpreter.TensorHandle(result.numpy(), dtype), kind)

    return function


FUNCTIONS = types.SimpleNamespace(**{name: _on_blocks(it) for name, it in OPERATORS.items()})
_convert_in_interpreter = interpreter._convert_float


def convert_float(data, source, target, rounding):
    """A GPU rounds float32 to the nearest bfloat16, where the interpreter cuts bits off."""
    if (source, target) == (tl.float32, tl.bfloat16):
        return data.astype(ml_dtypes.bfloat16).view(np.uint16)
    return _convert_in_interpreter(data, source, target, rounding)
