"""Other processes, which evaluate what a test tells them."""

import os
import subprocess
import sys

from support.programs import source_of


def serve():
    """The peer's program. Its imports are there for the expressions."""
    import os  # noqa: F401
    import pickle  # noqa: F401
    import resource  # noqa: F401

    import numpy as np  # noqa: F401

    import hostline as hl

    def read(buffer):
        return hl.asview(buffer).numpy().tobytes()

    while line := sys.stdin.readline():
        try:
            statements, _, last = line.rpartition(" then ")
            exec(statements)
            answer = eval(last)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        print(repr(answer), flush=True)


class Peer:
    """A function that evaluates `[statements then ]expression` in its process."""

    def __init__(self, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            [sys.executable, "-c", source_of(serve)], env=os.environ | env, **pipes
        )

    def tell(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answer(self):
        return eval(self.process.stdout.readline())

    def __call__(self, expression):
        self.tell(expression)
        return self.answer()
