"""The front end's calls into the measuring loops."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hostline import _core

from . import _tracers
from ._returned import Inspector
from ._trial import Trial
from .results import BenchmarkResultSummary

# Where PyPI's packages put CUPTI, by the major version of CUDA, newest first.
_CUPTI_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_cupti/lib"}


def gpus() -> list[dict[str, Any]]:
    """With exactly NVBench's keys, since its tools compare these lists."""
    return [
        {key: bool(v) if key == "ecc_state" else v for key, v in gpu.items() if key != "uuid"}
        for gpu in _core.bench_gpus()
    ]


def gpu_uuid(index: int) -> str:
    return str(_core.bench_gpus()[index]["uuid"])


def call_on(gpu: int | None, fn: Callable[[], object]) -> object:
    return fn() if gpu is None else _core.bench_call_on(gpu, fn)


def stream_handle(trial: Trial) -> int:
    if trial.stream_handle is None:
        trial.stream_handle = _core.bench_timed_stream(trial.device or 0).__cuda_stream__()[1]
    return trial.stream_handle


def mark(start: bool, usable: bool) -> None:
    if not usable:
        raise RuntimeError("this timer's launcher has returned, so it cannot be used any more")
    _core.bench_mark(start)


def run(
    trial: Trial,
    fn: Callable[..., object],
    args: tuple[object, ...],
    batched: bool,
    sync: bool,
    timer: bool,
) -> None:
    """Measures `fn(*args)`, and records the outcome in `trial`."""
    stream = None
    if not trial.settings.is_cpu_only:
        if trial.device is None:
            raise RuntimeError(
                "State.exec: there is no GPU; `hostline info` says why. To time code on the "
                "host, mark the benchmark with set_is_cpu_only(True)"
            )
        stream = _core.as_stream(stream_handle(trial))
        if stream.device.index != trial.device:
            raise ValueError(
                f"State.exec: the stream is on {stream.device.uri}, and the state on "
                f"cuda:{trial.device}; create it on state.get_device()"
            )
        if trial.wants_cupti:
            _load_cupti()
    inspector = Inspector()
    settings = vars(trial.settings) | {
        "batch": trial.settings.batch and batched,
        "sync": sync,
        "timer": timer,
        "cupti": trial.wants_cupti,
        "items": trial.element_count,
        "bytes": trial.global_memory_bytes,
        "inspect": inspector,
        # Only the warm-up, so that inspecting is in no sample.
        "inspections": 1,
    }
    if trial.samples is not None:
        trial.log("Warn", "exec was called again, and its results replace the earlier ones.")
    summaries, log, times, rates, trial.skip_reason = _tracers.untraced(
        lambda: _core.bench_run_state(fn, args, stream, settings), inspector.warnings
    )
    trial.summaries |= parse_summaries(summaries)
    trial.samples = array("f", times) or None
    trial.frequencies = array("f", rates) or None
    for level, text in (*(("Warn", warning) for warning in inspector.warnings), *log):
        trial.log(level, text)


def parse_summaries(rows: Iterable[Any]) -> dict[str, BenchmarkResultSummary]:
    summaries = {}
    for tag, name, hint, description, shown, value in rows:
        data = {"value": int(value) if hint == "sample_size" else value}
        hide = None if shown else "Hidden by default."
        # Interned, since the results of a long run hold each of these many times.
        tag, name, hint, description = map(sys.intern, (tag, name, hint, description))
        summaries[tag] = BenchmarkResultSummary(tag, name, hint, hide, description, data)
    return summaries


@functools.cache
def _load_cupti() -> None:
    """Loads the newest CUPTI that the driver can run.

    The dynamic loader finds PyPI's CUPTI by its name only once it has been opened by its path.
    """
    driver_version, _ = _core._describe_cuda()
    for major, folder in _CUPTI_FOLDERS.items():
        if major > driver_version // 1000:
            continue
        name = f"libcupti.so.{major}"
        for path in (name, *(Path(entry, folder, name) for entry in sys.path)):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path))
                return
