"""The Python side of `CommandBuffer.launch`: the frameworks' current streams and memory pools."""

import contextlib
import contextvars
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from hostline._core import CommandBuffer, Stream


def cupy_stream(cuda: Any, stream: Stream) -> Any:
    """`stream` for `cupy.cuda`, whose current GPU is the stream's. CuPy 14 has the newer way."""
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(stream)
    return cuda.ExternalStream(stream.__cuda_stream__()[1])


class Pools:
    """What torch and CuPy allocate for one graph, which no other work may be given."""

    def __init__(self) -> None:
        self.of_torch: Any = None
        self.of_cupy: Any = None

    @contextlib.contextmanager
    def for_torch(self, torch: Any, stream: Stream) -> Iterator[None]:
        from hostline._torch.private import pools

        index = stream.device.index
        current = torch.cuda.ExternalStream(stream.__cuda_stream__()[1], index)
        with torch.cuda.device(index), torch.cuda.stream(current):
            pool = self.of_torch = self.of_torch or torch.cuda.graph_pool_handle()
            with pools.allocating_from(pool, index, owner=self):
                yield

    @contextlib.contextmanager
    def for_cupy(self, cuda: Any, stream: Stream) -> Iterator[None]:
        pool = self.of_cupy = self.of_cupy or cuda.MemoryPool()
        gpu = cuda.Device(stream.device.index)
        with gpu, cuda.using_allocator(pool.malloc), cupy_stream(cuda, stream):
            yield


_pools: weakref.WeakKeyDictionary[CommandBuffer, Pools] = weakref.WeakKeyDictionary()


class Launch:
    """One recorded function. The launches of a command buffer share their pools."""

    def __init__(self, commands: CommandBuffer, function: Callable[[Stream], object]) -> None:
        self.function = function
        self.context = contextvars.copy_context()
        is_on_gpu = commands.device.kind != "cpu"
        self.pools = _pools.setdefault(commands, Pools()) if is_on_gpu else None

    def __call__(self, stream: Stream) -> object:
        if self.pools is None:
            return self.context.copy().run(self.function, stream)
        with contextlib.ExitStack() as stack:
            if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
                stack.enter_context(self.pools.for_torch(torch, stream))
            if cupy := sys.modules.get("cupy"):
                stack.enter_context(self.pools.for_cupy(cupy.cuda, stream))
            return self.context.copy().run(self.function, stream)
