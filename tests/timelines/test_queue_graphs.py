"""Random dependency graphs over several devices, against a model that runs them in sequence."""

import dataclasses
import random

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE

KINDS = ["copy", "copy", "copy", "call", "commands", "scratch", "barrier", "host", "stream"]


@dataclasses.dataclass
class Node:
    """Writes its own cell from that of `source`, and signals `value` of its timeline."""

    index: int
    kind: str
    device: hl.Device
    timeline: int
    value: int
    parents: list
    source: "Node | None"
    fails: bool
    doomed: bool
    """Whether it fails, or something before it does."""


def random_graph(rng, devices):
    nodes, ends = [], []
    for index in range(rng.randint(5, 40)):
        kind = rng.choice(KINDS)
        parents = (
            [] if kind in ("host", "stream") else rng.sample(nodes, min(index, rng.randint(0, 3)))
        )
        heirs = [parent for parent in parents if ends[parent.timeline] is parent]
        fails = kind in ("call", "commands", "host") and rng.random() < 0.15
        doomed = fails or any(parent.doomed for parent in parents)
        # Failing a timeline after a value that was reached would race with that value's waiters.
        if heirs and rng.random() < 0.6 and (not doomed or heirs[0].doomed):
            timeline, value = heirs[0].timeline, heirs[0].value + rng.choice([1, 2**33])
        else:
            timeline, value = len(ends), rng.choice([1, 2**40])
            ends.append(None)
        source = rng.choice(parents) if parents else None
        device = rng.choice(devices)
        nodes.append(Node(index, kind, device, timeline, value, parents, source, fails, doomed))
        ends[timeline] = nodes[-1]
    return nodes, len(ends)


def model(nodes):
    """Each node's cell, and the nodes whose failure can be the one that reaches it."""
    cells, causes = [], []
    for node in nodes:
        inherited = set().union(*(causes[parent.index] for parent in node.parents))
        given = cells[node.source.index] if node.source else node.index + 1
        if inherited or node.kind in ("barrier", "host", "stream"):
            cells.append(0)
        elif node.kind in ("call", "commands"):
            cells.append(-1 if node.fails else given + 1000)
        else:
            cells.append(given)
        causes.append(inherited or ({node.index} if node.fails else set()))
    return cells, causes


def possible_causes(nodes, causes, timelines):
    """For each timeline. Any of its nodes can fail it first, and so reach all of its waiters."""
    possible = [set() for _ in range(timelines)]
    for _ in nodes:
        for node in nodes:
            inherited = (possible[parent.timeline] for parent in node.parents)
            possible[node.timeline].update(causes[node.index], *inherited)
    return possible


def submit(node, cells, semaphores):
    device, cell, semaphore = node.device, cells[node.index], semaphores[node.timeline]
    wait = [(semaphores[parent.timeline], parent.value) for parent in node.parents]
    order = {"wait": wait, "signal": [(semaphore, node.value)]}
    given = cells[node.source.index] if node.source else np.array([node.index + 1])
    if node.source and not reaches(device, given):
        # The CPU device cannot read a GPU's cell, so that GPU hands it over first.
        ready, staged = device.create_semaphore(), np.zeros(1, np.int64)
        given.device.queue_copy(given, staged, wait=wait, signal=[(ready, 1)])
        given, order["wait"] = staged, [(ready, 1)]

    def compute(x):
        if node.fails:
            raise ValueError(f"<{node.index}>")
        return x + 1000

    match node.kind:
        case "copy":
            device.queue_copy(given, cell, **order)
        case "call":
            device.queue_call(compute, given, out=cell, on_error=-1, **order)
        case "commands":
            commands = device.create_command_buffer()
            commands.copy(given, cell)
            commands.call(compute, cell, out=cell, on_error=-1)
            commands.end()
            device.queue_execute(commands, **order)
        case "scratch":
            own = device.create_semaphore()
            buffer = device.queue_alloca(8, wait=order["wait"], signal=[(own, 1)])
            device.queue_dealloca(buffer, wait=[(own, 3)], signal=order["signal"])
            device.queue_copy(buffer.view(1, "int64"), cell, wait=[(own, 2)], signal=[(own, 3)])
            device.queue_copy(given, buffer.view(1, "int64"), wait=[(own, 1)], signal=[(own, 2)])
        case "barrier":
            device.queue_execute([], **order)
        case "host" if node.fails:
            semaphore.fail(f"<{node.index}>")
        case "host":
            semaphore.signal(node.value)
        case "stream":
            device.create_stream().signal(semaphore, node.value)


def reaches(device, array):
    return device.kind == "cuda" or array.device.kind == "cpu"


@pytest.fixture(scope="module")
def devices():
    gpus = hl.driver("cuda").query_available_devices()[:2]
    cpus = [hl.device("cpu"), hl.driver("cpu").create_default_device()]
    return cpus + [hl.device(f"cuda:{index}") for index in range(len(gpus))]


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_submission_gives_what_a_sequence_gives(devices, seed):
    rng = random.Random(seed)
    nodes, timelines = random_graph(rng, devices)
    semaphores = [rng.choice(devices).create_semaphore() for _ in range(timelines)]
    cells = [hl.zeros(1, "int64", node.device) for node in nodes]
    for node in rng.sample(nodes, len(nodes)):
        submit(node, cells, semaphores)

    expected, causes = model(nodes)
    possible = possible_causes(nodes, causes, timelines)
    for node in nodes:
        try:
            assert semaphores[node.timeline].wait(node.value, PATIENCE)
            assert not causes[node.index]
        except hl.SemaphoreError as error:
            assert causes[node.index]
            assert any(f"<{cause}>" in str(error) for cause in possible[node.timeline])
    for device in devices:
        device.synchronize(PATIENCE)
    assert [cell.numpy().item() for cell in cells] == expected
