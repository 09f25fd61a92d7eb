"""hostline's pytest plugin: the `hostline_benchmark` fixture, and the options that go with it.

pytest imports this module in every run. So it stands outside the `hostline` package, and imports
that, and NumPy with it, only once the fixture or one of the options is used.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ._plugin import Benchmark

_RECORDS = "hostline_records"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hostline", "benchmarks with the hostline_benchmark fixture")
    group.addoption("--hostline-json", metavar="FILE", help="write the results to FILE")
    group.addoption(
        "--hostline-compare",
        metavar="REF",
        help="fail if a benchmark is slower than in the result file REF, or has vanished",
    )
    group.addoption(
        "--hostline-threshold", metavar="PERCENT", help="the smallest change that counts (2.5)"
    )
    group.addoption(
        "--hostline-allow-missing",
        action="store_true",
        help="pass even if benchmarks of REF were not run, as with -k",
    )


def pytest_configure(config: pytest.Config) -> None:
    # Only the process that reports keeps results; xdist's workers send theirs to it.
    if not hasattr(config, "workerinput"):
        from ._plugin import Session

        config.pluginmanager.register(Session(config), "hostline-benchmarks")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    if records := vars(item).get(_RECORDS):
        setattr(outcome.get_result(), _RECORDS, records.copy())
        records.clear()


@pytest.fixture
def hostline_benchmark(request: pytest.FixtureRequest) -> Benchmark:
    """Times a callable, as `hostline.bench.measure` does, and records the figure for this test.

    Call it as `hostline_benchmark(fn)`, with any keywords of `measure`. If one test makes several
    measurements, give each a `name=`.

    Each parameter of a parametrized test becomes an axis in the results. A number, a string, a
    dtype or a shape is recorded by its value. Any other object is recorded by its pytest id.

    - `--hostline-json FILE` saves the figures.
    - `--hostline-compare REF` compares them with the file REF. pytest then exits with status 1 if a
      measurement is slower than in REF, or if REF has one that this run lacks.
    - If FILE and REF are the same file, only a run that passes replaces it.

    A benchmark that a test registers with `bench.register` is removed when that test ends.
    """
    from ._plugin import Benchmark

    return Benchmark(request.node, vars(request.node).setdefault(_RECORDS, []))


@pytest.fixture(autouse=True)
def _hostline_registry() -> Iterator[None]:
    """Drops the benchmarks that a test registers. Those of modules and wider fixtures stay."""
    name = "hostline.bench._benchmark"
    before = sys.modules[name].registry.saved() if name in sys.modules else None
    yield
    if name in sys.modules:
        sys.modules[name].registry.restore(before)
