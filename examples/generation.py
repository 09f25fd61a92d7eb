"""What cpu_experts.py and disk_embeddings.py share: options, a model, and a timed `generate`."""

import argparse
import time
from typing import Any

import torch
import transformers

import hostline as hl


def positive(argument: str) -> int:
    if int(argument) < 1:
        raise ValueError(argument)
    return int(argument)


def new_parser(description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt", nargs="?", default="The sea is")
    add("--model", default=model, help="a Hugging Face name, or a folder")
    add("--random-weights", action="store_true", help="a tiny random model; no download")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--max-tokens", type=positive, default=32)
    return parser


def random_model(kind: str, dtype: str = "float32", **sizes: Any) -> Any:
    """A model of a transformers `model_type`. Its weights are large enough to vary its tokens."""
    tiny = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        kind, **tiny | heads | sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def load(options: argparse.Namespace, kind: str, **sizes: Any) -> tuple[Any, torch.Tensor]:
    """The model, on the CPU, and the prompt's tokens. `kind` and `sizes` are for a random model."""
    if options.random_weights:
        model, ids = random_model(kind, options.dtype, **sizes), list(options.prompt.encode())
    else:
        dtype = getattr(torch, options.dtype)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        ids = transformers.AutoTokenizer.from_pretrained(options.model).encode(options.prompt)
    if not ids:
        raise ValueError("the prompt is empty")
    return model, torch.tensor([ids])


def generate(model: Any, ids: torch.Tensor, count: int, **options: Any) -> tuple[list[int], float]:
    """Returns `count` new tokens, and how many were made a second.

    On a GPU, a static cache makes transformers compile the decoding step into a CUDA graph.
    """
    ids, start = ids.to(model.device), time.perf_counter()
    tokens = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache_implementation="static",
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        pad_token_id=0,
        **options,
    )[0, ids.shape[1] :].tolist()
    seconds = time.perf_counter() - start
    # Each step raises the failures of the steps before it. This raises that of the last.
    hl.check()
    return tokens, count / seconds
