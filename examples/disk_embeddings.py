"""An embedding table that stays on disk, and is read while the model's first layers run.

    pip install torch transformers
    python examples/disk_embeddings.py --table 4GiB
    python examples/disk_embeddings.py --random-weights     # no download

The newest models look up hashed n-grams in tables of 50 GiB and more. Here a table of random
numbers is written to a safetensors file, and each token adds the mean of some of its rows to the
input of a late layer. The ids go out before the first layer, so the disk works while the model
does. On a GPU a decoding step is still one CUDA graph. Each run starts with the page cache cold.
"""

import argparse
import json
import mmap
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import generation
import numpy as np
import torch

import hostline as hl
from hostline.torch import OnHost


class Overlapped:
    """Two hooks: one sends the ids out before the first layer, and one joins at a later layer."""

    def __init__(self, table: "Table") -> None:
        self.lookup = OnHost(table.read, like=table.like)

    def start(self, ids: torch.Tensor, positions: torch.Tensor) -> None:
        self.rows = self.lookup.submit(ids, positions)

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.rows.join(after=hidden)


class Plain:
    """The usual way: stop at the layer that needs the rows, and read them."""

    def __init__(self, table: "Table") -> None:
        self.read = torch.compiler.disable(lambda ids, at: table.read(ids.cpu(), at.cpu()))

    def start(self, ids: torch.Tensor, positions: torch.Tensor) -> None:
        self.keys = ids, positions

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.read(*self.keys).to(hidden.device)


class Table:
    """The float16 tensor "table" of a safetensors file, read through a memory mapping."""

    def __init__(self, path: Path, rows_per_token: int, dtype: torch.dtype) -> None:
        self.path, self.rows_per_token, self.dtype, self.seconds = path, rows_per_token, dtype, 0.0
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))["table"]
            start = file.tell() + header["data_offsets"][0]
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.memory.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch rows that nobody wants.
        self.rows = np.ndarray(header["shape"], np.float16, self.memory, start)
        self.width = header["shape"][1]

    def like(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return torch.empty((*ids.shape, self.width), dtype=self.dtype, device="meta")

    def read(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        # A token's position stands in for the tokens before it, which an n-gram would hash.
        keys = (ids.numpy() * 8191 + positions.numpy())[..., None] * self.rows_per_token
        index = (keys + np.arange(self.rows_per_token)) * 1_000_003 % len(self.rows)
        rows = torch.from_numpy(self.rows.take(index, axis=0))  # `take` releases the GIL.
        self.seconds += time.perf_counter() - start
        return rows.float().mean(dim=-2).to(self.dtype)

    def make_cold(self) -> None:
        self.memory.madvise(mmap.MADV_DONTNEED)
        with self.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_table(path: Path, nbytes: int, width: int) -> None:
    """Writes it a block at a time, since safetensors' own writer needs all of it in memory."""
    rows = nbytes // (2 * width)
    if not 0 < rows * 2 * width < shutil.disk_usage(path.parent).free:
        raise ValueError(f"--table must hold one row at least, and fit in {path.parent}")
    entry = {"dtype": "F16", "shape": [rows, width], "data_offsets": [0, rows * 2 * width]}
    header = json.dumps({"table": entry}).encode().ljust(4096 - 8)
    block = np.random.default_rng(0).standard_normal((4096, width), np.float32).astype(np.float16)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for number, first in enumerate(range(0, rows, len(block))):
            file.write(np.roll(block, number)[: rows - first].data)
        file.flush()
        os.fsync(file.fileno())  # Only pages that are on the disk can leave the page cache.


class Hooks:
    """Connects `way`, which may be changed between runs, to a transformers model."""

    def __init__(self, model: Any, layer: int, way: Overlapped | Plain) -> None:
        self.way = way
        layers = next(it for it in model.modules() if isinstance(it, torch.nn.ModuleList))
        if not -len(layers) <= layer < len(layers):
            raise ValueError(f"--layer is {layer}, and the model has {len(layers)} layers")
        model.base_model.register_forward_pre_hook(self.before_model, with_kwargs=True)
        layers[layer].register_forward_pre_hook(self.before_layer)

    def before_model(self, module: Any, args: Any, kwargs: Any) -> None:
        self.way.start(args[0] if args else kwargs["input_ids"], kwargs["position_ids"])

    def before_layer(self, module: Any, args: Any) -> Any:
        return self.way.finish(args[0]), *args[1:]


def compare(
    model: Any, hooks: Hooks, table: Table, ids: torch.Tensor, count: int, repeats: int
) -> tuple[float, float, float]:
    """Tokens a second of the plain and the overlapped way, and the plain way's share of reading."""
    ways, rounds, outputs = (Plain(table), Overlapped(table)), [], set()
    # The ways take turns, and the first round only warms up.
    for _ in range(1 + repeats):
        figures = []
        for hooks.way in ways:
            table.make_cold()
            table.seconds = 0.0
            tokens, rate = generation.generate(model, ids, count)
            outputs.add(tuple(tokens))
            figures += [rate, table.seconds * rate / count]
        rounds.append(figures)
    if len(outputs) > 1:
        raise ValueError(f"the two ways gave different tokens: {outputs}")
    plain, share, overlapped, _ = map(statistics.median, zip(*rounds[1:], strict=True))
    return plain, overlapped, share


def size(argument: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:i?B)?", argument, re.I)):
        raise argparse.ArgumentTypeError(f"{argument!r} is not a size such as 512MiB or 2GiB")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))


def parse_options() -> argparse.Namespace:
    parser = generation.new_parser(__doc__, "distilbert/distilgpt2")
    add = parser.add_argument
    add("--table", type=size, default="1GiB", help="the table's size, such as 512MiB")
    add("--folder", type=Path, default=".", help="where to keep it meanwhile; not a RAM disk")
    add("--rows", type=generation.positive, default=128, help="rows read for each token")
    add("--layer", type=int, default=-1, help="the layer whose input gets them")
    add("--repeats", type=generation.positive, default=3, help="timed runs of each way")
    return parser.parse_args()


def main(options: argparse.Namespace) -> None:
    # Threads that spin on every core would starve the reader.
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    model, ids = generation.load(options, "llama")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "table.safetensors")
        write_table(path, options.table, model.config.hidden_size)
        table = Table(path, options.rows, model.dtype)
        hooks = Hooks(model.to(options.device), options.layer, Plain(table))
        runs = options.max_tokens, options.repeats
        plain, overlapped, share = compare(model, hooks, table, ids, *runs)
    print(f"Both ways give the same tokens. Tokens a second on {model.device}:")
    print(f"  the plain way  {plain:8.1f}   {share:.0%} of its time goes to reading")
    print(f"  hostline       {overlapped:8.1f}   {overlapped / plain:.2f} times as many")


if __name__ == "__main__":
    try:
        main(parse_options())
    except (OSError, ValueError, hl.CallbackError) as error:
        sys.exit(f"disk_embeddings: {error}")
