"""`hostline selftest`: checks an installation on the hardware at hand.

`runner` starts a process for each check, in which `child` runs it. A check is a function of a
`Target` in one of the modules of `checks`. `cuda` reaches the driver without the runtime.
"""

from __future__ import annotations

import argparse


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "selftest",
        help="check answers, the driver's behaviour and speed on one device",
        description="Runs each check in a process of its own, and prints a report that can be "
        "pasted into a bug report. The exit status is 1 if any check fails.",
    )
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help="only these, such as calls or driver.timer")
    add("--device", metavar="URI", help="by default the first GPU, or else the CPU")
    add("--json", metavar="FILE", help="also write the report there, after each check")
    add("--timeout", metavar="SECONDS", type=float, default=30.0, help="for each check (30)")
    parser.set_defaults(run=_run, error=parser.error)


def _run(arguments: argparse.Namespace) -> int:
    from . import runner  # The other commands need none of its imports.

    return runner.main(arguments)
