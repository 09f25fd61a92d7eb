"""A pytest plugin that reads what the stand-in has noted during a test, in any of its processes."""

import collections
import os
import tempfile

import pytest

AFFECTED = ("standin_made_a_choice", True)


class Journal:
    """Make it before the stand-in is loaded."""

    def __init__(self, config):
        self._file = tempfile.NamedTemporaryFile("r", prefix="standin-journal-")  # noqa: SIM115
        self._list = config.getoption("--list-affected")
        self._affected = []
        config.add_cleanup(self._file.close)
        os.environ["STANDIN_JOURNAL"] = self._file.name

    @pytest.fixture(autouse=True)
    def clean_journal(self, request):
        """Fails a test in which hostline called the driver with the GIL, or a kernel was skipped.

        The marks `times_gpu` and `skips_kernels` allow them.
        """
        yield
        lines = collections.Counter(self._file.read().splitlines())
        if lines.pop("choice", 0):
            request.node.user_properties.append(AFFECTED)
        calls = [line for line in list(lines) if line.startswith("gil ") and lines.pop(line)]
        if calls and not request.node.get_closest_marker("times_gpu"):
            pytest.fail(f"hostline held the GIL in calls that another thread can hold up: {calls}")
        if lines and not request.node.get_closest_marker("skips_kernels"):
            listing = "".join(f"\n  {line} ({count} times)" for line, count in lines.items())
            pytest.fail(f"the answer may rest on kernels that the stand-in cannot run:{listing}")

    def pytest_runtest_logreport(self, report):
        if AFFECTED in map(tuple, report.user_properties):
            self._affected.append(report.nodeid)

    def pytest_sessionfinish(self, session):
        # With xdist, the first process has the reports of all the workers.
        if self._list and not hasattr(session.config, "workerinput"):
            self._list.write_text("".join(f"{test}\n" for test in self._affected))
