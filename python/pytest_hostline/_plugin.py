"""Gathers the tests' measurements, then saves, compares and prints them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hostline.bench import Measurement
    from hostline.bench.results import BenchmarkResult


class Benchmark:
    """The value of the `hostline_benchmark` fixture."""

    def __init__(self, test: pytest.Item, records: list[dict[str, Any]]) -> None:
        self._test, self._records = test, records
        self._uses: Counter[str | None] = Counter()

    def __call__(
        self, fn: Callable[[], object], *, name: str | None = None, **options: Any
    ) -> Measurement:
        """Returns `hostline.bench.measure(fn, **options)`, and records it."""
        __tracebackhide__ = True
        from hostline.bench import _suite, measure

        measurement = measure(fn, **options)
        title = _name_of(self._test) + ("" if name is None else f"/{name}")
        self._uses[name] += 1
        title += f" #{self._uses[name]}" if self._uses[name] > 1 else ""
        parameters: dict[str, Any] = {}
        for values, case in _cases_of(self._test):
            parameters |= _suite.axis_values(values, case)
        self._records.append(_suite.record(title, parameters, measurement))
        return measurement


def _cases_of(test: pytest.Item) -> list[tuple[dict[str, object], str]]:
    """For each `parametrize` or fixture that gives `test` parameters: those, and their id."""
    if (spec := getattr(test, "callspec", None)) is None:
        return []
    leaders: dict[str, str] = {}
    for mark in test.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        leaders |= dict.fromkeys(names, names[0])
    groups: dict[str, dict[str, object]] = {}
    for name, value in spec.params.items():
        groups.setdefault(leaders.get(name, name), {})[name] = value
    # pytest publishes only the ids' sum, which stands in where they cannot be told apart.
    ids = getattr(spec, "_idlist", ())
    if len(ids) != len(groups):
        return [(spec.params, spec.id)]
    return list(zip(groups.values(), ids, strict=True))


def _name_of(test: pytest.Item) -> str:
    """Like its node id, less its parameters, and with only those folders that are packages.

    Node ids start at pytest's root folder, which moves when an option names a file outside it.
    """
    packages = itertools.takewhile(lambda it: (it / "__init__.py").exists(), test.path.parents)
    path = "/".join([*reversed([package.name for package in packages]), test.path.name])
    classes = (node.name for node in test.listchain() if isinstance(node, pytest.Class))
    return "::".join([path, *classes, getattr(test, "originalname", test.name)])


class Session:
    """The hooks of the process that reports. Bad options end the run before any test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._records: list[dict[str, Any]] = []
        self._paths: dict[str, str] = {}
        self._clash: str | None = None
        self._sections: list[tuple[str, str]] = []
        self._failures: list[str] = []
        self._output, self._ref_path = (self._path(name) for name in ("json", "compare"))
        self._ref: BenchmarkResult | None = None
        self._threshold: float | None = None
        self._check_options()

    def _path(self, option: str) -> Path | None:
        text = self._config.getoption(f"hostline_{option}")
        return None if text is None else self._config.invocation_params.dir / text

    def _check_options(self) -> None:
        threshold = self._config.getoption("hostline_threshold")
        if (self._output, self._ref_path, threshold) == (None, None, None):
            return
        from hostline.bench import NVBenchRuntimeError, _commands, _files, _timing
        from hostline.bench._errors import blamed_on

        try:
            with blamed_on("--hostline-threshold"):
                self._threshold = (
                    None if threshold is None else _commands.parse_threshold(threshold)
                )
            with blamed_on("--hostline-compare"):
                self._ref = None if self._ref_path is None else _timing.read(self._ref_path)
            with blamed_on("--hostline-json"):
                if self._output is not None:
                    _files.check_writable(self._output)
        except NVBenchRuntimeError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        path = report.nodeid.partition("::")[0]
        for record in getattr(report, "hostline_records", ()):
            self._records.append(record)
            first = self._paths.setdefault(record["benchmark"], path)
            if first != path and (self._output or self._ref_path):
                self._clash = (
                    f"{first} and {path} both have a benchmark {record['benchmark']}, which a "
                    "result file could not tell apart; rename one, or make their folders packages"
                )

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.getoption("collectonly"):
            return
        ran_to_its_end = exitstatus in (
            pytest.ExitCode.OK,
            pytest.ExitCode.TESTS_FAILED,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ) and not (session.shouldfail or session.shouldstop)
        if not self._records and self._ref is None and self._output is None:
            return
        from hostline.bench import _suite

        root = _suite.document(self._records, ["pytest", *self._config.invocation_params.args])
        results = _suite.results(root)
        if self._records:
            self._sections.append(("benchmarks", _suite.tables(results)))
        if self._clash:
            self._failures.append(self._clash)
        elif self._ref is not None and ran_to_its_end:
            self._compare(self._ref, results)
        if self._output is not None and not self._clash:
            passed = ran_to_its_end and not self._failures and not session.testsfailed
            self._save(self._output, root, passed)
        if self._failures and ran_to_its_end:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _compare(self, ref: BenchmarkResult, results: BenchmarkResult) -> None:
        from hostline.bench import compare

        threshold = {} if self._threshold is None else {"threshold": self._threshold}
        rows = compare(ref, results, **threshold)
        self._sections.append((f"compared with {self._ref_path}", str(rows)))
        for row in rows.regressions:
            title = f"{row.benchmark} {row.state}".strip()
            self._failures.append(f"{row.status} {title}: {row.change or 0:+.1%}")
        if not self._config.getoption("hostline_allow_missing"):
            self._failures += (
                f"MISSING {title}: not timed; if that is meant, pass --hostline-allow-missing"
                for title in rows.missing
            )
        if not self._failures and all(row.status == "NO DATA" for row in rows):
            self._failures.append(f"NO DATA: this run has no benchmark of {self._ref_path}")

    def _save(self, path: Path, root: dict[str, Any], passed: bool) -> None:
        from hostline.bench import _suite

        is_ref = self._ref_path is not None and path.resolve() == self._ref_path.resolve()
        if path.is_file() and not self._records:
            note = f"{path} is left as it was, since nothing was measured."
        elif is_ref and not passed:
            note = f"{path} is left as it was, since it is the reference and this run did not pass."
        else:
            try:
                _suite.write(path, root)
            except OSError as error:
                self._failures.append(f"--hostline-json: {error}")
                return
            note = f"The results are in {path}."
        self._sections.append(("results", note))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for title, text in self._sections:
            terminalreporter.section(f"hostline: {title}")
            terminalreporter.write_line(text.rstrip("\n"))
        if self._failures:
            from hostline.bench._text import printable

            terminalreporter.section("hostline: failed", red=True, bold=True)
            for line in self._failures:
                terminalreporter.write_line(printable(line), red=True)
