"""`name=` and `hl.span`, in traces, NVTX ranges and errors."""

import asyncio
import collections
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import hostline as hl
from support.call_tools import explode, put
from support.step_tools import Step, cases
from support.traces import Trace


def message_of(task):
    with pytest.raises(hl.CallbackError) as caught:
        task.result()
    return str(caught.value)


def test_a_trace_has_the_names_and_the_spans(device, stream, tmp_path):
    x, y, path = put([1], device), put([2], device), tmp_path / "trace.json"
    with hl.span("never ends in it"), device.profile(path):
        with hl.span('décode "1"'):
            hl.copy(x, y, stream=stream, name="offload")
            with hl.span("mask"):
                hl.call(np.negative, x, out=y, stream=stream, name="grammar")
                hl.copy(x, y, stream=stream)
        hl.notify(len, x, stream=stream, name="log")
        with pytest.raises(ValueError, match="boom"), hl.span("broken"):
            explode()
    trace, root = Trace(path), "never ends in it"
    outer, inner, broken = trace.of("span")
    assert [it["name"] for it in (outer, inner, broken)] == ['décode "1"', "mask", "broken"]
    assert outer["ts"] < inner["ts"] < inner["ts"] + inner["dur"] < outer["ts"] + outer["dur"]
    assert (outer["args"], broken["args"]) == ({}, {"error": "ValueError('boom')"})
    assert {it["name"]: it["args"]["span"] for it in trace.of("call") + trace.of("copy")} == {
        "offload": f'{root}/décode "1"',
        "grammar": f'{root}/décode "1"/mask',
        "copy": f'{root}/décode "1"/mask',
        "log": root,
    }


def test_a_span_that_began_before_the_trace_starts_with_it(tmp_path):
    cpu = hl.device("cpu")
    with hl.span("early"):
        cpu.begin_profiling(tmp_path / "trace.json")
    cpu.end_profiling()
    assert [(it["name"], it["ts"]) for it in Trace(tmp_path / "trace.json").spans] == [("early", 0)]


@cases()
def test_a_failure_has_the_names_of_the_line_that_made_the_call(where, way, form):
    with hl.span("decode"), hl.span("mask"):
        step = Step(where, way, form, explode, out=put([0], where), name="grammar")
        step.start()
    (failure,) = step.wait()
    assert "the host function grammar failed" in str(failure)
    assert "(in the span decode/mask): ValueError: boom" in str(failure)


def test_a_copys_failure_has_them_too(device, stream):
    past, out = hl.select(put([1], device), put([4], device)), put([0], device)
    commands, done = device.create_command_buffer(), device.create_semaphore()
    with hl.span("swap"):
        hl.copy(past, out, stream=stream, name="offload")
        commands.copy(past, out, name="restore")
        device.queue_copy(past, out, signal=(done, 1))
    commands.end()
    with pytest.raises(hl.CallbackError, match=r"offload failed \(in the span swap\): index 4"):
        stream.synchronize()
    stream.execute(commands)
    with pytest.raises(hl.CallbackError, match=r"restore failed \(in the span swap\)"):
        stream.synchronize()
    with pytest.raises(hl.SemaphoreError, match=r"\(in the span swap\)"):
        done.wait(1)


def test_each_task_and_thread_has_its_own_spans():
    stream, messages = hl.device("cpu").create_stream(), {}

    def fail(key):
        messages[key] = message_of(hl.call(explode, stream=stream, name="f"))

    async def request(name):
        with hl.span(name):
            await asyncio.sleep(0)
            fail(name)

    async def both():
        await asyncio.gather(request("a"), request("b"))

    asyncio.run(both())
    hl.span("decorated")(fail)("decorated")
    fail("after")
    thread = threading.Thread(target=lambda: (go.wait(), fail("thread")))
    go = threading.Event()
    thread.start()
    with hl.span("main"):
        go.set(), thread.join()
    assert all(f"(in the span {name})" in messages[name] for name in ("a", "b", "decorated"))
    assert "span" not in messages["after"] + messages["thread"]


def test_a_name_is_text(stream):
    with pytest.raises(TypeError, match="name must be"), hl.span(3):
        pass
    with pytest.raises(TypeError, match="name must be"):
        hl.call(int, stream=stream, name=b"f")
    with hl.span(""), hl.span("a\0b"):
        assert "/a\0b" in message_of(hl.call(explode, stream=stream))


def test_a_span_breaks_no_compiled_graph():
    torch = pytest.importorskip("torch")

    @torch.compile(fullgraph=True, backend="eager")
    def double(x):
        with hl.span("double"):
            return x * 2

    assert double(torch.ones(1)).item() == 2


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_nvtx_is_told_of_spans_calls_and_copies(device, run_script, tmp_path):
    tool, source = tmp_path / "tool.so", Path(__file__).with_name("nvtx_tool.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tool, source], check=True)

    def child(kind):
        x, stream = hl.empty(4, "int8", kind), hl.device(kind).create_stream()
        with hl.span("step\0"):
            hl.call(len, x, stream=stream, name="mask")
            hl.copy(x[:2], x[2:], stream=stream, name="offload")
        stream.synchronize()

    printed = run_script(child, device.kind, env={"NVTX_INJECTION64_PATH": str(tool)}).stdout
    threads = collections.defaultdict(list)
    for _, thread, *event in map(str.split, printed.splitlines()):
        threads[thread].append(event[-1])
    caller = ["step\\0", "mask", "pop", "offload", "pop", "pop"]
    assert list(threads.values()) == [caller, ["mask", "pop"]]


def test_a_span_decorates_a_coroutine_function():
    @hl.span("request")
    async def handle(stream):
        await asyncio.sleep(0)
        return hl.call(explode, stream=stream)

    assert "the span request" in message_of(asyncio.run(handle(hl.device("cpu").create_stream())))
