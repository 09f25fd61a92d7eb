"""A benchmark gate for CI: the job fails when a change makes `top_k` slower.

    git checkout main && pytest examples/benchmark_gate --hostline-json /tmp/main.json
    git checkout - && pytest examples/benchmark_gate --hostline-compare /tmp/main.json

Run both in one job, so that they share a machine. The last test needs no earlier run, and holds on
a busy machine too.
"""

import numpy as np
import pytest

from hostline import bench


def top_k(scores, k):
    """The code under test: the indices of the k largest scores, largest first."""
    best = np.argpartition(scores, -k)[-k:]
    return best[np.argsort(scores[best])[::-1]]


def top_k_by_sorting(scores, k):
    return np.argsort(scores)[::-1][:k]


@pytest.fixture(params=[4_000, 128_000])
def scores(request):
    return np.random.default_rng(0).random(request.param)


@pytest.mark.parametrize("k", [1, 50])
def test_top_k(hostline_benchmark, scores, k):
    assert list(top_k(scores, k)) == list(top_k_by_sorting(scores, k))
    hostline_benchmark(lambda: top_k(scores, k), device="cpu")


def test_top_k_is_no_slower_than_sorting(scores):
    result = bench.compare_functions(
        lambda: top_k_by_sorting(scores, 50), lambda: top_k(scores, 50), device="cpu"
    )
    assert result.status != "SLOW", result
