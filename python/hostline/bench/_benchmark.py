"""Benchmarks, and the list of those registered."""

from __future__ import annotations

import atexit
import copy
from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat, SupportsInt

from ._aliases import with_camel_case
from ._axes import Axis, as_string
from ._settings import Settings


@with_camel_case
class Benchmark:
    """A registered function, with its axes and settings. Every setter returns the benchmark."""

    def __init__(self, fn: Callable[[Any], object]) -> None:
        self._fn = fn
        self._name = str(getattr(fn, "__name__", None) or repr(fn))
        self._axes: tuple[Axis, ...] = ()
        self._settings = Settings()

    def __repr__(self) -> str:
        return f"<Benchmark {self._name!r} over {[axis.name for axis in self._axes]}>"

    def get_name(self) -> str:
        """The function's name, unless `set_name` gave another."""
        return self._name

    def set_name(self, name: str) -> Benchmark:
        """Names the benchmark in outputs and for `-b`."""
        self._name = as_string(name)
        return self

    def add_int64_axis(self, name: str, values: Iterable[SupportsInt]) -> Benchmark:
        """Adds an axis of integers."""
        return self._add(Axis.of(name, "int64", values))

    def add_int64_power_of_two_axis(self, name: str, values: Iterable[SupportsInt]) -> Benchmark:
        """Adds an axis of powers of two, given their exponents (0 to 63)."""
        return self._add(Axis.of(name, "int64", values, pow2=True))

    def add_float64_axis(self, name: str, values: Iterable[SupportsFloat]) -> Benchmark:
        """Adds an axis of floats."""
        return self._add(Axis.of(name, "float64", values))

    def add_string_axis(self, name: str, values: Iterable[str]) -> Benchmark:
        """Adds an axis of strings."""
        return self._add(Axis.of(name, "string", values))

    def set_is_cpu_only(self, is_cpu_only: bool) -> Benchmark:
        """Times the benchmark on the host's clock alone, so that it needs no GPU or driver."""
        return self._set("is_cpu_only", is_cpu_only)

    def set_run_once(self, v: bool) -> Benchmark:
        """Runs the launcher once with no warm-up, for a profiler such as Nsight."""
        return self._set("run_once", v)

    def set_skip_time(self, duration_seconds: SupportsFloat) -> Benchmark:
        """Skips states whose warm-up launch takes less than this. A negative value skips none."""
        return self._set("skip_time", duration_seconds)

    def set_timeout(self, duration_seconds: SupportsFloat) -> Benchmark:
        """Limits the wall time of each measurement."""
        return self._set("timeout", duration_seconds)

    def set_batch_target_time(self, duration_seconds: SupportsFloat) -> Benchmark:
        """Sets how many seconds of GPU time the batch measurement runs for."""
        return self._set("batch_target_time", duration_seconds)

    def set_min_samples(self, count: SupportsInt) -> Benchmark:
        """Sets the least number of samples to take, whatever the stopping criterion says."""
        return self._set("min_samples", count)

    def set_cold_warmup_runs(self, count: SupportsInt) -> Benchmark:
        """Sets how many warm-up launches precede the samples. There is at least one."""
        return self._set("cold_warmup_runs", count)

    def set_cold_max_warmup_walltime(self, duration_seconds: SupportsFloat) -> Benchmark:
        """Limits the wall time of the warm-up. A negative value means no limit."""
        return self._set("cold_max_warmup_walltime", duration_seconds)

    def set_throttle_threshold(self, threshold: SupportsFloat) -> Benchmark:
        """Discards samples in which the GPU ran below this fraction of its default clock rate.

        0 keeps all samples.
        """
        return self._set("throttle_threshold", threshold)

    def set_throttle_recovery_delay(self, delay_seconds: SupportsFloat) -> Benchmark:
        """Sets how long to pause after a throttled sample, so that the GPU can recover."""
        return self._set("throttle_recovery_delay", delay_seconds)

    def set_stopping_criterion(self, criterion: str) -> Benchmark:
        """Selects "stdrel", "entropy" or "sample-count", and resets its parameters."""
        self._settings = self._settings.with_criterion(criterion)
        return self

    def set_criterion_param_int64(self, name: str, value: SupportsInt) -> Benchmark:
        """Sets a parameter of the selected criterion, such as "target-samples"."""
        return self._set_parameter(name, value)

    def set_criterion_param_float64(self, name: str, value: SupportsFloat) -> Benchmark:
        """Sets a parameter of the selected criterion, such as "max-noise" (a fraction)."""
        return self._set_parameter(name, value)

    def set_criterion_param_string(self, name: str, value: str) -> Benchmark:
        """Exists because NVBench has it. No stopping criterion here takes a text parameter."""
        return self._set_parameter(name, value)

    def _add(self, axis: Axis) -> Benchmark:
        if any(other.name == axis.name for other in self._axes):
            raise ValueError(f"benchmark {self._name!r} already has an axis {axis.name!r}")
        self._axes += (axis,)
        return self

    def _set(self, name: str, value: object) -> Benchmark:
        self._settings = self._settings.changed(name, value)
        return self

    def _set_parameter(self, name: str, value: object) -> Benchmark:
        self._settings = self._settings.with_parameter(name, value)
        return self


class Registry:
    """The benchmarks of this process."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._earlier: list[Benchmark] = []
        self._new: list[Benchmark] = []
        self.running = False
        # For `hostline bench`: its arguments, and whether the file has started a run itself.
        self.command_line: list[str] = []
        self.was_asked = False

    def saved(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self).items()}

    def restore(self, saved: dict[str, Any] | None) -> None:
        """Goes back to what `saved` gave, or to nothing."""
        self.clear()
        vars(self).update(saved or {})

    def add(self, benchmark: Benchmark) -> None:
        if self.running:
            raise RuntimeError("register: benchmarks are running; register before or after a run")
        self._new.append(benchmark)

    def benchmarks(self) -> list[Benchmark]:
        """Those to run. A notebook cell that is run again replaces what it registered before."""
        names = {benchmark._name for benchmark in self._new}
        self._earlier = [old for old in self._earlier if old._name not in names] + self._new
        self._new = []
        return self._earlier


registry = Registry()
# The functions hold their modules' globals, whose arrays should go before the interpreter does.
atexit.register(registry.clear)
