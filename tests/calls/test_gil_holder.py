"""A timeout for want of the GIL names the thread that held it, and the line that it was on."""

import ctypes
import functools
import sys
import sysconfig
import threading

import pytest

import hostline as hl
from support.call_tools import PATIENCE
from support.programs import source_of

pytestmark = pytest.mark.skipif(
    sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="there is no GIL"
)


def step_and_elsewhere():
    """The source from which `define` makes a function with any name, file and line numbers."""

    def step(queue, sleep):
        tasks = queue()
        for _ in (1,):
            word = sleep(2_000_000)
            word += 1
        return elsewhere(tasks)

    def elsewhere(tasks):
        return tasks


@pytest.fixture(autouse=True)
def no_switch_before_the_sleep():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1)
    yield
    sys.setswitchinterval(interval)


def queue():
    stream = hl.device("cpu").create_stream()
    return [hl.call(int, stream=stream, max_stall=0.2) for _ in range(3)]


def define(name, file, gap=0):
    """Returns a step that sleeps with the GIL on line `7 + gap` of `file`."""
    source = source_of(step_and_elsewhere).replace("def step(", f"def {name}(")
    before, loop, after = source.partition("for _ in (1,):")
    padding = "\n" * (5 + gap - before.count("\n"))
    scope = {}
    exec(compile(before + loop + padding + after, file, "exec"), scope)
    return functools.partial(scope[name], queue, ctypes.PyDLL(None).usleep)


def assert_all_name(tasks, holder):
    assert len(tasks) == 3
    for task in tasks:
        with pytest.raises(hl.CallbackTimeout, match="never got the GIL") as raised:
            task.result(PATIENCE)
        assert f"{holder} held the GIL" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "file", "gap"), [("step", "engine.py", 0), ("étape", "/引擎/\U0001f680.py", 5000)]
)
def test_it_names_the_line_of_the_call_that_blocked(name, file, gap):
    assert_all_name(define(name, file, gap)(), f'"MainThread" (in {name} at {file}:{7 + gap})')


def test_it_finds_the_holder_among_threads_and_after_its_end():
    go, done, tasks, step = threading.Event(), threading.Event(), [], define("step", "engine.py")
    holder = threading.Thread(target=lambda: go.wait() and tasks.extend(step()), name="sampler")
    # The others sleep. One that wanted the GIL could let the holder move on before it is seen.
    others = [threading.Thread(target=done.wait) for _ in range(3)]
    try:
        for thread in (*others[:2], holder, others[2]):
            thread.start()
        go.set()
        holder.join()
    finally:
        done.set()
    assert_all_name(tasks, '"sampler" (in step at engine.py:7)')


def test_in_a_library_it_adds_the_users_line():
    step = define("launch", "/env/site-packages/kernels.py")
    tasks, line = step(), sys._getframe().f_lineno
    caller = f"test_in_a_library_it_adds_the_users_line at {__file__}:{line}"
    assert_all_name(tasks, f"(in launch at /env/site-packages/kernels.py:7, under {caller})")


def test_a_failure_that_nobody_holds_is_printed_with_the_line(run_script):
    def program():
        def step():
            hl.call(int, stream=stream, max_stall=0.2, on_error=0)
            # The line is known once this returns, which must be before the failure is printed.
            sleep(650_000)

        sleep, stream = ctypes.PyDLL(None).usleep, hl.device("cpu").stream
        sys.setswitchinterval(0.3)
        step()

    # A busy machine can stretch the sleep past the printing, so the program gets several tries.
    holder = '"MainThread" (in step at <string>:'
    assert any(holder in run_script(program).stderr for _ in range(5))
