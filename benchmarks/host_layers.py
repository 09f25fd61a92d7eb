"""Layers that run on the host, with hostline.torch.OnHost. Each part checks its answers.

hidden    The share of a host layer's time that longer work beside it hides.
disk      examples/disk_embeddings.py, sized so that the plain step reads for 40% of its time.
isolated  Eight experts beside a busy Python thread.
memory    The private memory that isolated=True adds.
split     On a GPU: examples/cpu_experts.py, beside the same model with a split at each layer.
"""

import argparse
import copy
import ctypes
import functools
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import hostline as hl
from hostline.torch import OnHost

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import cuda_driver as cu

close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)


def report(name: str, figures: str, options: argparse.Namespace) -> None:
    # A quick run, or one on the stand-in driver, checks the answers. Its figures mean nothing.
    is_timed = not (options.quick or (options.device == "cuda" and cu.standin.active))
    print(f"{name:34}{figures if is_timed else 'checked'}", flush=True)


def medians(ways: list[Callable[[], object]], rounds: int) -> list[float]:
    """The seconds that each way takes. They take turns, so that noise hits them alike."""
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(rounds):
        for way, seconds in zip(ways, times, strict=True):
            start = time.perf_counter()
            way()
            seconds.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def private_bytes(process: int | str = "self") -> int:
    """The memory that belongs to one process alone, and that no file backs."""
    text = Path(f"/proc/{process}/smaps").read_text()
    return 1024 * sum(map(int, re.findall(r"^Anonymous: +(\d+) kB", text, re.M)))


class Experts(torch.nn.Module):
    def __init__(self, width: int, count: int = 8) -> None:
        super().__init__()
        linear = functools.partial(torch.nn.Linear, width, width)
        self.each = torch.nn.ModuleList(
            torch.nn.Sequential(linear(), torch.nn.SiLU(), linear()) for _ in range(count)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return sum(expert(x) for expert in self.each)


def hidden(options: argparse.Namespace) -> None:
    width = 8 if options.quick else 512
    layer, other, x = Experts(width, 2), Experts(width, 3), torch.randn(width // 2, width)
    on_host = OnHost(layer)

    def both(x: torch.Tensor) -> torch.Tensor:
        pending, y = on_host.submit(x), other(x)
        return pending.join(after=y) + y

    compiled = functools.partial(torch.compile, backend="eager" if options.quick else "inductor")
    for name, prepare in {"eager": lambda it: it, "compiled": compiled}.items():
        ways = [functools.partial(it, x) for it in (layer, prepare(other), prepare(both))]
        close(ways[2](), ways[0]() + ways[1]())
        host, alone, together = medians(ways, 1 if options.quick else 100)
        times = f"{host * 1e3:.1f} ms beside {alone * 1e3:.1f} ms take {together * 1e3:.1f} ms"
        share = 1 - (together - alone) / host
        report(f"hidden, {name}", f"{share:.0%} (target: 85%); {times}", options)


def disk(options: argparse.Namespace) -> None:
    import disk_embeddings as example
    import generation

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 12}
    model = generation.random_model("llama", **({} if options.quick else sizes))
    nbytes, count, repeats = (1 << 20, 2, 1) if options.quick else (options.table << 20, 24, 5)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        example.write_table(path := Path(folder, "table"), nbytes, model.config.hidden_size)
        ids = torch.tensor([[1]])
        generation.generate(model, ids, count)
        before, table = private_bytes(), example.Table(path, 32, torch.float32)
        hooks = example.Hooks(model, -1, example.Plain(table))
        for _ in range(0 if options.quick else 3):
            *_, share = example.compare(model, hooks, table, ids, count // 2, 1)
            wanted = table.rows_per_token * (0.4 / 0.6) / (share / (1 - share))
            table.rows_per_token = max(1, min(round(wanted), 4096))
        plain, ours, share = example.compare(model, hooks, table, ids, count, repeats)
        grown = (private_bytes() - before) / nbytes
    details = f"{table.rows_per_token} rows a token, {share:.0%} of the plain step"
    rates = f"{ours:.1f} against {plain:.1f} tokens a second"
    report("disk", f"{ours / plain:.2f} times (target: 1.4); {rates}; {details}", options)
    report("disk, private memory", f"{grown:.1%} of the table (target: under 10%)", options)


def seconds_of_a_call(on_host: OnHost, stream: hl.Stream, x: Any, count: int, busy: bool) -> float:
    """The calls are queued first, so that only they, and not the queuing, meet the busy thread."""

    def spin() -> None:
        while not done:
            pass

    gate, done, thread = hl.device("cpu").create_semaphore(), False, threading.Thread(target=spin)
    stream.wait(gate, 1)
    results = [on_host(x) for _ in range(count)]
    if busy:
        thread.start()
    start = time.perf_counter()
    gate.signal(1)
    stream.synchronize()
    seconds, done = time.perf_counter() - start, True
    if busy:
        thread.join()
    close(results[-1], on_host.module(x))
    return seconds / count


def isolated(options: argparse.Namespace) -> None:
    width, stream = 8 if options.quick else 512, hl.device("cpu").create_stream()
    x, rounds = torch.randn(8, width), 1 if options.quick else 5
    for is_isolated, count in ((True, 100), (False, 3)):
        on_host = OnHost(Experts(width), isolated=is_isolated, stream=stream)
        run = functools.partial(
            seconds_of_a_call, on_host, stream, x, 1 if options.quick else count
        )
        times = [(run(busy=False), run(busy=True)) for _ in range(rounds)]
        alone, beside = map(statistics.median, zip(*times, strict=True))
        figures = f"{beside / alone:.2f} times{' (target: 1.3)' * is_isolated}"
        figures += f"; {alone * 1e3:.1f} ms alone, {beside * 1e3:.1f} ms beside a busy thread"
        report(f"isolated={is_isolated}", figures, options)


def memory(options: argparse.Namespace) -> None:
    def run_isolated(module: Experts) -> int:
        """Returns the private memory of the process that has run the module."""
        x, on_host = torch.ones(1, module.each[0][0].in_features), OnHost(module, isolated=True)
        close(on_host(x), module(x))
        return private_bytes(on_host._function.pid)

    module = Experts(8 if options.quick else 2048)
    # OnHost trims the heap, and what earlier parts have left there must not count in its favour.
    ctypes.CDLL(None).malloc_trim(0)
    weights, before = sum(it.nbytes for it in module.parameters()), private_bytes()
    in_child = run_isolated(module)
    in_parent = private_bytes() - before
    in_child -= in_child if options.quick else run_isolated(Experts(8))
    # The weights leave this process's private memory for memory that both processes share.
    added = (in_parent + weights + in_child) / weights
    figures = f"{added:.1%} of {weights >> 20} MiB of weights (target: no second copy)"
    report("isolated, added memory", figures, options)


class Split(torch.nn.Module):
    """Experts on the host as engines run them today: the CUDA graph ends, and the host waits."""

    def __init__(self, experts: torch.nn.Module) -> None:
        super().__init__()
        self.number = len(SPLIT_EXPERTS)
        SPLIT_EXPERTS.append(experts)

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return run_split(self.number, list(args))


SPLIT_EXPERTS: list[torch.nn.Module] = []


@torch.library.custom_op("benchmark::split", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def run_split(number: int, args: list[torch.Tensor]) -> torch.Tensor:
    return SPLIT_EXPERTS[number](*(it.cpu() for it in args)).to(args[0].device)


run_split.register_fake(lambda number, args: torch.empty_like(args[0]))


def split(options: argparse.Namespace) -> None:
    import cpu_experts as example
    import generation

    sizes = example.TINY | {"num_hidden_layers": 1}
    if not options.quick:
        sizes = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8}
        sizes |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
        sizes |= {"shared_expert_intermediate_size": 4096}
    ours = generation.random_model("qwen2_moe", **sizes)
    theirs = copy.deepcopy(ours)
    for our_block, their_block in zip(*map(example.blocks_of, (ours, theirs)), strict=True):
        example.keep_experts_on_host(our_block)
        their_block.experts = Split(their_block.experts)
    ids, count = torch.tensor([[1]]), 4 if options.quick else 64
    ways = [functools.partial(generation.generate, it.cuda(), ids, count) for it in (ours, theirs)]
    # The two are fused differently, so rounding may part their later tokens.
    assert len({tuple(way()[0][:4]) for way in ways}) == 1
    whole, parted = medians(ways, 1 if options.quick else 5)
    rates = f"{count / whole:.1f} against {count / parted:.1f} tokens a second"
    report("one graph, beside a split one", f"{parted / whole:.2f} times as fast; {rates}", options)


PARTS = {it.__name__: it for it in (hidden, disk, isolated, memory, split)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", choices=PARTS, action="append", help="by default, the device's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--table", type=int, default=1024, help="the size of the table, in MiB")
    parser.add_argument("--folder", default=".", help="where to keep it meanwhile; not a RAM disk")
    parser.add_argument("--quick", action="store_true", help="check the answers, briefly")
    options = parser.parse_args()
    if options.device == "cpu":
        torch.set_num_threads(1)  # One core runs the host layer, and another the work beside it.
    for name in options.part or (["split"] if options.device == "cuda" else list(PARTS)[:-1]):
        PARTS[name](options)


if __name__ == "__main__":
    main()
