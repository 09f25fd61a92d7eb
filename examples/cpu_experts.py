"""A mixture of experts that does not fit the GPU: its routed experts stay on the host.

    pip install torch transformers
    python examples/cpu_experts.py --dtype bfloat16
    python examples/cpu_experts.py --random-weights --isolated     # no download

The host computes the routed experts while the GPU computes the shared one, and a decoding step is
still one CUDA graph. The tokens are compared with those of the plain model on the CPU.
"""

import argparse
import sys
import types
from typing import Any

import generation
import torch

import hostline as hl
from hostline.torch import OnHost

TINY = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def overlapped_forward(block: Any, hidden: torch.Tensor) -> torch.Tensor:
    tokens = hidden.flatten(0, 1)
    _, weights, chosen = block.gate(tokens)
    routed = block.experts.submit(tokens, chosen, weights)  # the host starts here
    shared = block.shared_expert(tokens) * block.shared_expert_gate(tokens).sigmoid()
    return (routed.join(after=shared) + shared).view_as(hidden)


def keep_experts_on_host(block: Any, isolated: bool = False) -> None:
    block.experts = OnHost(block.experts, isolated=isolated)
    if hasattr(block, "shared_expert_gate"):  # Qwen's kind of block; any other keeps its forward
        block.forward = types.MethodType(overlapped_forward, block)


def blocks_of(model: Any) -> list[Any]:
    blocks = [module for module in model.modules() if hasattr(module, "experts")]
    if not blocks or isinstance(blocks[0].experts, torch.nn.ModuleList):
        raise ValueError("it needs a mixture of experts, as transformers 5 builds one")
    return blocks


def parse_options() -> argparse.Namespace:
    parser = generation.new_parser(__doc__, "Qwen/Qwen1.5-MoE-A2.7B")
    parser.add_argument(
        "--isolated", action="store_true", help="a process for each layer's experts"
    )
    return parser.parse_args()


def main(options: argparse.Namespace) -> None:
    model, ids = generation.load(options, "qwen2_moe", **TINY)
    blocks = blocks_of(model)
    expected, plain_rate = generation.generate(model, ids, options.max_tokens)

    for block in blocks:
        keep_experts_on_host(block, options.isolated)
    model.to(options.device)
    generation.generate(model, ids, options.max_tokens)  # This run compiles.
    tokens, rate = generation.generate(model, ids, options.max_tokens)

    on_host = sum(it.nbytes for block in blocks for it in block.experts.module.parameters())
    rest = sum(it.nbytes for it in model.parameters())
    print(f"Routed experts: {on_host / 2**20:.2f} MiB on the host.", end=" ")
    print(f"The rest: {rest / 2**20:.2f} MiB on {model.device}.")
    # Another device rounds differently, which can turn a near tie between two tokens.
    same = next((n for n, token in enumerate(tokens) if token != expected[n]), len(tokens))
    print(f"The first {same} of {len(tokens)} tokens equal the plain model's.")
    print(f"Tokens a second: {rate:.1f}; the plain model on the CPU: {plain_rate:.1f}")


if __name__ == "__main__":
    try:
        main(parse_options())
    except (OSError, ValueError, hl.CallbackError) as error:
        sys.exit(f"cpu_experts: {error}")
