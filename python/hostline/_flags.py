"""Where memory lies, and what it may be used for."""

import enum


class MemoryType(enum.IntFlag):
    """Whose memory a buffer is, and who can reach it.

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
    """The host can reach it."""
    DEVICE_LOCAL = 4
    """The device's own memory."""
    DEVICE_VISIBLE = 8
    """The device can reach it. Host memory that a GPU reaches is pinned."""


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
    """Copies, fills and calls."""
    MAPPING = 2
    """Direct access by the host. Only host-visible memory keeps this flag."""
    SHARING = 4
    """Export to other processes."""
    DEFAULT = TRANSFER | MAPPING
