"""A trace has a function's CPU time beside its wall time."""

import threading
import time

import hostline as hl
from support.traces import Trace


def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_time_without_a_cpu_shows_as_the_difference(stream, tmp_path):
    with stream.device.profile(path := tmp_path / "trace.json"):
        hl.call(work, 0.03, name="work", stream=stream)
        hl.call(threading.Event().wait, 0.1, name="wait", stream=stream)
    times = {span["name"]: span["args"] for span in Trace(path).of("call")}
    assert times["work"]["wall_us"] >= 30_000 and times["work"]["cpu_us"] >= 30_000
    assert times["wait"]["wall_us"] >= 100_000 > 2 * times["wait"]["cpu_us"]
