"""`hostline selftest`."""

import ctypes
import json
import sys

import pytest

import hostline as hl
from hostline._selftest.checks import CHECKS
from support.programs import source_of


@pytest.fixture
def selftest(run_script, tmp_path):
    """Gives the printed report and the stored one. Each check starts by running `site`."""

    def run(*arguments, status=0, site=None, env=None):
        script = "import runpy; runpy.run_module('hostline')"
        if site:
            (tmp_path / "sitecustomize.py").write_text(source_of(site))
            script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {script}"
        path = tmp_path / "report.json"
        result = run_script(script, "selftest", *arguments, "--json", path, status=status, env=env)
        report = json.loads(path.read_text())
        return result.stdout, {check["name"]: check for check in report["checks"]}

    return run


def test_every_check_passes(selftest, device):
    printed, checks = selftest("--device", device.uri)
    expected = [name for name, it in CHECKS.items() if device.kind == "cuda" or not it.needs_gpu]
    assert list(checks) == ["device.open", *expected]
    assert {it["status"] for name, it in checks.items() if name != "copies.peer"} == {"ok"}
    assert device.name in printed and " 0 failed" in printed
    is_real = "Stand-in" not in device.name
    assert ("median_us" in printed) == bool(checks["speed.stall"]["figures"]) == is_real
    assert ("matrix_share" in printed) == bool(checks["speed.copies"]["figures"]) == is_real


def faults():
    """Makes three checks go wrong, each in its own way."""

    def hang(*args, **kwargs):
        ctypes.PyDLL(None).pause()

    def crash(*args, **kwargs):
        ctypes.string_at(0)

    if "calls.eager" in sys.orig_argv:
        hl.call = hang
    if "calls.unjoined" in sys.orig_argv:
        hl.call = crash
    if "copies.device" in sys.orig_argv:
        hl.copy = lambda *args, **kwargs: None


def test_a_hang_a_crash_and_a_wrong_answer_hide_no_other_check(selftest):
    names = ["calls.eager", "calls.unjoined", "copies.device", "timelines.commands", "driver.timer"]
    printed, checks = selftest(*names, "--device=cpu", "--timeout=2", site=faults, status=1)
    hung, crashed, wrong, right, skipped = map(checks.get, names)
    assert "did not end within 2 s" in hung["note"] and "in hang" in hung["output"]
    assert "Segmentation fault" in crashed["note"] and "in crash" in crashed["output"]
    assert "dense: 60000 of 60000 elements are wrong" in wrong["note"]
    assert (right["status"], skipped["status"]) == ("ok", "skipped")
    assert "2 ok, 3 failed, 1 skipped" in printed


@pytest.mark.standin
def test_a_driver_that_breaks_an_assumption_is_found(selftest):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    printed, checks = selftest("driver.loaded_kernels", env=env, status=1)
    assert "waited for a parked stream" in checks["driver.loaded_kernels"]["note"]
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in printed


@pytest.mark.standin
def test_a_driver_whose_free_does_not_wait_is_found(selftest):
    _, checks = selftest("driver.free_waits", env={"STANDIN_DEVICE_FREE_WAITS": "0"}, status=1)
    assert "cuMemFree returned while another stream was busy" in checks["driver.free_waits"]["note"]


def test_a_device_that_does_not_open_is_a_failure(selftest):
    printed, checks = selftest("--device=cuda:99", status=1)
    assert list(checks) == ["device.open"]
    assert "99" in printed and "Traceback" not in printed


@pytest.mark.parametrize("mistake", ["cals", "--timeout=0", "--json=/proc/none/report.json"])
def test_a_bad_argument_is_named(run_script, mistake):
    result = run_script("import runpy; runpy.run_module('hostline')", "selftest", mistake, status=2)
    assert mistake.rpartition("=")[2] in result.stderr.splitlines()[-1]
