"""A benchmark measures the work, or says that it did not."""

import asyncio
import concurrent.futures
import functools
import itertools
import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from hostline import bench
from support.call_tools import explode

QUICK = {"min_time": 0, "max_time": 0}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["measure", "compare_functions", "exec"])
def timed(request, run, capsys):
    """Times a function on the host in each way. Gives the median and the warnings."""

    def timed(fn):
        if request.param == "exec":
            bench.register(lambda state: state.exec(lambda _: fn())).set_is_cpu_only(True)
            try:
                (states,) = run().values()
            except bench.NVBenchRuntimeError as error:
                raise TypeError(error) from None
            return states[0].center(np.median), capsys.readouterr().out
        with pytest.warns(RuntimeWarning) as caught:
            if request.param == "measure":
                result = bench.measure(fn, device="cpu", **QUICK)
            else:
                result = bench.compare_functions(int, fn, device="cpu", **QUICK).new
        return result.median, " ".join(str(warning.message) for warning in caught)

    return timed


async def sleeps():
    await asyncio.sleep(0.01)


async def yields_later():
    yield


def yields():
    yield


class Request:
    __await__ = yields


@pytest.mark.parametrize(
    "fn", [sleeps, functools.partial(sleeps), lambda: (1, [sleeps()]), yields, yields_later]
)
def test_a_body_that_never_runs_is_refused(fn, run):
    for time_it in (bench.measure, functools.partial(bench.compare_functions, int, device="cpu")):
        with pytest.raises(TypeError, match="whose body has not run"):
            time_it(fn)
    bench.register(lambda state: state.exec(lambda _: fn())).set_is_cpu_only(True)
    with pytest.raises(bench.NVBenchRuntimeError, match="whose body has not run"):
        run()


def test_a_benchmark_function_that_measures_nothing(run, capsys):
    async def never_runs(state):
        state.exec(id)

    bench.register(never_runs).set_is_cpu_only(True)
    bench.register(lambda state: state.add_element_count(1, "Items")).set_is_cpu_only(True)
    with pytest.raises(bench.NVBenchRuntimeError, match="1 of 2 states failed.*a coroutine"):
        run()
    assert "Nothing was measured" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda: map(time.sleep, [1]), "map"),
        (lambda: itertools.starmap(time.sleep, [(1,)]), "starmap"),
        (Request, "Request"),
        (lambda: {"loss": concurrent.futures.Future()}, "Future"),
        (threading.main_thread, "_MainThread"),
    ],
)
def test_an_unfinished_result_gets_a_warning(timed, fn, name):
    assert f"returned an unfinished {name}" in timed(fn)[1]


def test_a_future_of_torch_gets_a_warning_until_it_is_done():
    future = pytest.importorskip("torch").futures.Future()
    with pytest.warns(RuntimeWarning, match="unfinished Future"):
        bench.measure(lambda: future, device="cpu", **QUICK)
    future.set_result(1)
    assert not bench.measure(lambda: future, device="cpu", **QUICK).warnings


def test_a_jax_array_that_is_not_ready_gets_a_warning():
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones((400, 400), device=jax.devices("cpu")[0])
    slow = jax.jit(lambda x: x @ x @ x @ x)
    with pytest.warns(RuntimeWarning, match="block_until_ready"):
        # Each call waits for the one before, so that no backlog is left.
        last = [slow(x)]
        bench.measure(
            lambda: (last.pop().block_until_ready(), last.append(slow(x)), last),
            device="cpu",
            cache="cold",
            **QUICK,
        )


@pytest.mark.parametrize("queue", [hl.call, hl.notify])
@pytest.mark.parametrize("fresh", [False, True])
def test_work_on_another_cpu_stream_is_waited_for(timed, queue, fresh):
    cpu = hl.device("cpu")
    kept = cpu.create_stream()
    median, warnings = timed(
        lambda: queue(time.sleep, 0.004, stream=cpu.create_stream() if fresh else kept)
    )
    assert median >= 0.004 and "the times include a wait for it" in warnings


def test_work_in_the_cpu_devices_queue_is_waited_for(timed):
    median, warnings = timed(lambda: hl.device("cpu").queue_call(time.sleep, 0.004))
    assert median >= 0.004 and "the times include a wait for it" in warnings


def test_work_that_was_queued_before_is_not_the_functions():
    stream, release = hl.device("cpu").create_stream(), threading.Event()
    hl.call(release.wait, stream=stream)
    try:
        assert bench.measure(int, device="cpu", **QUICK).median < 1
        with pytest.warns(RuntimeWarning, match="still running several seconds later"):
            bench.measure(lambda: hl.call(int, stream=stream), device="cpu", **QUICK)
    finally:
        release.set()
    stream.synchronize()


def test_gpu_work_that_is_timed_on_the_host_gets_a_warning(timed, cuda):
    stream = cu.Stream()
    assert "The GPU was still busy" in timed(lambda: cu.spin(stream, 30_000_000))[1]
    stream.synchronize()


def test_work_that_is_held_on_a_semaphore_is_told_of(timed):
    cpu = hl.device("cpu")
    gate = cpu.create_semaphore()
    try:
        assert "waits for a semaphore" in timed(lambda: cpu.queue_call(int, wait=(gate, 1)))[1]
    finally:
        gate.signal(1)
        cpu.synchronize()


@pytest.mark.parametrize("is_skipped", [False, True])
def test_queue_work_that_fails_or_is_skipped_after_a_failure_is_told_of(timed, is_skipped):
    def queue():
        wait = (broken, 1) if is_skipped else None
        signals.append(cpu.create_semaphore())
        cpu.queue_call(explode, wait=wait, signal=(signals[-1], 1))

    cpu, signals = hl.device("cpu"), []
    broken = cpu.create_semaphore()
    broken.fail("the producer has died")
    assert "failed, or was skipped" in timed(queue)[1]
    for signal in signals:
        with pytest.raises(hl.SemaphoreError):
            signal.wait(1)
