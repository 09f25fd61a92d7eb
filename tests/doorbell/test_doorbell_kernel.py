"""The doorbell kernel's own source, in many orders of overlapping replays. See replays.cpp."""

import os
import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "cpp/kernels"
COMPILE = [os.environ.get("CXX", "c++"), "-std=c++20", "-I", HERE]
ORDERS = 5000

# Each fault is a piece of the kernel, what replaces it, and what the check must then say.
FAULTS = {
    "no turns": ("0)) await_turn();", "0)) {}", "race|did not rise|wrong"),
    "a turn is passed on with no release": (
        "add_release(&params.state->turn, ~0ull)",
        "atomicAdd(&params.state->turn, ~0ull)",
        "race",
    ),
    "a ring is no release": (
        "store_release(&params.board->slots",
        "store_relaxed(&params.board->slots",
        "race",
    ),
    "a reply is read with no acquire": (
        "load_acquire(&params.mailbox->reply)",
        "load_relaxed(&params.mailbox->reply)",
        "race",
    ),
    "giving up loses no earlier run": (
        ">= number) verdict",
        "== number) verdict",
        "race|wrong|not counted|never come|did not rise",
    ),
    "a notification overwrites the last one's arguments": (
        "if (is(kAwaitStaging))",
        "if (false)",
        "race|wrong arguments",
    ),
    "lost runs count themselves with no atomic": (
        "atomicAdd(&mailbox->lost_unrung, 1ull)",
        "store_relaxed((uint64_t*)&mailbox->lost_unrung, mailbox->lost_unrung + 1)",
        "not counted",
    ),
    "a lost run leaves the gate closed": ("store_relaxed(&mailbox->gate, 0)", "{}", "never come"),
    "the gate closes after the ring": (
        "rang = true;",
        "rang = true; if (run.is(kGated)) store_relaxed(&params.mailbox->gate, 1);",
        "never come",
    ),
    "each wait has its own limit": (" || !params.has_one_limit", " || true", "added up"),
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Builds the check round a version of the kernel's source, and runs it."""
    folder = tmp_path_factory.mktemp("doorbell")
    scheduler, program = folder / "scheduler.o", folder / "replays"
    subprocess.run([*COMPILE, "-O1", "-c", HERE / "scheduler.cpp", "-o", scheduler], check=True)

    def check(source):
        (folder / "doorbell.cu").write_text(source)
        inputs = ["-I", folder, "-I", KERNELS, HERE / "replays.cpp", scheduler]
        subprocess.run([*COMPILE, *inputs, "-o", program], check=True)
        return subprocess.run([program, str(ORDERS)], capture_output=True, text=True, timeout=100)

    return check


def test_overlapping_replays_stay_in_step(check):
    outcome = check((KERNELS / "doorbell.cu").read_text())
    assert outcome.returncode == 0, outcome.stdout


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_kernel_is_found(check, fault):
    source, (piece, replacement, complaint) = (KERNELS / "doorbell.cu").read_text(), FAULTS[fault]
    assert source.count(piece) == 1
    outcome = check(source.replace(piece, replacement))
    assert outcome.returncode == 1 and re.search(f"seed .*({complaint})", outcome.stdout)
