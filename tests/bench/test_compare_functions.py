"""`bench.compare_functions`."""

import itertools
import pickle
import time

import pytest

import cuda_driver as cu
from hostline import bench

QUICK = {"min_time": 0, "max_time": 0}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("factor", "options", "status"),
    [
        (1.05, {}, "SLOW"),
        (1.05, {"threshold": 6}, "SAME"),
        (1.0, {"graph": False}, "SAME"),
        (0.9, {"cache": "cold"}, "FAST"),
    ],
)
def test_the_ratio_of_two_kernels(virtual_clock, factor, options, status):
    stream = cu.Stream()
    ref, new = (lambda f=f: cu.spin(stream, round(2e5 * f)) for f in (1, factor))
    result = bench.compare_functions(ref, new, stream=stream, **options, **QUICK)
    assert (result.status, result.new.device) == (status, "cuda:0")
    assert result.interval[0] <= result.ratio <= result.interval[1]
    assert (result.ratio, result.ref.median) == pytest.approx((factor, 200e-6), rel=2e-3)
    assert repr(pickle.loads(pickle.dumps(result))).startswith(f"{status}: {factor:.3f} times")


@pytest.mark.parametrize(("factor", "status"), [(1, "SAME"), (1.05, "SLOW")])
def test_a_machine_that_changes_speed_leaves_the_verdict_alone(virtual_clock, factor, status):
    stream, calls = cu.Stream(), itertools.count()

    def work(scale):
        call = next(calls)
        # It keeps getting slower, and now and then something interrupts it.
        cu.spin(stream, round(2e5 * scale * 1.002**call * (5 if call % 23 == 0 else 1)))

    functions = lambda: work(1), lambda: work(factor)
    options = {"graph": False, "min_time": 0, "max_time": 600}
    result = bench.compare_functions(*functions, stream=stream, **options)
    assert (result.status, result.ratio) == (status, pytest.approx(factor, abs=0.011))


def test_if_one_cannot_be_captured_neither_is(virtual_clock):
    stream = cu.Stream()
    functions = lambda: cu.spin(stream, 9000), lambda: (cu.spin(stream, 9000), stream.synchronize())
    with pytest.warns(RuntimeWarning, match="compare_functions: new: The function"):
        result = bench.compare_functions(*functions, stream=stream, **QUICK)
    assert (result.ref.method, result.new.method, result.ref.warnings) == ("events", "events", ())


def test_on_the_cpu_the_two_take_turns_and_go_first_equally_often():
    order = []
    ref, new = (lambda s=s: (order.append(s), time.sleep(s)) for s in (0.001, 0.03))
    result = bench.compare_functions(ref, new, device="cpu", **QUICK)
    assert (len(result.ref.samples), len(result.new.samples)) == (8, 8)
    firsts, seconds = order[-16::2], order[-15::2]
    assert firsts.count(0.001) == 4 and all(a != b for a, b in zip(firsts, seconds, strict=True))
    assert result.ratio > 1 and result.new.median >= 0.03


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"new": 3}, TypeError, "compare_functions: 3 is not callable"),
        ({"new": lambda: {}["key"]}, KeyError, "key"),
        ({"threshold": -1}, ValueError, "compare_functions: threshold"),
        ({"max_time": float("nan")}, ValueError, "compare_functions: max_time"),
        ({"graph": True}, ValueError, "needs a GPU"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        bench.compare_functions(**{"ref": int, "new": int, "device": "cpu"} | arguments)


def test_one_functions_own_long_calls_are_told_of(virtual_clock):
    stream, calls = cu.Stream(), itertools.count(1)

    def flushes_now_and_then():
        cu.spin(stream, 200_000 * (1 if next(calls) % 10 else 21))

    functions = lambda: cu.spin(stream, 200_000), flushes_now_and_then
    with pytest.warns(RuntimeWarning, match="new: Some of its calls take far longer"):
        bench.compare_functions(*functions, stream=stream, graph=False, min_time=0.5, max_time=60)
