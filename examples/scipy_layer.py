"""Trains a small model through a SciPy solver: non-negative least squares as a layer.

The model learns a dictionary of spectra, and explains each signal as a non-negative mix of them.
SciPy finds the mix on the host. Its gradient comes from the conditions that hold at the solution.
"""

import argparse
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

from hostline.torch import pure_callback

CHANNELS, SPECTRA, BATCH = 24, 4, 32


def solve(dictionary: Any, signals: Any) -> Any:
    """For each signal, the mix x >= 0 that brings `dictionary @ x` closest to it."""
    return np.array([nnls(dictionary, signal)[0] for signal in signals], signals.dtype)


def solve_vjp(dictionary: Any, signals: Any, cotangents: Any) -> tuple[Any, Any]:
    """Near a solution its zeros stay zero, and the rest is ordinary least squares."""
    for_dictionary, for_signals = np.zeros_like(dictionary), np.zeros_like(signals)
    for row, mix in enumerate(solve(dictionary, signals)):
        used = mix > 0
        active, residual = dictionary[:, used], signals[row] - dictionary @ mix
        adjoint = np.linalg.solve(active.T @ active, cotangents[row, used])
        for_signals[row] = active @ adjoint
        for_dictionary[:, used] += np.outer(residual, adjoint)
        for_dictionary[:, used] -= np.outer(for_signals[row], mix[used])
    return for_dictionary, for_signals


def unmix(dictionary: torch.Tensor, signals: torch.Tensor) -> torch.Tensor:
    like = signals.new_empty((len(signals), dictionary.shape[1]), device="meta")
    return pure_callback(solve, like, dictionary, signals, vjp=solve_vjp)


def loss_of(dictionary: torch.Tensor, signals: torch.Tensor, mixes: torch.Tensor) -> torch.Tensor:
    """The dictionary enters only through the solver, so all that it learns comes through there."""
    return (unmix(dictionary, signals) - mixes).square().mean()


def train(device: str, steps: int, compiled: bool) -> list[float]:
    random = torch.Generator().manual_seed(0)
    truth = torch.rand(CHANNELS, SPECTRA, generator=random)
    dictionary = torch.rand(CHANNELS, SPECTRA, generator=random).to(device).requires_grad_()
    optimizer = torch.optim.Adam([dictionary], lr=0.03)
    step = torch.compile(loss_of, fullgraph=True) if compiled else loss_of
    losses = []
    for _ in range(steps):
        mixes = torch.randn(BATCH, SPECTRA, generator=random).relu()
        signals = mixes @ truth.T + 0.01 * torch.randn(BATCH, CHANNELS, generator=random)
        optimizer.zero_grad()
        loss = step(dictionary, signals.to(device), mixes.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    options = parser.parse_args()
    for number, loss in enumerate(train(options.device, options.steps, options.compile), 1):
        if number == 1 or number % 10 == 0:
            print(f"step {number:4}  loss {loss:.5f}")


if __name__ == "__main__":
    main()
