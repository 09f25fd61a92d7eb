"""The `hostline` command."""

import argparse
from collections.abc import Sequence

from hostline import _info, _selftest
from hostline.bench import _commands as bench_commands


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="hostline")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Each command sets `run`, a function from the parsed arguments to the exit status.
    _info.add_command(commands)
    _selftest.add_command(commands)
    bench_commands.add_commands(commands)
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
