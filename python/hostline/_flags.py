"""Where memory lies, and what it may be used for."""

import enum


class MemoryType(enum.IntFlag):
    """Flags for where a buffer's memory is, and whether the host and the device can access it.

    A buffer has at least the flags that were asked for. On the CPU all memory is the host's. On a
    GPU:

    | Asked for | Memory |
    |---|---|
    | Nothing, `DEVICE_LOCAL` or `DEVICE_VISIBLE` | The GPU's |
    | `DEVICE_VISIBLE` with a `HOST_` flag | Pinned host memory |
    | `HOST_` flags alone | Ordinary host memory |
    | `DEVICE_LOCAL` with a `HOST_` flag | `ValueError` |

    The `device` of host memory is the CPU, whichever allocator made it.
    """

    __module__ = "hostline"

    HOST_LOCAL = 1
    """The host's own memory."""
    HOST_VISIBLE = 2
    """The host can access the memory."""
    DEVICE_LOCAL = 4
    """The device's own memory."""
    DEVICE_VISIBLE = 8
    """The device can access the memory. For a GPU, host memory with this flag is pinned."""


class BufferUsage(enum.IntFlag):
    """What a buffer may be used for. Any other use is refused.

    - Without `TRANSFER`, queuing work on the buffer raises `ValueError`.
    - Without `MAPPING`, a buffer in host memory raises `BufferError` from `map`, `numpy`, the
      buffer protocol and DLPack.
    - Without `SHARING`, `export` raises `BufferError`, and pickling raises `TypeError`.
      `shareable=True` adds that flag.

    A GPU's own memory cannot be mapped, so a buffer there never has `MAPPING`, even with `DEFAULT`.
    Asking for `MAPPING` without `TRANSFER` is an error there. Exporting such a buffer through
    DLPack needs no flag.
    """

    __module__ = "hostline"

    TRANSFER = 1
    """The buffer can be used in copies, fills and calls."""
    MAPPING = 2
    """The host can access the buffer directly. Only host-visible memory keeps this flag."""
    SHARING = 4
    """The buffer can be exported to other processes."""
    DEFAULT = TRANSFER | MAPPING
