"""Other processes, which evaluate what a test tells them."""

import os
import subprocess
import sys

PEER = """
import os, pickle, resource, sys
import numpy as np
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
"""


class Peer:
    """A function that evaluates `[statements then ]expression` in its process."""

    def __init__(self, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", PEER], env=os.environ | env, **pipes)

    def tell(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answer(self):
        return eval(self.process.stdout.readline())

    def __call__(self, expression):
        self.tell(expression)
        return self.answer()
