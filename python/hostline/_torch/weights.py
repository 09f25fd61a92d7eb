"""Gives a module's weights to another process, or to a copy, without a second copy of their bytes.

Weights that lie unchanged in a memory-mapped file are mapped again from that file. For another
process, the rest are moved once into a shareable buffer, which both processes then use.
"""

import copy
import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch

from hostline._core import Buffer
from hostline._isolated.pickled_call import PickledCall

_ALIGNMENT = 64
# The heap is trimmed each time that this many bytes of weights have left it.
_TRIM_BYTES = 256 << 20


class _Region(NamedTuple):
    """A range of this process's addresses whose bytes another process can reach too."""

    start: int
    end: int
    origin: str | Buffer
    """The path of a file, or a shareable buffer."""
    offset: int
    """Where `start` lies in the origin."""
    can_change: bool = True
    """False if writes to this memory never reach the origin."""


def tensors_of(module: Any) -> list[Any]:
    """The plain host tensors that a module and its children hold, each once."""
    if not isinstance(module, torch.nn.Module):
        return []
    attributes = [value for child in module.modules() for value in vars(child).values()]
    found = {
        id(value): value
        for value in (*module.parameters(), *module.buffers(), *attributes)
        if type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout == torch.strided
        and not value.is_quantized
        and value.numel()
    }
    return list(found.values())


def map_again(module: Any, memo: dict[int, Any]) -> None:
    """Prepares `deepcopy`'s memo, so that the copies of mapped weights are mapped too."""
    regions = [region for region in _mapped_files() if not region.can_change]
    tensors = [tensor for tensor in tensors_of(module) if id(tensor) not in memo]
    memo.update(_reopened(tensors, regions, lambda function, *args: function(*args)))


class SharedWeights:
    """Keeps one module's weights where another process can reach them."""

    # Modules may have a tensor in common. If each moved it to a buffer of its own, each move would
    # take it away from the other's process.
    _all: ClassVar["weakref.WeakSet[SharedWeights]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self._buffers: list[_Region] = []
        self.unshared: list[Any] = []
        """The weights that are mapped privately, so that a write reaches no other process."""

    def share(self, module: Any) -> Any:
        """Returns an object that another process unpickles as the module, on the same memory.

        Only one thread at a time may call this, on any instance.
        """
        if not isinstance(module, torch.nn.Module):
            return module
        tensors, files = tensors_of(module), list(_mapped_files())
        self._all.add(self)
        buffers = {it.start: it for other in self._all for it in other._buffers}.values()
        self._buffers = [it for it in buffers if any(_find(t, [it]) for t in tensors)]
        if private := [it for it in tensors if not _find(it, [*self._buffers, *files])]:
            self._buffers.append(_move_to_new_buffer(private))
        shared = [*self._buffers, *(it for it in files if it.can_change)]
        self.unshared = [it for it in tensors if not _find(it, shared)]
        return copy.deepcopy(module, _reopened(tensors, [*self._buffers, *files], PickledCall))


def _mapped_files() -> Iterator[_Region]:
    """This process's mappings that still show what their files hold."""
    region = None
    with open("/proc/self/smaps", errors="surrogateescape") as lines:
        for line in lines:
            words = line.rstrip("\n").split(maxsplit=5)
            if not words[0].endswith(":"):
                # A mapping starts with its addresses, permissions, offset, device, inode and path.
                start, end = (int(address, 16) for address in words[0].split("-"))
                is_file = len(words) == 6 and os.path.isabs(words[5]) and os.path.isfile(words[5])
                can_change = words[1][1] == "w" and words[1][3] == "s"
                region = _Region(start, end, words[-1], int(words[2], 16), can_change)
                region = region if is_file else None
            elif words[0] in ("Anonymous:", "Swap:") and int(words[1]):
                region = None  # Some of its pages have been written, and are now private.
            elif words[0] == "VmFlags:" and region is not None:  # This is a mapping's last line.
                yield region


def _find(tensor: Any, regions: list[_Region]) -> _Region | None:
    """The region that holds all of the tensor's storage."""
    storage = tensor.untyped_storage()
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return next((it for it in regions if it.start <= start and end <= it.end), None)


def _move_to_new_buffer(tensors: list[Any]) -> _Region:
    # Tensors that share a storage go on sharing it.
    groups: dict[tuple[int, int], list[Any]] = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        groups.setdefault((storage.data_ptr(), storage.nbytes()), []).append(tensor)
    sizes = [-(-nbytes // _ALIGNMENT) * _ALIGNMENT for _, nbytes in groups]
    buffer = Buffer(sum(sizes), "cpu", shareable=True)
    whole, offset = _open(buffer), 0
    for ((_, nbytes), group), size in zip(groups.items(), sizes, strict=True):
        storage = _slice(whole, offset, nbytes).copy_(group[0].untyped_storage())
        for tensor in group:
            tensor.data = _tensor(storage, *_layout_of(tensor))
        if offset % _TRIM_BYTES + size >= _TRIM_BYTES:
            _trim_heap()
        offset += size
    _trim_heap()
    return _Region(whole.data_ptr(), whole.data_ptr() + buffer.nbytes, buffer, 0)


def _trim_heap() -> None:
    """Returns free memory to the system. glibc would keep tensors of up to 32 MiB resident."""
    ctypes.CDLL(None).malloc_trim(0)


def _reopened(tensors: list[Any], regions: list[_Region], call: Callable[..., Any]) -> Any:
    """For each tensor that lies in a region, by `id`, a new tensor made from the region's origin.

    Every step goes through `call`, which either makes it now or puts it off until unpickling.
    """
    origins: dict[int | str, Any] = {}
    storages: dict[tuple[int, int], Any] = {}
    reopened = {}
    for tensor in tensors:
        if (region := _find(tensor, regions)) is None:
            continue
        name = region.origin if isinstance(region.origin, str) else id(region.origin)
        if name not in origins:
            origins[name] = call(_open, region.origin)
        start, nbytes = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        if (start, nbytes) not in storages:
            offset = region.offset + start - region.start
            storages[start, nbytes] = call(_slice, origins[name], offset, nbytes)
        data = call(_tensor, storages[start, nbytes], *_layout_of(tensor))
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        reopened[id(tensor)] = call(_finish, data, is_parameter, tensor.requires_grad, vars(tensor))
    return reopened


def _open(origin: str | Buffer) -> Any:
    """All of a file or a buffer as a storage. A file is mapped so that writes stay private."""
    if isinstance(origin, str):
        return torch.UntypedStorage.from_file(origin, False, os.path.getsize(origin))
    return torch.from_dlpack(origin.view(origin.nbytes, "uint8")).untyped_storage()


def _slice(storage: Any, offset: int, nbytes: int) -> Any:
    return storage[offset : offset + nbytes]


def _layout_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _tensor(storage: Any, dtype: Any, *layout: Any) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def _finish(data: Any, is_parameter: bool, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    tensor = torch.nn.Parameter(data, requires_grad) if is_parameter else data
    vars(tensor).update(attributes)
    return tensor
