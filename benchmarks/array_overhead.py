"""What one call costs on tiny host arrays, beside NumPy and torch."""

import threading
import time
from collections.abc import Callable

import numpy as np
import torch

import hostline as hl
from hostline import bench

COPY_TARGET_US = 1.5
TORCH_QUEUING_TARGET = 1.4


def microseconds(call: Callable[[], object]) -> float:
    return bench.measure(call, device="cpu").median * 1e6


def queuing_microseconds(x: object, y: object, calls: int = 200) -> float:
    """The time to queue one in-place call, behind a held stream so that none runs meanwhile."""
    stream, go = hl.device("cpu").create_stream(), threading.Event()
    hl.fill(x, 3), hl.fill(y, 0)
    hl.call(go.wait, stream=stream)
    time.sleep(0.001)
    start = time.perf_counter()
    for _ in range(calls):
        hl.call(np.negative, x, out=y, in_place=True, stream=stream)
    seconds = time.perf_counter() - start
    go.set()
    stream.synchronize()
    assert (np.from_dlpack(y) == -3).all()
    return seconds / calls * 1e6


def main() -> None:
    x, y = np.arange(16, dtype=np.float32).reshape(4, 4), np.empty((4, 4), np.float32)
    s, t, view = torch.from_numpy(x), torch.empty(4, 4), hl.asview(x)
    cases: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "copy, NumPy": (lambda: hl.copy(x, y), lambda: np.copyto(y, x)),
        "copy, torch": (lambda: hl.copy(s, t), lambda: t.copy_(s)),
        "transpose, NumPy": (lambda: hl.transpose(x), lambda: x.T.copy()),
        "transpose, torch": (lambda: hl.transpose(s), lambda: s.T.contiguous()),
        "import, torch": (lambda: hl.asview(s), lambda: np.from_dlpack(s)),
        "export, NumPy": (view.numpy, s.numpy),
    }
    hl.copy(x, y), hl.copy(s, t)
    for result in (y, t, hl.transpose(x).T, hl.transpose(s).T, hl.asview(s), view.numpy()):
        np.testing.assert_array_equal(np.from_dlpack(result), x)

    print(f"{'µs a call':<18}{'hostline':>10}{'peer':>8}")
    for name, (ours, peer) in cases.items():
        print(f"{name:<18}{microseconds(ours):>10.2f}{microseconds(peer):>8.2f}")
    print(f"The target for a copy of NumPy arrays is {COPY_TARGET_US} µs.")

    pairs = [np.empty(1024, np.float32) for _ in "xy"], [torch.empty(1024) for _ in "xy"]
    rounds = [[queuing_microseconds(x, y) for x, y in pairs] for _ in range(100)]
    with_numpy, with_torch = np.median(rounds, axis=0)
    print(
        f"Queuing a call takes {with_numpy:.2f} µs with NumPy arrays and {with_torch:.2f} with "
        f"tensors: {with_torch / with_numpy:.2f} times, for a target of {TORCH_QUEUING_TARGET}."
    )


if __name__ == "__main__":
    main()
