"""Copying or pickling a model that holds one of hostline's objects works, or is refused by name."""

import copy
import multiprocessing
import pickle
import types

import numpy as np
import pytest

import hostline as hl

MAKERS = {
    "Device": lambda device: device,
    "Driver": lambda device: hl.driver(device.kind),
    "Stream": lambda device: device.create_stream(),
    "Allocator": lambda device: device.allocator,
    "Buffer": lambda device: hl.Buffer(4, device),
    "BufferView": lambda device: hl.zeros(4, "int8", device),
    "Semaphore": lambda device: device.create_semaphore(),
    "Task": lambda device: hl.call(int),
    "CommandBuffer": lambda device: device.create_command_buffer(),
    "Fence": lambda device: hl.Fence(),
    "Isolated": lambda device: hl.Isolated(list),
}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("name", MAKERS)
def test_a_model_shares_the_object_or_is_refused_by_its_name(name, device):
    model = types.SimpleNamespace(part=MAKERS[name](device))
    assert copy.copy(model.part) is model.part
    shared = {
        copy.deepcopy: {"Device", "Driver", "Stream", "Allocator"},
        pickled: {"Device", "Driver"},
    }
    for duplicate, names in shared.items():
        if name in names:
            assert duplicate(model).part is model.part
        else:
            with pytest.raises(TypeError, match=f"(?i){name.removesuffix('View')}.*; "):
                duplicate(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_selection_follows_its_copied_array(duplicate):
    array = np.zeros(3)
    twin, selection = duplicate((array, hl.select(array, [1])))
    hl.fill(selection, 5)
    assert (array.tolist(), twin.tolist()) == ([0, 0, 0], [0, 5, 0])


def test_a_worker_that_exits_after_each_task_still_delivers(run_script):
    def program():
        def work(number):
            view = hl.Buffer(8, "cpu", shareable=True).view(1, "int64")
            hl.fill(view, number)
            return view, hl.device("cpu").create_semaphore(number, shareable=True)

        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            results = pool.map_async(work, range(12), 1).get(60)
        assert [view.numpy()[0] for view, _ in results] == list(range(12))
        assert [semaphore.query() for _, semaphore in results] == list(range(12))

    run_script(program)


def test_what_is_received_after_its_senders_death_raises_when_used(run_script):
    def program():
        import os

        def work():
            sender.send([hl.asview(hl.Buffer(8, "cpu", shareable=True)), "the rest"])
            os._exit(0)

        receiver, sender = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
        view, rest = receiver.recv()
        assert rest == "the rest"
        for use in lambda: view.shape, lambda: hl.call(len, view), lambda: np.asarray(view):
            with pytest.raises(ValueError, match="lost on its way"):
                use()

    run_script(program)
