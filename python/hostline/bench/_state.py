"""What a benchmark function and its launcher are handed."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, SupportsFloat, SupportsInt

from . import _engine
from ._aliases import with_camel_case
from ._axes import Value, as_int64, as_string
from ._benchmark import Benchmark
from ._settings import as_count
from ._trial import Trial


@with_camel_case
class CudaStream:
    """The stream that a state times."""

    def __init__(self, state: State) -> None:
        self._state = state

    def addressof(self) -> int:
        """The `cudaStream_t`, as an integer."""
        return _engine.stream_handle(self._state._live)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.addressof()


@with_camel_case
class Launch:
    """The argument that `State.exec` passes to its launcher, which gives it the stream."""

    def __init__(self, state: State) -> None:
        self._state = state

    def get_stream(self) -> CudaStream:
        """The stream to queue the work on."""
        return self._state.get_stream()


class Timer:
    """Marks the part of a launcher that is timed. `State.exec(..., timer=True)` passes one."""

    def __init__(self) -> None:
        self._usable = True

    def start(self) -> None:
        """Starts timing. On a GPU, it first flushes the cache and blocks the stream."""
        _engine.mark(True, self._usable)

    def stop(self) -> None:
        """Stops timing. On a GPU, it waits for the work queued since `start`."""
        _engine.mark(False, self._usable)


@with_camel_case
class State:
    """The argument of a benchmark function. It stands for one combination of the axes' values.

    The function reads those values, as with `get_int64`, prepares its data, and calls `exec` to
    time the work. Once the function has returned, every method raises `RuntimeError`.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial: Trial | None = trial
        self._stream = CudaStream(self)

    @property
    def _live(self) -> Trial:
        if self._trial is None:
            raise RuntimeError(
                "this state has ended: a State, and its Launch and CudaStream, can be used "
                "only until the benchmark function returns"
            )
        return self._trial

    def exec(
        self,
        fn: Callable[..., object],
        /,
        batched: bool | None = None,
        sync: bool = False,
        *,
        timer: bool = False,
    ) -> None:
        """Measures `fn(launch)`, which queues its work on `launch.get_stream()`.

        `fn` is called the *launcher*. On a GPU, `exec` makes two measurements of it:

        - **Cold samples.** Each one flushes the L2 cache, and blocks the stream with a kernel while
          the launcher queues its work. That work is then timed between two events. So the cost of
          launching shows in "CPU Time", but not in "GPU Time".
        - **The batch.** This is the mean time of launches that are made back to back, with a warm
          cache. For short work, it may only show how fast Python can launch. `batched=False` leaves
          it out.

        If the launcher waits for the GPU, pass `sync=True`, which leaves out the blocking kernel.
        Such a launcher would otherwise deadlock with that kernel, so the state fails.

        To time only a part of the launcher, pass `timer=True`. It is then called as
        `fn(launch, timer)`, and only what lies between `timer.start()` and `timer.stop()` counts.
        If it starts and stops the timer several times, those stretches are added up.

        A CPU-only benchmark uses the host's clock. Its time includes waiting for any work that is
        left on the CPU device, unless `timer=True`.

        Under `--profile`, `exec` makes one launch, between the profiler's start and stop. Where
        `measure` would issue a warning, `exec` writes to the log. Python's tracers and profilers
        are paused while it measures.
        """
        trial = self._live
        if not callable(fn):
            raise TypeError(f"State.exec: the launcher {fn!r} is not callable")
        if timer and batched:
            raise ValueError("State.exec: timer=True has no batch measurement; drop batched=True")
        if trial.skip_reason is not None:
            return
        marks = Timer()
        args = (Launch(self), marks) if timer else (Launch(self),)
        try:
            _engine.run(trial, fn, args, batched is None or bool(batched), bool(sync), bool(timer))
        finally:
            marks._usable = False

    def skip(self, reason: str) -> None:
        """Skips this state, and records `reason` in the results. A later `exec` does nothing."""
        self._live.skip_reason = as_string(reason)

    def is_skipped(self) -> bool:
        """Whether `skip` was called, or the warm-up was quicker than the skip time."""
        return self._live.skip_reason is not None

    def get_skip_reason(self) -> str:
        """Why the state is skipped, or an empty string."""
        return self._live.skip_reason or ""

    def get_benchmark(self) -> Benchmark:
        """The benchmark that this state belongs to."""
        return self._live.benchmark

    def has_device(self) -> bool:
        """Whether the state runs on a GPU."""
        return self._live.device is not None

    def get_device(self) -> int | None:
        """The index of the state's GPU, which is current while the function runs."""
        return self._live.device

    def has_printers(self) -> bool:
        """Always returns `True`, since results are recorded even under `--quiet`."""
        return self._live is not None

    def get_stream(self) -> CudaStream:
        """The stream that is timed."""
        _engine.stream_handle(self._live)
        return self._stream

    def set_stream(self, stream_provider: Any) -> None:
        """Times your own stream, which is any object with `__cuda_stream__`, and keeps it alive."""
        trial = self._live
        if isinstance(stream_provider, CudaStream):
            raise TypeError("State.set_stream: a CudaStream already belongs to a state")
        describe = getattr(stream_provider, "__cuda_stream__", None)
        answer = describe() if callable(describe) else None
        match answer:
            case (0, int(handle)) if 0 <= handle < 2**64:
                trial.stream_owner, trial.stream_handle = stream_provider, handle
            case (int(version), int()) if version != 0:
                raise ValueError(f"State.set_stream: __cuda_stream__ has version {version}, not 0")
            case _:
                raise TypeError(
                    f"State.set_stream: {stream_provider!r} needs a __cuda_stream__ method "
                    "that returns (0, handle)"
                )

    def get_int64(self, name: str, default_value: SupportsInt | None = None) -> int:
        """The value of an integer axis. For a power-of-two axis it is 2**n, not n."""
        return int(self._lookup(name, "int64", default_value))

    def get_float64(self, name: str, default_value: SupportsFloat | None = None) -> float:
        """The value of a float axis."""
        return float(self._lookup(name, "float64", default_value))

    def get_string(self, name: str, default_value: str | None = None) -> str:
        """The value of a string axis."""
        return str(self._lookup(name, "string", default_value))

    def get_int64_or_default(self, name: str, default_value: SupportsInt) -> int:
        """The value of an integer axis, or the default if there is none of that name."""
        return self.get_int64(name, default_value)

    def get_float64_or_default(self, name: str, default_value: SupportsFloat) -> float:
        """The value of a float axis, or the default if there is none of that name."""
        return self.get_float64(name, default_value)

    def get_string_or_default(self, name: str, default_value: str) -> str:
        """The value of a string axis, or the default if there is none of that name."""
        return self.get_string(name, default_value)

    def _lookup(self, name: str, type: str, default: object) -> Any:
        point = self._live.point
        for axis, value in point:
            if (axis.name, axis.type) == (name, type):
                return value
        if default is None:
            known = ", ".join(f"{axis.name!r} ({axis.type})" for axis, _ in point) or "none"
            raise RuntimeError(f"there is no {type} axis {name!r}; the axes are: {known}")
        return default

    def get_axis_values(self) -> dict[str, Value]:
        """The value of every axis, by name."""
        return {axis.name: value for axis, value in self._live.point}

    def get_axis_values_as_string(self, color: bool = False) -> str:
        """The state's name, such as `Device=0 N=2^10 Q=0.5`."""
        return self._live.name(color)

    def get_short_description(self) -> str:
        """The benchmark's name followed by the state's, such as `sort [N=2^10]`."""
        return self._live.title()

    def add_element_count(
        self, count: SupportsInt, column_name: str | None = None, *, column: str | None = None
    ) -> None:
        """Adds to the count of items that one launch handles, for the Elem/s column."""
        trial, items = self._live, int(as_count(count))
        trial.element_count = as_int64(trial.element_count + items)
        if name := column_name or column:
            trial.add_column("element_count", as_string(name), items)

    def set_element_count(self, count: SupportsInt) -> None:
        """Replaces the element count."""
        self._live.element_count = int(as_count(count))

    def get_element_count(self) -> int:
        """The element count so far."""
        return self._live.element_count

    def add_global_memory_reads(self, nbytes: SupportsInt, column_name: str = "") -> None:
        """Adds to the count of bytes that one launch reads, for the bandwidth columns."""
        self._add_traffic("reads", nbytes, column_name)

    def add_global_memory_writes(self, nbytes: SupportsInt, column_name: str = "") -> None:
        """Adds to the count of bytes that one launch writes, for the bandwidth columns."""
        self._add_traffic("writes", nbytes, column_name)

    def _add_traffic(self, direction: str, nbytes: SupportsInt, column_name: str) -> None:
        trial, size = self._live, int(as_count(nbytes))
        trial.global_memory_bytes = as_int64(trial.global_memory_bytes + size)
        if column_name:
            trial.add_column(f"gmem/{direction}", as_string(column_name), size, "bytes")

    def add_summary(self, column_name: str, value: SupportsInt | SupportsFloat | str) -> None:
        """Adds a column of your own to the results. `value` is an integer, a float or a string."""
        cell: Value
        if isinstance(value, numbers.Integral):
            cell = int(value)
        else:
            cell = float(value) if isinstance(value, SupportsFloat) else as_string(value)
        self._live.add_column("python", as_string(column_name), cell)

    def collect_cupti_metrics(self) -> None:
        """Makes `exec` also report DRAM use, load and store efficiency, and cache hit rates.

        It needs `pip install 'hostline[cupti]'`, and permission to read the GPU's counters.
        """
        self._live.wants_cupti = True

    def is_cupti_required(self) -> bool:
        """Whether `collect_cupti_metrics` was called."""
        return self._live.wants_cupti

    def _set(self, name: str, value: object) -> None:
        self._live.settings = self._live.settings.changed(name, value)

    def get_stopping_criterion(self) -> str:
        """The name of the stopping criterion."""
        return self._live.settings.stopping_criterion

    def get_min_samples(self) -> int:
        """The least number of samples to take, whatever the stopping criterion says."""
        return self._live.settings.min_samples

    def set_min_samples(self, min_samples_count: SupportsInt) -> None:
        """Sets the least number of samples to take, whatever the stopping criterion says."""
        self._set("min_samples", min_samples_count)

    def get_cold_warmup_runs(self) -> int:
        """How many warm-up launches precede the samples."""
        return self._live.settings.cold_warmup_runs

    def set_cold_warmup_runs(self, cold_warmup_runs: SupportsInt) -> None:
        """Sets how many warm-up launches precede the samples."""
        self._set("cold_warmup_runs", cold_warmup_runs)

    def get_cold_max_warmup_walltime(self) -> float:
        """The limit on the warm-up's wall time. A negative value means no limit."""
        return self._live.settings.cold_max_warmup_walltime

    def set_cold_max_warmup_walltime(self, duration_seconds: SupportsFloat) -> None:
        """Sets the limit on the warm-up's wall time. A negative value means no limit."""
        self._set("cold_max_warmup_walltime", duration_seconds)

    def get_timeout(self) -> float:
        """The limit on each measurement's wall time."""
        return self._live.settings.timeout

    def set_timeout(self, duration: SupportsFloat) -> None:
        """Sets the limit on each measurement's wall time."""
        self._set("timeout", duration)

    def get_batch_target_time(self) -> float:
        """How many seconds of GPU time the batch measurement runs for."""
        return self._live.settings.batch_target_time

    def set_batch_target_time(self, duration_seconds: SupportsFloat) -> None:
        """Sets how many seconds of GPU time the batch measurement runs for."""
        self._set("batch_target_time", duration_seconds)

    def get_throttle_threshold(self) -> float:
        """The fraction of the default SM clock under which a sample is discarded."""
        return self._live.settings.throttle_threshold

    def set_throttle_threshold(self, threshold_fraction: SupportsFloat) -> None:
        """Sets the fraction of the default SM clock under which a sample is discarded."""
        self._set("throttle_threshold", threshold_fraction)

    def get_run_once(self) -> bool:
        """Whether one sample is taken, with no warm-up."""
        return self._live.settings.run_once

    def set_run_once(self, run_once_flag: bool) -> None:
        """Sets whether one sample is taken, with no warm-up."""
        self._set("run_once", run_once_flag)

    def get_disable_blocking_kernel(self) -> bool:
        """Whether cold samples leave out the kernel that blocks the stream."""
        return self._live.settings.disable_blocking_kernel

    def set_disable_blocking_kernel(self, flag: bool) -> None:
        """Sets whether cold samples leave out the kernel that blocks the stream."""
        self._set("disable_blocking_kernel", flag)

    def get_blocking_kernel_timeout(self) -> float:
        """How long the blocking kernel waits for the launcher. A negative value means a day."""
        return self._live.settings.blocking_kernel_timeout

    def set_blocking_kernel_timeout(self, duration: SupportsFloat) -> None:
        """Sets how long the blocking kernel waits for the launcher. A negative time means a day."""
        self._set("blocking_kernel_timeout", duration)
        self._set("early_deadlock_check", False)
