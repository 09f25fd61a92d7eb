"""`hostline info`: what a bug report needs."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import hostline
from hostline import _core

_SETTINGS = (
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "HOSTLINE_SIMD",
    "HOSTLINE_THREADS",
)


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("info", help="print versions, devices and CPU settings")
    parser.set_defaults(run=_run)


def _run(_: argparse.Namespace) -> int:
    print_facts()
    return 0


def print_facts() -> dict[str, str]:
    """Prints each as it is found, so that a driver that hangs does not hide the others."""
    facts = {}
    try:
        for label, value in _facts():
            facts[label] = str(value)
            print(f"{label:<10} {value}", flush=True)
    except ValueError as error:
        raise SystemExit(f"hostline {error}") from None
    return facts


def _facts() -> Iterator[tuple[str, object]]:
    yield "hostline", hostline.__version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    for package in ("numpy", "ml_dtypes", "torch", "cupy-cuda13x", "jax"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield package, metadata.version(package)
    if settings := [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]:
        yield "settings", " ".join(settings)
    yield "cpu", hostline.device("cpu").name
    simd, threads = _core._describe_cpu()
    yield "simd", simd
    yield "threads", threads
    try:
        version, gpus = _core._describe_cuda()
    except hostline.DeviceError as error:
        yield "cuda", str(error).removeprefix("info: ")
        return
    yield "cuda", f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}"
    for index, (name, uuid) in enumerate(gpus):
        yield f"cuda:{index}", f"{name} ({uuid})"
