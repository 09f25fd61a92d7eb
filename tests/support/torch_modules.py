"""torch modules that an isolated process can import."""

import os
from pathlib import Path

import torch


def file_of(tensor):
    """The path that a tensor's memory is mapped from, if any."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.split()[-1]


class Reporter(torch.nn.Sequential):
    """Also says which process it runs in, in which mode, and whether its weights are mapped."""

    def forward(self, x):
        facts = [os.getpid(), self.training, file_of(self[1].weight).endswith("weights.pt")]
        return super().forward(x), torch.tensor(facts)
