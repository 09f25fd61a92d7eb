"""Drivers, and the fresh devices that they create."""

import numpy as np
import pytest

import hostline as hl
from support.samples import assert_same, on


@pytest.fixture
def driver(device):
    return hl.driver(device.kind)


def test_a_driver_is_listed_and_cached(driver):
    assert hl.drivers() == ["cpu", "cuda"]
    assert hl.driver(driver.name.upper()) is driver
    assert repr(driver) == f"<hostline.Driver {driver.name}>"


def test_without_cuda_the_cpu_driver_remains(run_script):
    def child():
        assert hl.drivers() == ["cpu"] and hl.is_nvls_supported() is False
        with pytest.raises(hl.DeviceError, match="CUDA is unavailable"):
            hl.driver("cuda")
        hl.Buffer(8, pinned=True, shareable=True).export()

    run_script(child, env={"STANDIN_DEVICES": "0", "CUDA_VISIBLE_DEVICES": ""})


def test_every_listed_device_is_created_by_id_entry_and_path(driver):
    entries = driver.query_available_devices()
    assert [entry["device_id"] for entry in entries] == list(range(len(entries)))
    for entry in entries:
        assert set(entry) == {"device_id", "path", "name"}
        created = [
            driver.create_device(entry["device_id"]),
            driver.create_device(entry, {}),
            driver.create_device_by_uri(f"{driver.name}://{entry['path']}"),
        ]
        expected = (driver.name, entry["device_id"], entry["name"])
        assert [(it.kind, it.index, it.name) for it in created] == [expected] * 3


def test_a_created_device_is_fresh_and_works(driver, device):
    first, second = driver.create_default_device(), driver.create_default_device()
    assert len({id(first), id(second), id(device)}) == 3
    assert first.uri == device.uri
    view, other = on(first, np.arange(5)), hl.zeros(5, "int64", second)
    assert view.device is first
    hl.copy(view, other)
    assert_same(other, np.arange(5))


def test_parameters_are_those_of_a_uri():
    cpu = hl.driver("cpu")
    created = [cpu.create_device(0, {"threads": 2}), cpu.create_device(0, {"threads": "2"})]
    created.append(cpu.create_device_by_uri("cpu://?threads=2"))
    assert [device.uri for device in created] == ["cpu://?threads=2"] * 3


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda _: hl.driver("vulkan"), ValueError, 'unknown driver "vulkan"'),
        (lambda _: hl.driver(0), TypeError, "name must be a string"),
        (lambda d: d.create_device(99), ValueError, "has no device 99"),
        (lambda d: d.create_device(-1), ValueError, "must not be negative"),
        (lambda d: d.create_device({"name": "x"}), ValueError, "has no device_id"),
        (lambda d: d.create_device(0, {"speed": 11}), ValueError, "speed=11"),
        (lambda d: d.create_device(0, {"threads": 0}), ValueError, "threads=0"),
        (lambda d: d.create_device(0, ["threads"]), TypeError, "params must be a dict"),
        (lambda d: d.create_device_by_uri("hip://0"), ValueError, "is not a device of the"),
        (lambda d: d.create_device_by_uri(f"{d.name}://x"), ValueError, "unknown device"),
        (lambda d: d.create_default_device(["pool"]), ValueError, 'unknown allocator "pool"'),
        (lambda d: d.create_default_device(["caching:1G"]), ValueError, "limit in bytes"),
        (lambda d: d.create_default_device(["debug"] * 2), ValueError, "repeats"),
        (lambda d: d.create_default_device("caching"), TypeError, "must be a list"),
        (lambda d: d.create_default_device([1]), TypeError, "must be a string"),
    ],
)
def test_bad_input_is_refused(driver, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(driver)


def test_a_live_allocator_is_not_taken_for_the_next_device():
    driver = hl.driver("cpu")
    allocators = [driver.create_default_device().allocator for _ in range(4)]
    assert {type(allocator.device) for allocator in allocators} == {hl.Device}
