"""What an isolated process is given, what a run leaves behind, and what happens at a limit."""

import ctypes
import dataclasses
import platform
import time

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, eventually
from support.isolated_objects import Worker, room_for
from support.programs import source_of


@pytest.fixture(scope="module")
def worker():
    with hl.Isolated(Worker) as worker:
        yield worker


def test_closures_and_local_classes_travel(worker):
    @dataclasses.dataclass
    class Point:
        x: int

    class Lost(Exception):
        pass

    def throw():
        raise Lost

    methods, shift = dict(vars(Point)), 2
    assert hl.call(worker.apply, lambda it: Point(it.x + shift), Point(1)).result() == Point(3)
    with pytest.raises(Lost):
        worker.apply(throw)
    assert worker.apply(lambda: lambda: shift)() == 2
    assert all(vars(Point)[name] is method for name, method in methods.items())


def main_script(by_name):
    print("imported as", __name__, flush=True)
    START = 5

    class Shared:
        pass

    if __name__ == "__main__":

        class Counter:
            def __init__(self, kind):
                self.count, self.kind = START, kind

            def add(self, x):
                self.count += x
                return self

        with hl.Isolated(
            *((Counter, Shared) if by_name else (lambda: Counter(Shared),))
        ) as counter:
            back = hl.call(counter.add, 2).result()
            assert (type(back), back.count, back.kind) == (Counter, 7, Shared)
            START = 9
            assert Counter(None).count == 9


def test_a_notebooks_classes_travel(run_script):
    assert run_script(main_script, True).stdout == "imported as __main__\n"


@pytest.mark.parametrize("guarded", [True, False])
def test_a_script_is_imported_only_where_that_gives_what_is_named(run_script, tmp_path, guarded):
    script = source_of(main_script, guarded)
    if not guarded:
        script = script.replace("__name__ == '__main__'", "True")
    (tmp_path / "script.py").write_text(script)
    assert ("__mp_main__" in run_script(tmp_path / "script.py").stdout) == guarded


def test_a_run_leaves_no_context_behind(worker):
    def overflow(new):
        return np.seterr(over=new)["over"]

    if np.__version__ < "2":
        pytest.skip("only NumPy 2 keeps its error state in a context variable")
    assert worker.apply(overflow, "ignore") == "warn"
    assert [hl.call(worker.apply, overflow, "raise").result() for _ in "ab"] == ["ignore"] * 2


def test_a_run_leaves_no_floating_point_mode_behind(worker):
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]

    def add_then_round_upward(tiny):
        total = 1.0 + tiny
        ctypes.CDLL("libm.so.6").fesetround(upward)
        return total, 1.0 + tiny

    for _ in range(2):
        total, rounded = hl.call(worker.apply, add_then_round_upward, 1e-30).result()
        assert total == 1.0 < rounded


def test_a_want_of_memory_there_fails_only_that_call(worker):
    worker.enter(room_for, 4 << 20)
    try:
        with pytest.raises(MemoryError):
            worker.echo(bytes(100 << 20))
        assert worker.times(2) == 2
    finally:
        worker.leave()


def test_a_want_of_threads_there_fails_only_the_overlapping_call():
    with hl.Isolated(Worker) as worker:
        latch = hl.Buffer(2, "cpu", shareable=True)
        flags = np.from_dlpack(latch.view(2, "uint8"))

        def hold():
            flags = np.from_dlpack(latch.view(2, "uint8"))
            with room_for(4 << 20):
                flags[0] = 1
                while not flags[1]:
                    time.sleep(0.001)

        first = hl.call(worker.apply, hold, stream=hl.device("cpu").create_stream())
        eventually(lambda: flags[0])
        for _ in range(2):
            with pytest.raises(hl.Error, match="cannot start a thread"):
                worker.echo()
        flags[1] = 1
        first.result(PATIENCE)
        assert worker.times(2) == 2


def test_a_want_of_resources_here_is_told(run_script):
    def child():
        import resource

        worker = hl.Isolated(Worker)
        with room_for(4 << 20), pytest.raises(MemoryError):
            worker.apply(bytes, 100 << 20)
        with room_for(68 << 20), pytest.raises(hl.Error, match="cannot start a thread"):
            hl.Isolated(Worker)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(hl.Error, match="Too many open files"):
            hl.Isolated(Worker)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert worker.times(2) == 2

    run_script(child)
