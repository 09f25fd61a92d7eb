"""`register`, and the methods of `Benchmark` as the decorators `@axis.…` and `@option.…`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from ._benchmark import Benchmark, registry
from ._state import State

Function = TypeVar("Function", bound=Callable[..., Any])
_Arguments = ParamSpec("_Arguments")

# The names of the attributes that the decorators leave on a function.
STEPS = "_hostline_bench_steps"
REGISTERED = "_hostline_bench_registered"


@overload
def register(fn: Callable[[State], object], /) -> Benchmark: ...
@overload
def register() -> Callable[[Function], Function]: ...
def register(fn: Callable[[State], object] | None = None, /) -> Any:
    """Registers `fn`, which takes a `State`, and returns its `Benchmark`.

    `@register()` does so as a decorator and returns the function. It goes above the `axis` and
    `option` decorators, which apply from the top down.
    """
    if fn is None:
        return _register_and_return
    if not callable(fn):
        raise ValueError(f"register: {fn!r} is not callable; pass a function that takes a State")
    benchmark = Benchmark(fn)
    for step in getattr(fn, STEPS, ()):
        step(benchmark)
    registry.add(benchmark)
    with contextlib.suppress(AttributeError):  # A bound method takes no attributes.
        setattr(fn, REGISTERED, True)
    return benchmark


def _register_and_return(fn: Function) -> Function:
    register(fn)
    return fn


class _Decorator(Protocol):
    def __call__(self, fn: Function, /) -> Function: ...


def _deferred(
    method: Callable[Concatenate[Benchmark, _Arguments], Benchmark],
) -> staticmethod[_Arguments, _Decorator]:
    """A decorator factory that has `register` call `method` later."""

    def factory(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Decorator:
        def decorate(fn: Function, /) -> Function:
            if isinstance(fn, Benchmark) or getattr(fn, REGISTERED, False):
                raise RuntimeError("axis and option decorators belong below @bench.register()")
            # Decorators run from the bottom up, so each goes in front of those before it.
            steps = getattr(fn, STEPS, ())
            setattr(fn, STEPS, (lambda benchmark: method(benchmark, *args, **kwargs), *steps))
            return fn

        return decorate

    factory.__doc__ = method.__doc__
    return staticmethod(factory)


def _name(benchmark: Benchmark, value: str) -> Benchmark:
    """Names the benchmark in outputs and for `-b`."""
    return benchmark.set_name(value)


def _run_once(benchmark: Benchmark, value: bool = True) -> Benchmark:
    """Takes one sample with no warm-up."""
    return benchmark.set_run_once(value)


def _is_cpu_only(benchmark: Benchmark, value: bool = True) -> Benchmark:
    """Times on the host's clock alone."""
    return benchmark.set_is_cpu_only(value)


class _Axes:
    """Decorators that add an axis. They go below `@register()`."""

    int64 = add_int64_axis = _deferred(Benchmark.add_int64_axis)
    add_int64_power_of_two_axis = _deferred(Benchmark.add_int64_power_of_two_axis)
    power_of_two = int64_power_of_two = add_int64_power_of_two_axis
    float64 = add_float64_axis = _deferred(Benchmark.add_float64_axis)
    string = add_string_axis = _deferred(Benchmark.add_string_axis)


class _Options:
    """Decorators that change a setting. They go below `@register()`."""

    name = set_name = _deferred(_name)
    run_once = set_run_once = _deferred(_run_once)
    is_cpu_only = set_is_cpu_only = _deferred(_is_cpu_only)
    skip_time = set_skip_time = _deferred(Benchmark.set_skip_time)
    timeout = set_timeout = _deferred(Benchmark.set_timeout)
    batch_target_time = set_batch_target_time = _deferred(Benchmark.set_batch_target_time)
    min_samples = set_min_samples = _deferred(Benchmark.set_min_samples)
    cold_warmup_runs = set_cold_warmup_runs = _deferred(Benchmark.set_cold_warmup_runs)
    cold_max_warmup_walltime = set_cold_max_warmup_walltime = _deferred(
        Benchmark.set_cold_max_warmup_walltime
    )
    throttle_threshold = set_throttle_threshold = _deferred(Benchmark.set_throttle_threshold)
    throttle_recovery_delay = set_throttle_recovery_delay = _deferred(
        Benchmark.set_throttle_recovery_delay
    )
    stopping_criterion = set_stopping_criterion = _deferred(Benchmark.set_stopping_criterion)
    criterion_param_int64 = set_criterion_param_int64 = _deferred(
        Benchmark.set_criterion_param_int64
    )
    criterion_param_float64 = set_criterion_param_float64 = _deferred(
        Benchmark.set_criterion_param_float64
    )
    criterion_param_string = set_criterion_param_string = _deferred(
        Benchmark.set_criterion_param_string
    )


axis = _Axes()
"""Decorators that add an axis: `int64`, `power_of_two`, `float64` and `string`.

They go below `@register()`, and take what the `add_*_axis` methods of `Benchmark` take.
"""

option = _Options()
"""Decorators for the setters of `Benchmark`, with or without `set_`: `@option.min_samples(20)`."""
