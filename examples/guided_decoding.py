"""A language model writes JSON that fits a schema, with llguidance in the middle of each step.

    pip install torch transformers llguidance jsonschema
    python examples/guided_decoding.py --isolated
    python examples/guided_decoding.py --schema '{"enum": ["yes", "no"]}' "Is water wet?"
    python examples/guided_decoding.py --random-weights     # no download

On a GPU a whole step, call included, is one CUDA graph, and nothing waits between its replays.
"""

import argparse
import contextlib
import inspect
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jsonschema
import tokenizers
import torch
import transformers
from json_guide import START, Guide

import hostline as hl

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{1,11} [A-Z][a-z]{1,11}$"},
        "born": {"type": "integer", "minimum": 1500, "maximum": 2020},
        "field": {"enum": ["physics", "music", "painting", "mathematics"]},
        "known_for": {"type": "string", "maxLength": 40},
    },
    "required": ["name", "born", "field", "known_for"],
    "additionalProperties": False,
}
PROMPTS = [f"A famous {who}, as JSON:" for who in ("physicist", "composer", "painter", "geometer")]
# How strongly each is preferred as the tokens run out, so that open strings and arrays get closed.
CLOSERS = {",": 1, "}": 2, "]": 2, '"': 3}

Step = Callable[[], object]


def cache_keyword(model: Any) -> str:
    """transformers is renaming it, and a model ignores a keyword that it does not know."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Decoder:
    """A batch being decoded. A step changes these tensors in place, so a graph can repeat it."""

    def __init__(self, model: Any, tokenizer: Any, prompts: list[str], max_tokens: int):
        self.model, self.end, self.max_tokens = model, tokenizer.eos_token_id, max_tokens
        encoded = [[self.end, *tokenizer.encode(prompt or " ")] for prompt in prompts]
        batch, width, vocabulary = len(prompts), max(map(len, encoded)), model.config.vocab_size
        length = width + max_tokens
        if length > model.config.max_position_embeddings:
            raise ValueError(
                f"the longest prompt and --max-tokens come to {length} tokens, and the model "
                f"takes {model.config.max_position_embeddings}"
            )
        self.cache = transformers.StaticCache(model.config, max_cache_len=length)
        self.cache_keyword = cache_keyword(model)
        # Without it, transformers 4 reads the cache's length from the GPU, which no graph can do.
        self.takes_cache_position = "cache_position" in inspect.signature(model.forward).parameters
        with model.device:
            self.prompts = torch.tensor([[self.end] * (width - len(row)) + row for row in encoded])
            self.padding = torch.tensor([[width - len(row)] for row in encoded])
            self.slots, self.bits = torch.arange(length), torch.arange(32, dtype=torch.int32)
            self.count = torch.zeros(1, dtype=torch.long)
            self.inputs = torch.zeros(batch, 1, dtype=torch.long)
            self.chosen = torch.zeros(batch, dtype=torch.long)
            self.history = torch.zeros(batch, max_tokens, dtype=torch.long)
            self.mask = torch.full((batch, (vocabulary + 31) // 32), -1, dtype=torch.int32)
            self.closing = torch.zeros(vocabulary)
        for text, weight in CLOSERS.items():
            self.closing[tokenizer.convert_tokens_to_ids(text)] = weight
        self.closing[self.end] = max(CLOSERS.values())
        self.on_gpu = model.device.type == "cuda"
        self.has_ended = torch.zeros((), dtype=torch.bool, pin_memory=self.on_gpu)

    def predict(self, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Adds tokens to the cache at `slots`, and returns the logits after the last."""
        keys, queries = self.slots, slots[:, None]
        visible = (keys <= queries) & ((keys >= self.padding[:, None]) | (keys == queries))
        return self.model(
            tokens,
            attention_mask=torch.where(visible[:, None], 0.0, -torch.inf).to(self.model.dtype),
            position_ids=(slots - self.padding).clamp(min=0),
            logits_to_keep=1,
            **{self.cache_keyword: self.cache},
            **({"cache_position": slots} if self.takes_cache_position else {}),
        ).logits[:, -1]

    def restart(self) -> None:
        """Reads all of the prompts but their last tokens, which the first step takes."""
        self.cache.reset()
        self.predict(self.prompts[:, :-1], self.slots[: self.prompts.shape[1] - 1])
        self.inputs.copy_(self.prompts[:, -1:])
        self.chosen.fill_(START)
        self.history.fill_(self.end)
        self.count.zero_()
        self.synchronize()
        self.has_ended.fill_(False)

    def forward(self) -> torch.Tensor:
        return self.predict(self.inputs, self.count + (self.prompts.shape[1] - 1))

    def sample(self, logits: torch.Tensor) -> None:
        """Picks each row's next token among those that `mask` allows."""
        allowed = (self.mask[:, :, None] >> self.bits & 1).flatten(1)[:, : logits.shape[1]]
        urgency = 60 * (self.count / self.max_tokens - 0.5).clamp(min=0)
        gumbel = -torch.empty_like(logits, dtype=torch.float32).exponential_().log()
        scores = logits + urgency * self.closing + 0.7 * gumbel
        self.chosen.copy_(scores.masked_fill(allowed == 0, -torch.inf).argmax(dim=1))
        self.inputs.copy_(self.chosen[:, None])
        self.history.index_copy_(1, self.count, self.inputs)
        self.has_ended.copy_((self.chosen == self.end).all(), non_blocking=True)
        self.count += 1

    def capture(self, step: Step) -> Step:
        """On a GPU, the step as a CUDA graph."""
        if not self.on_gpu:
            return step
        with torch.cuda.stream(torch.cuda.Stream()):
            self.restart()
            step()
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph.replay

    def generate(self, step: Step, seed: int) -> list[list[int]]:
        torch.manual_seed(seed)
        self.restart()
        for _ in range(self.max_tokens):
            step()
            # This reads host memory, and so does not wait for a GPU that is many steps behind.
            if self.has_ended:
                break
        self.synchronize()
        hl.check()
        return self.history.tolist()

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


def usual_way(decoder: Decoder, guide: Any) -> Step:
    """Copy to the host, mask, copy back. The rest of the step is still a graph."""
    rest = decoder.capture(lambda: decoder.sample(decoder.forward()))
    mask = torch.empty(decoder.mask.shape, dtype=torch.int32, pin_memory=decoder.on_gpu)

    def step() -> None:
        guide.fill(decoder.chosen.cpu().numpy(), out=mask.numpy())
        decoder.mask.copy_(mask, non_blocking=True)
        rest()

    return step


def in_stream(decoder: Decoder, guide: Any) -> Step:
    """The stream waits for the mask, and the launching thread does not."""

    def step() -> None:
        hl.call(guide.fill, decoder.chosen, out=decoder.mask, in_place=True)
        decoder.sample(decoder.forward())

    return decoder.capture(step)


def overlapped(decoder: Decoder, guide: Any) -> Step:
    """The mask is made while the model runs."""

    def step() -> None:
        task = hl.call(guide.fill, decoder.chosen, out=decoder.mask, in_place=True, join=False)
        logits = decoder.forward()
        task.join()
        decoder.sample(logits)

    return decoder.capture(step)


def random_model() -> tuple[Any, Any]:
    """A tiny GPT-2 whose tokens are the 256 bytes and an end."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    by_bytes = tokenizers.ByteLevelBPETokenizer({text: i for i, text in enumerate(alphabet)}, [])
    backend = tokenizers.Tokenizer.from_str(by_bytes.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    config = transformers.GPT2Config(
        vocab_size=257, n_embd=32, n_layer=2, n_head=2, bos_token_id=256, eos_token_id=256
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return transformers.GPT2LMHeadModel(config), tokenizer


def pretrained_model(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def read_schema(argument: str) -> Any:
    try:
        is_text = argument.lstrip().startswith("{")
        schema = json.loads(argument if is_text else Path(argument).read_bytes())
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except (OSError, ValueError, jsonschema.SchemaError) as error:
        raise argparse.ArgumentTypeError(f"not a JSON schema or a file of one: {error}") from error
    return schema


def positive(argument: str) -> int:
    if int(argument) < 1:
        raise ValueError(argument)
    return int(argument)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, help="the batch")
    add("--schema", type=read_schema, default=SCHEMA, help="a JSON schema, or a file of one")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--random-weights", action="store_true", help="a tiny model over bytes; no download")
    add("--isolated", action="store_true", help="also run llguidance in a process of its own")
    add("--max-tokens", type=positive, default=192, help="for each document")
    add("--repeats", type=positive, default=3, help="timed runs of each way")
    add("--seed", type=int, default=0)
    return parser.parse_args()


def checked_documents(rows: list[list[int]], tokenizer: Any, schema: Any) -> Iterator[str]:
    for row in rows:
        if tokenizer.eos_token_id not in row:
            raise ValueError(f"{tokenizer.decode(row)!r} is unfinished; raise --max-tokens")
        text = tokenizer.backend_tokenizer.decode(row[: row.index(tokenizer.eos_token_id)])
        jsonschema.validate(json.loads(text), schema)
        yield text


@torch.no_grad()
def main(options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    # Threads that spin on every core would starve the guide.
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    model, tokenizer = random_model() if options.random_weights else pretrained_model(options.model)
    model = model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
    decoder = Decoder(model, tokenizer, options.prompts, options.max_tokens)
    tokens = (tokenizer.backend_tokenizer.to_str(), model.config.vocab_size, decoder.end)
    recipe = (*tokens, json.dumps(options.schema), len(options.prompts))

    local = Guide(*recipe)
    ways: dict[str, tuple[Callable[[Decoder, Any], Step], Any]] = {
        "copy to the host, mask, copy back": (usual_way, local),
        "hl.call": (in_stream, local),
        "hl.call, join=False": (overlapped, local),
    }
    if options.isolated:
        isolated = stack.enter_context(hl.Isolated(Guide, *recipe))
        ways["hl.Isolated"] = (in_stream, isolated)
        ways["hl.Isolated, join=False"] = (overlapped, isolated)

    steps = {name: way(decoder, guide) for name, (way, guide) in ways.items()}
    rates: dict[str, list[float]] = {name: [] for name in ways}
    documents = {}
    # The ways take turns, and the first round only warms up.
    for _ in range(1 + options.repeats):
        for name, (_, guide) in ways.items():
            rows = decoder.generate(steps[name], options.seed)
            documents[name] = tuple(checked_documents(rows, tokenizer, options.schema))
            rates[name].append(guide.tokens_a_second())

    for batch in dict.fromkeys(documents.values()):
        print(*batch, sep="\n", end="\n\n")
    print(f"All are valid. Tokens a second on {model.device}, in a batch of {len(rows)}:")
    for name, (_, *timed) in rates.items():
        print(f"  {name:<35}{statistics.median(timed):>9.1f}")


if __name__ == "__main__":
    try:
        with contextlib.ExitStack() as stack:
            main(parse_options(), stack)
    except (OSError, ValueError, hl.CallbackError) as error:
        sys.exit(f"guided_decoding: {error}")
