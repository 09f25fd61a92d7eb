"""Gives a CUDA graph that hostline captures a private pool of torch's memory."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from hostline._versions import private_parts


@contextlib.contextmanager
def allocating_from(pool: Any, index: int, owner: object) -> Iterator[None]:
    """In the block, this thread's tensors on GPU `index` come from `pool`, which `owner` keeps.

    These are the calls that `torch.cuda.MemPool` makes. That class cannot be used: it refuses a
    capture that is not torch's, and its destructor waits for the GPU while it holds the GIL.
    """
    with private_parts(torch):
        begin = torch._C._cuda_beginAllocateCurrentThreadToPool
        end, release = torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool
    begin(index, pool)
    weakref.finalize(owner, release, index, pool).atexit = False
    try:
        yield
    finally:
        end(index, pool)
