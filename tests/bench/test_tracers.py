"""A tracer or a profiler is not in the times, and works again afterwards."""

import cProfile
import pstats
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from hostline import bench

QUICK = {"device": "cpu", "min_time": 0, "max_time": 0}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def work():
    return 1


@pytest.fixture(params=["measure", "compare_functions", "exec"])
def time_it(request, run):
    """Times a function in each way, and returns how many of its calls a tracer should see."""

    def time_it(fn):
        if request.param == "exec":
            bench.register(lambda state: state.exec(lambda _: fn())).set_is_cpu_only(True)
            run()
            return 0
        if request.param == "measure":
            bench.measure(fn, **QUICK)
        else:
            bench.compare_functions(int, fn, **QUICK)
        return 1

    return time_it


def counter_of_work(calls):
    def hook(frame, event, _):
        if frame.f_code is work.__code__ and event == "call":
            calls.append(1)

    return hook


@pytest.mark.parametrize("kind", ["trace", "profile"])
def test_a_hook_sees_no_timed_call(time_it, kind):
    calls, install, before = [], getattr(sys, f"set{kind}"), getattr(sys, f"get{kind}")()
    install(counter_of_work(calls))
    try:
        untimed = time_it(work)
        work()
    finally:
        install(before)
    assert len(calls) == untimed + 1


def test_threads_that_the_function_starts_are_not_traced(time_it):
    def in_a_thread():
        (thread := threading.Thread(target=work)).start()
        thread.join()

    calls, before = [], threading.gettrace()
    threading.settrace(counter_of_work(calls))
    try:
        time_it(in_a_thread)
        in_a_thread()
    finally:
        threading.settrace(before)
    assert len(calls) == 1


def test_cprofile_sees_no_timed_call(time_it):
    with cProfile.Profile() as profile:
        untimed = time_it(work)
        work()
    counts = {name: row[0] for (_, _, name), row in pstats.Stats(profile).stats.items()}
    assert counts["work"] == untimed + 1


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
@pytest.mark.parametrize("is_local", [False, True])
def test_a_monitoring_tool_sees_no_timed_call(time_it, is_local):
    monitoring, tool, lines = sys.monitoring, 4, []
    monitoring.use_tool_id(tool, "test")
    line = monitoring.events.LINE
    monitoring.register_callback(tool, line, lambda code, _: lines.append(code))
    monitoring.set_local_events(tool, work.__code__, line * is_local)
    monitoring.set_events(tool, line * (not is_local))
    try:
        untimed = time_it(work)
        work()
    finally:
        monitoring.set_events(tool, 0)
        monitoring.set_local_events(tool, work.__code__, 0)
        monitoring.free_tool_id(tool)
    assert lines.count(work.__code__) == untimed + 1


def test_a_tracer_comes_back_after_an_error():
    def fails_when_timed():
        if sys.gettrace() is None:
            raise ZeroDivisionError

    hook, before = counter_of_work([]), sys.gettrace()
    sys.settrace(hook)
    try:
        with pytest.raises(ZeroDivisionError):
            bench.measure(fails_when_timed, **QUICK)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)


def test_tracemalloc_cannot_be_paused_and_gets_a_warning():
    tracemalloc.start()
    try:
        assert "tracemalloc" in " ".join(bench.measure(work, **QUICK).warnings)
    finally:
        tracemalloc.stop()


def test_a_thread_that_was_already_traced_gets_a_warning():
    def tracer(*_):
        return tracer

    def pooled():
        return pool.submit(sum, range(200_000)).result()

    before = threading.gettrace()
    threading.settrace(tracer)
    try:
        with ThreadPoolExecutor(1) as pool:
            pooled()
            assert "another busy thread" in " ".join(bench.measure(pooled, **QUICK).warnings)
    finally:
        threading.settrace(before)
