"""A short `layout.py --device cuda`, whose checks stay on the GPU.

The peers are eager torch, cuTENSOR where it is installed, and with --compile torch.compile.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import layout_cutensor
import layout_shapes as shapes
import torch
from layout import TARGETS, compare, summarise
from layout_contenders import PLAIN, Contender, across_the_bus
from layout_shapes import Case

import hostline as hl


class CheckedOnGpu(Contender):
    def check(self) -> None:
        self.spoil()
        if not torch.equal(self.run().view(torch.uint8), self.expected.view(torch.uint8)):
            raise SystemExit(f"{self.name} gave a wrong answer")


def set_up(case: Case, compiles: bool) -> list[Contender]:
    # These bytes make no NaN and no subnormal number, either of which cuTENSOR might change.
    noise = torch.randint(8, 64, (case.nbytes,), dtype=torch.uint8, device="cuda")
    x = noise.view(getattr(torch, case.dtype)).view(case.shape)
    expected = x.permute(case.perm).contiguous()
    out = torch.empty_like(expected)
    flat = out.view(case.shape)
    runs: list[tuple[str, Callable[[], Any], Any]] = [
        (PLAIN, lambda: flat.copy_(x), x),
        ("hostline", lambda: hl.transpose(x, case.perm, out=out), expected),
        ("torch", lambda: out.copy_(x.permute(case.perm)), expected),
    ]
    if permute := layout_cutensor.permutation(x, case.perm, out):
        runs.append(("cuTENSOR", permute, expected))
    # torch.compile generates no code for complex numbers.
    if compiles and not x.is_complex():
        torch.compiler.reset()
        compiled = torch.compile(lambda x, out: out.copy_(x.permute(case.perm)), dynamic=False)
        runs.append(("torch.compile", lambda: compiled(x, out), expected))
    return [CheckedOnGpu(*run, torch.cuda.synchronize, out.zero_) for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few small cases, as a check")
    parser.add_argument(
        "--compile",
        action="store_true",
        help="only the listed cases, beside torch.compile too, which takes seconds for each",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU and a CUDA build of torch")
    rounds = 1 if options.quick else 5
    if options.quick:
        print("With --quick the arrays are small, and the targets do not apply.")

    def section(title: str, kind: str, cases: list[Case], contenders: Any) -> None:
        print(f"\n# {title}")
        cases = [cases[0].resized(1 << 14)] if options.quick else cases
        summarise(compare(cases, contenders, rounds, True), TARGETS["cuda", kind])

    on_gpu = functools.partial(set_up, compiles=options.compile)
    section("listed", "listed", shapes.listed(), on_gpu)
    if options.compile:
        return
    section("generated", "generated", shapes.generated(30, 0), on_gpu)
    transfers = [case.resized(64 << 20) for case in shapes.listed()[::7]]
    for upward in (True, False):
        transfer = functools.partial(across_the_bus, upward=upward)
        section(f"pinned, {'to' if upward else 'from'} the GPU", "pinned", transfers, transfer)


if __name__ == "__main__":
    main()
