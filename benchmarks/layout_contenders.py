"""One transpose set up for hostline, for its peers and as a plain copy, on either device."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onednn
import torch
from layout_shapes import Case

import hostline as hl

PLAIN = "plain copy"
CPUS = len(os.sched_getaffinity(0))
POOL = ThreadPoolExecutor(CPUS)

jax.config.update("jax_enable_x64", True)


def nothing() -> None:
    pass


@dataclass
class Contender:
    """`run` starts the copy and returns its destination, which must come to hold `expected`."""

    name: str
    run: Callable[[], Any]
    expected: Any
    wait: Callable[[], Any] = nothing
    # Spoils the destination, so that an earlier contender's answer cannot pass for this one's.
    spoil: Callable[[], Any] = nothing
    # Without one, the answer must have the same bits.
    tolerance: float | None = None

    def check(self) -> None:
        self.spoil()
        result = self.run()
        self.wait()
        if hasattr(result, "__cuda_array_interface__"):
            result = torch.from_dlpack(result).cpu()
        actual = np.asarray(result)
        if self.tolerance is None:
            is_right = actual.flags.c_contiguous and same_bits(actual, self.expected)
        else:
            is_right = torch.allclose(
                torch.from_numpy(actual), torch.from_numpy(self.expected), 0, self.tolerance
            )
        if not is_right:
            raise SystemExit(f"{self.name} gave a wrong answer")


def same_bits(a: Any, b: Any) -> bool:
    return a.shape == b.shape and np.array_equal(a.view(np.uint8), b.view(np.uint8))


def noise(shape: tuple[int, ...], dtype: str) -> Any:
    """Random values with no NaN among them."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    words = np.random.default_rng(0).integers(0, 2**64, nbytes // 8 + 1, np.uint64)
    words &= 0x3F3F3F3F3F3F3F3F
    return words.view(np.uint8)[:nbytes].view(dtype).reshape(shape)


def sample(case: Case) -> tuple[Any, Any]:
    """An array, and its transpose by NumPy."""
    x = noise(case.shape, case.dtype)
    return x, x.transpose(case.perm).copy()


def assign(destination: Any, source: Any) -> Any:
    destination[...] = source
    return destination


def plain_copies(x: Any, out: Any) -> list[Contender]:
    """Every way at hand to copy a dense array on the CPU. The fastest of them counts."""
    t, t_out = torch.from_numpy(x), torch.from_numpy(out)
    slices = [np.array_split(array.ravel(), CPUS) for array in (out, x)]

    def copy_on_all_threads() -> Any:
        list(POOL.map(assign, *slices))
        return out

    runs: list[Callable[[], Any]] = [
        lambda: assign(out, x),
        copy_on_all_threads,
        lambda: t_out.copy_(t),
        lambda: hl.copy(x, out) or out,
    ]
    return [Contender(PLAIN, run, x, spoil=lambda: out.fill(0)) for run in runs]


def xla(x: Any, perm: tuple[int, ...], expected: Any, platform: str) -> Contender:
    """Transposes and converts. Donating the last result lets XLA write into existing memory too."""
    device, dtype = jax.devices(platform)[0], expected.dtype
    jitted = jax.jit(
        lambda x, _: x.transpose(perm).astype(dtype), donate_argnums=1, keep_unused=True
    )
    source, out = jax.device_put(x, device), jax.numpy.zeros(expected.shape, dtype, device=device)

    def run() -> Any:
        nonlocal out
        out = jitted(source, out)
        return out

    return Contender("XLA", run, expected, lambda: out.block_until_ready())


def on_cpu(case: Case, peers: bool, fresh: bool) -> list[Contender]:
    """Every contender reads the same memory, and all but XLA write the same."""
    (x, expected), perm = sample(case), case.perm
    out = np.empty_like(expected)
    t, t_out = torch.from_numpy(x), torch.from_numpy(out)

    def into_out(name: str, run: Callable[[], Any]) -> Contender:
        return Contender(name, run, expected, spoil=lambda: out.fill(0))

    contenders = plain_copies(x, out.reshape(x.shape))
    contenders.append(into_out("hostline", lambda: hl.transpose(x, perm, out=out)))
    if peers:
        contenders += [
            into_out("NumPy", lambda: assign(out, x.transpose(perm))),
            into_out("torch", lambda: t_out.copy_(t.permute(perm))),
            xla(x, perm, expected, "cpu"),
        ]
    if peers and (reorder := onednn.reorder(x.transpose(perm), out)):
        contenders.append(into_out("oneDNN", reorder))
    if fresh:
        contenders += [
            Contender("hostline fresh", lambda: hl.transpose(x, perm), expected),
            Contender("x.copy() fresh", x.copy, x),
        ]
    return contenders


def on_gpu(case: Case, peers: bool, fresh: bool) -> list[Contender]:
    (x, expected), perm = sample(case), case.perm
    t = torch.from_numpy(x).cuda()
    out = t.new_empty(expected.shape)
    flat = out.view(x.shape)

    def queued(name: str, run: Callable[[], Any], expected: Any = expected) -> Contender:
        return Contender(name, run, expected, torch.cuda.synchronize, out.zero_)

    contenders = [
        queued(PLAIN, lambda: flat.copy_(t), x),
        queued("hostline", lambda: hl.transpose(t, perm, out=out)),
    ]
    if peers:
        import cupy

        c, c_out = cupy.from_dlpack(t), cupy.from_dlpack(out)
        contenders += [
            queued("CuPy", lambda: cupy.copyto(c_out, c.transpose(perm)) or out),
            queued("torch", lambda: out.copy_(t.permute(perm))),
            xla(x, perm, expected, "gpu"),
        ]
    # torch.compile generates no code for complex numbers.
    if peers and not t.is_complex():
        torch.compiler.reset()
        compiled = torch.compile(lambda t: t.permute(perm).contiguous(), dynamic=False)
        contenders.append(queued("torch.compile", lambda: compiled(t)))
    if fresh:
        contenders.append(queued("hostline fresh", lambda: hl.transpose(t, perm)))
    return contenders


def across_the_bus(case: Case, upward: bool) -> list[Contender]:
    """A transposing copy between pinned memory and the GPU, beside a dense transfer."""
    x, expected = sample(case)
    t, out = torch.from_numpy(x), torch.from_numpy(np.empty_like(expected))
    t, out = (t.pin_memory(), out.cuda()) if upward else (t.cuda(), out.pin_memory())
    flat, stream = out.view(x.shape), torch.cuda.current_stream()
    runs = [
        (PLAIN, lambda: flat.copy_(t, non_blocking=True), x),
        ("hostline", lambda: hl.transpose(t, case.perm, out=out, stream=stream), expected),
    ]
    return [Contender(*run, torch.cuda.synchronize, out.zero_) for run in runs]
