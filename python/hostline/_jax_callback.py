"""A user's callback as the function that XLA's handler calls: flat arrays in and out."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from hostline._calls import name_of
from hostline._core import empty

_logger = logging.getLogger("hostline.jax")

_WITHOUT_X64 = {
    "int64": "int32",
    "uint64": "uint32",
    "float64": "float32",
    "complex128": "complex64",
}


@functools.cache
def carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which values cross to the host. One that hostline lacks is widened."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return dtype
    if dtype == jax.dtypes.float0:
        return np.dtype(bool)
    try:
        empty(0, dtype, "cpu")
    except TypeError:
        return np.dtype(np.int8 if jax.numpy.issubdtype(dtype, np.integer) else np.float32)
    return dtype


class _EagerContexts:
    """The contexts of the callbacks that were called outside `jit`, and have yet to run."""

    def __init__(self) -> None:
        self._by_key: dict[int, contextvars.Context] = {}
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def lend(self, context: contextvars.Context) -> Iterator[Any]:
        """Gives the block a key, as a JAX scalar. The callback that it launches must `take` it."""
        key = next(self._numbers) % 2**32
        self._by_key[key] = context
        try:
            yield jax.device_put(np.uint32(key))
        except Exception:
            self._by_key.pop(key, None)
            raise

    def take(self, key: NDArray[Any]) -> contextvars.Context:
        return self._by_key.pop(int(key))


eager_contexts = _EagerContexts()


@dataclasses.dataclass(frozen=True)
class Callback:
    """A function with the tree of its `(args, kwargs)`. Equal ones share a compilation."""

    function: Callable[..., Any]
    tree: Any
    has_x64: bool = dataclasses.field(repr=False)
    """JAX's setting where the callback was traced. The thread that runs it may have another."""
    context: contextvars.Context = dataclasses.field(compare=False, repr=False)
    variables: frozenset[tuple[int, int | str]] | None = dataclasses.field(repr=False)
    """Stands for `context` in comparisons. Values other than text are compared by identity, since
    they need have neither `==` nor a hash. None means that each call brings its own context."""

    @classmethod
    def traced_here(cls, function: Callable[..., Any], tree: Any) -> "Callback":
        context = contextvars.copy_context()
        variables = frozenset(
            (id(variable), value if type(value) is str else id(value))
            for variable, value in context.items()
        )
        return cls(function, tree, bool(jax.config.jax_enable_x64), context, variables)

    def for_any_context(self) -> "Callback":
        """This callback with one more argument at the end: a key of `eager_contexts`."""
        return dataclasses.replace(self, context=contextvars.Context(), variables=None)

    def on_leaves(
        self, api: str, args: Sequence[Any], results: Sequence[Any], on_gpu: bool
    ) -> Callable[..., Sequence[Any]]:
        """Returns the function that XLA calls, which must run in a copy of `self.context`.

        `args` and `results` are the types that the program has.
        """
        function = self._flattened([arg.dtype for arg in args[: self.tree.num_leaves]])
        if self.variables is None:
            function = _in_lent_context(function)
        has_x64 = self.has_x64
        expected = [(result.shape, result.dtype) for result in results]
        is_single = len(results) == 1 and carrier(results[0].dtype) == results[0].dtype
        only_shape, only_dtype = expected[0] if is_single else (None, None)

        def call(*leaves: NDArray[Any]) -> Sequence[Any]:
            try:
                result = function(*leaves)
            except BaseException:
                _logger.exception("hostline.jax.%s failed", api)
                raise
            is_array = type(result) is np.ndarray
            if is_array and result.dtype is only_dtype and result.shape == only_shape:
                return (result,)
            return _checked(jax.tree.leaves(result), expected, has_x64)

        def call_on_cpu(*leaves: NDArray[Any]) -> Sequence[Any]:
            # A JAX operation on the GPU could wait for the stream that waits for this call.
            with jax.default_device("cpu"):
                return call(*leaves)

        chosen = call_on_cpu if on_gpu else call
        chosen.__qualname__ = name_of(self.function)
        return chosen

    def _flattened(self, dtypes: Sequence[Any]) -> Callable[..., Any]:
        """Returns the user's function as one of flat arguments, in their carriers' types."""
        function, tree = self.function, self.tree
        is_flat = tree == jax.tree.structure(((0,) * tree.num_leaves, {}))
        if is_flat and all(carrier(dtype) == dtype for dtype in dtypes):
            return function

        def call(*leaves: NDArray[Any]) -> Any:
            args, kwargs = tree.unflatten(map(_narrowed, leaves, dtypes))
            return function(*args, **kwargs)

        return call


def _in_lent_context(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *leaves: eager_contexts.take(leaves[-1]).copy().run(function, *leaves[:-1])


def _cast(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `astype`, but also from and to JAX's float0, which holds no values."""
    is_empty = jax.dtypes.float0 in (array.dtype, dtype)
    return np.zeros(array.shape, dtype) if is_empty else array.astype(dtype, copy=False)


def _narrowed(leaf: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    array = leaf if carrier(dtype) == dtype else _cast(leaf, dtype)
    array.flags.writeable = False
    return array


def _checked(leaves: Sequence[Any], expected: Sequence[Any], has_x64: bool) -> list[NDArray[Any]]:
    """Checks the results. Each error starts as JAX's does, because programs match on that."""
    if len(leaves) != len(expected):
        raise RuntimeError(
            f"Mismatched number of outputs from callback: it returned {len(leaves)} results for "
            f"{len(expected)} outputs; return one for each leaf of result_shape_dtypes"
        )
    arrays = []
    for index, (leaf, (shape, dtype)) in enumerate(zip(leaves, expected, strict=True)):
        if isinstance(leaf, jax.core.Tracer):
            raise RuntimeError(
                f"return value #{index} is a tracer, so the callback used a traced array from its "
                "closure; pass that array as an argument"
            )
        array = np.asarray(leaf)
        if not has_x64 and array.dtype.itemsize >= 8:
            array = array.astype(_WITHOUT_X64.get(array.dtype.name, array.dtype), copy=False)
        for what, wanted, given in (("shape", shape, array.shape), ("dtype", dtype, array.dtype)):
            if wanted != given:
                raise RuntimeError(
                    f"Incorrect output {what} for return value #{index}: it has {what} {given} but "
                    f"its output has {wanted}; change the callback or result_shape_dtypes"
                )
        arrays.append(_cast(array, carrier(dtype)))
    return arrays
