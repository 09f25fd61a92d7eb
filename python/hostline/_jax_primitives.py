"""The two JAX primitives, and their lowering to hostline's XLA handlers.

This is the only module that uses JAX's private parts. The primitives behave as JAX's own callbacks
do because they share its effects, and its rules for batching and sharding.
"""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hostline import _core
from hostline._jax_callback import Callback, carrier, eager_contexts
from hostline._versions import private_parts

with private_parts(jax):
    from jax._src import core, dispatch, ffi
    from jax._src.callback import (
        _callback_op_sharding,
        _IOEffect,
        _OrderedIOEffect,
        io_callback_lowering,
        pure_callback_lowering,
    )
    from jax._src.interpreters import ad, batching, mlir

TARGET = "hostline_callback"


@private_parts(jax)
def _result_types(*args: Any, result_avals: Sequence[Any], **_: Any) -> Sequence[Any]:
    """Under `shard_map`, the results vary over each mesh axis that any argument varies over.

    JAX's own callbacks say that their results are equal on all devices. JAX then leaves out the sum
    over devices that a gradient needs, and takes one device's result for all.
    """
    varying = frozenset().union(*(arg.mat.varying | arg.mat.unreduced for arg in args))
    if not varying:
        return result_avals
    where = {
        "sharding": core.get_cur_mesh_sharding(),
        "manual_axis_type": core.ManualAxisType(varying=varying),
    }
    return [result.update(**where) for result in result_avals]


def _result_types_and_effects(*args: Any, ordered: bool, **params: Any) -> Any:
    return _result_types(*args, **params), {_OrderedIOEffect if ordered else _IOEffect}


def _run_eagerly(primitive: Any, *args: Any, callback: Callback, **params: Any) -> Any:
    """Runs one callback outside `jit`, as a program of its own that JAX compiles and caches.

    The caller's context can differ at every call, as inside `np.errstate`. So it is not compiled
    in: the program takes a key to it as one more argument.
    """
    if primitive is pure_callback_p and not any(it.size for it in params["result_avals"]):
        # XLA might drop a call that gives nothing, and the key would then never be used.
        return dispatch.apply_primitive(primitive, *args, callback=callback, **params)
    with eager_contexts.lend(callback.context) as key:
        general = callback.for_any_context()
        return dispatch.apply_primitive(primitive, *args, key, callback=general, **params)


@private_parts(jax)
def _lower(context: Any, *operands: Any, callback: Callback, **options: Any) -> Any:
    """Emits the custom call, between the casts of any types that hostline lacks."""
    module, args, results = context.module_context, context.avals_in, context.avals_out
    if tuple(module.platforms) not in (("cpu",), ("cuda",)):
        raise NotImplementedError(
            f"hostline.jax runs on cpu or on cuda, not on {module.platforms}; use JAX's callback"
        )
    api = "io_callback" if "ordered" in options else "pure_callback"
    function = callback.on_leaves(api, args, results, on_gpu="cuda" in module.platforms)
    wide = context.replace(avals_in=_widened(args), avals_out=_widened(results))
    operands = _convert(context, operands, args, wide.avals_in)
    if getattr(module.axis_context, "num_devices", 1) > 1:
        # XLA's partitioner pins only JAX's own callbacks to one device of many.
        lower = io_callback_lowering if "ordered" in options else pure_callback_lowering

        def on_numpy(*leaves: Any) -> Any:
            return callback.context.copy().run(function, *map(np.asarray, leaves))

        outputs = lower(wide, *operands, callback=on_numpy, **options)
    else:
        # The runtime runs a function in a copy of the context in which it was registered.
        register = _core._xla_register
        key = callback.context.copy().run(register, function, len(args), len(results))
        outputs = _emit(wide, operands, key, options)
    if wide.tokens_out is not None:
        context.set_tokens_out(wide.tokens_out)
    return _convert(context, outputs, wide.avals_out, results)


def _widened(avals: Sequence[Any]) -> list[Any]:
    """The types in which values cross to the host. A random key crosses as its raw data."""
    return [core.physical_aval(aval.update(dtype=carrier(aval.dtype))) for aval in avals]


def _convert(context: Any, values: Any, old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
    """Casts each value from its `old` type to its `new` one, if XLA tells the two apart."""

    def is_same(before: Any, after: Any) -> bool:
        first, second = (
            mlir.dtype_to_ir_type(core.physical_aval(it).dtype) for it in (before, after)
        )
        return bool(first == second)

    return tuple(
        value if is_same(before, after) else mlir.convert_hlo(context, value, before, after)
        for value, before, after in zip(values, old, new, strict=True)
    )


def _emit(context: Any, operands: Sequence[Any], key: int, options: dict[str, Any]) -> Any:
    module, sharding = context.module_context, options["sharding"]

    # JAX keeps a host callback alive for as long as the program can run, so this empty one tells us
    # when to forget the key. Having one also keeps the program, and its key, out of the disk cache.
    def lease() -> None:
        pass

    weakref.finalize(lease, _core._xla_forget, key)
    module.add_host_callback(lease)

    emit = ffi.build_ffi_lowering_function(TARGET, has_side_effect="ordered" in options)
    signature, effect = context, _OrderedIOEffect
    if ordered := options.get("ordered"):
        operands = (context.tokens_in.get(effect), *operands)
        signature = context.replace(
            avals_in=[core.abstract_token, *context.avals_in],
            avals_out=[core.abstract_token, *context.avals_out],
        )
    operation = emit(signature, *operands, key=np.uint64(key))
    placement = _callback_op_sharding(module.axis_context, sharding, _as_arrays(signature))
    if placement is not None:
        mlir.set_sharding(module, operation, placement)
    if not ordered:
        return operation.results
    token, *results = operation.results
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return results


def _as_arrays(context: Any) -> list[Any]:
    """The results' types, with a scalar's in the place of a token's: each needs a sharding."""
    scalar = core.ShapedArray((), np.bool_)
    return [scalar if aval is core.abstract_token else aval for aval in context.avals_out]


def _batch_effects(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    """The rule of `vmap` for `io_callback`: one call for each slice."""
    if params["ordered"]:
        raise ValueError(
            "Cannot `vmap` ordered IO callback: its order cannot be vmapped; use ordered=False"
        )
    batched = {
        index: jax.numpy.moveaxis(args[index], axis, 0)
        for index, axis in enumerate(axes)
        if axis is not None
    }

    def one(slices: dict[int, Any]) -> Any:
        return io_callback_p.bind(*(slices.get(i, arg) for i, arg in enumerate(args)), **params)

    results = jax.lax.map(one, batched)
    return results, (0,) * len(results)


def _primitive(name: str, kind: str, remedy: str) -> Any:
    def refuse(transformation: str, *_: Any, **__: Any) -> None:
        raise ValueError(f"{kind} callbacks do not support {transformation}. {remedy}")

    primitive = core.Primitive(f"hostline_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    dispatch.prim_requires_devices_during_lowering.add(primitive)
    ad.primitive_jvps[primitive] = functools.partial(refuse, "JVP")
    ad.primitive_transposes[primitive] = functools.partial(refuse, "transpose")
    mlir.register_lowering(primitive, _lower, cacheable=False)
    return primitive


with private_parts(jax):
    _RULE = "To differentiate it, give it a rule with jax.custom_vjp or jax.custom_jvp"
    pure_callback_p = _primitive("pure_callback", "Pure", _RULE)
    pure_callback_p.def_abstract_eval(_result_types)
    batching.primitive_batchers[pure_callback_p] = functools.partial(
        ffi.ffi_batching_rule, pure_callback_p
    )

    _NO_RULE = "Pass its arguments through jax.lax.stop_gradient, or use jax.custom_vjp"
    io_callback_p = _primitive("io_callback", "IO", _NO_RULE)
    io_callback_p.def_effectful_abstract_eval(_result_types_and_effects)
    batching.primitive_batchers[io_callback_p] = _batch_effects

for _platform in ("cpu", "CUDA"):
    _handler = ctypes.c_void_p(_core._xla_handler(on_gpu=_platform == "CUDA"))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handler), platform=_platform)
