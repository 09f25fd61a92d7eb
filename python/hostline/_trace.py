"""The Python side of `Device.trace` and `Device.profile`."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from hostline._core import Device
from hostline._methods import method_of
from hostline._typing import NumPyArray, PathLike

# A device of `hostline.device` can be asked for again, so its object and its sink must stay.
_kept_devices: set[Device] = set()
# The hooks keep these globals for ever. Python empties them at exit only if their module lives too.
_module = sys.modules[__name__]


def keep_device(device: Device) -> None:
    _kept_devices.add(device)


def debug_sink(device: Device, key: str, *arrays: NumPyArray) -> None:
    """Gives one trace to the sink that the device has now."""
    sink = device.debug_sink
    (_print if sink is None else sink)(key, list(arrays))


def _print(key: str, arrays: list[NumPyArray]) -> None:
    lines = [f"=== {key} ===", *(f"{array.dtype} {array.shape}\n{array}" for array in arrays)]
    print("\n".join(lines), file=sys.stderr, flush=True)


@method_of(Device)
def profile(self: Device, path: PathLike, mode: str = "device") -> AbstractContextManager[None]:
    """Traces a `with` block, by calling `begin_profiling` before it and `end_profiling` after it.

    After Ctrl-C the trace ends at once, with the work that has finished by then.
    """
    return _profile(self, path, mode)


@contextmanager
def _profile(device: Device, path: PathLike, mode: str) -> Iterator[None]:
    device.begin_profiling(path, mode)
    try:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException:
            device.end_profiling()
            raise
        device.end_profiling()
    except KeyboardInterrupt:
        device._end_profiling_now()
        raise
