"""Draws docs/trace.png from a run of examples/video_pipeline.py on the CPU device."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
FRAMES = 9
STAGES = ("capture", "upload", "convert", "model", "collect")
COLOURS = ("#3b6fb6", "#e08a1e", "#3d9970")


def record() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        example = [ROOT / "examples/video_pipeline.py", f"--frames={FRAMES}", f"--trace={trace}"]
        without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([sys.executable, *map(str, example)], env=without_gpu, check=True)
        events = json.loads(trace.read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["cat"] == "queue"]


def draw(spans: list[dict[str, Any]], path: Path) -> None:
    spans = sorted(spans, key=lambda span: span["ts"])
    # Each stage signals a semaphore of its own, and the first frame meets them in order.
    stages = defaultdict(list)
    for span in spans:
        semaphore, _ = span["args"]["signals"].split(" at ")
        stages[semaphore].append(((span["ts"] - spans[0]["ts"]) / 1e3, span["dur"] / 1e3))
    figure = Figure(figsize=(9, 2.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for row, bars in enumerate(stages.values()):
        # The edge keeps the shortest spans visible.
        axes.broken_barh(bars, (row - 0.35, 0.7), facecolors=COLOURS, edgecolors=COLOURS)
    axes.set_yticks(range(len(stages)), STAGES)
    axes.invert_yaxis()
    axes.set_xlabel("Milliseconds. A frame has one colour in every stage.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    draw(record(), ROOT / "docs/trace.png")
