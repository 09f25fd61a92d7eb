"""A server with continuous batching, whose step is recorded once and differs every time.

    pip install torch transformers llguidance jsonschema
    python examples/serve.py                      # serves some clients of its own, with mishaps
    python examples/serve.py --random-weights     # no download
    python examples/serve.py --port 8000          # serves until Ctrl-C
    echo '{"prompt": "Is water wet?", "schema": {"enum": ["yes", "no"]}}' | nc localhost 8000

A request is a line of JSON, and so is each token of its answer. On a GPU the step is a CUDA graph.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import signal
from collections.abc import AsyncGenerator
from typing import Any

import jsonschema
import tokenizers
import torch
import transformers
from guided_decoding import cache_keyword, pretrained_model, random_model
from json_guide import Guides

import hostline as hl

ROWS, LENGTH = 4, 192
# What became of a row's mask. The guide writes the first two, and a failed call the last.
MADE, STUCK, LOST = 0, 1, 2


class RowCache(transformers.DynamicCache):
    """Keys and values, with every row of the batch at a position of its own."""

    def __init__(self, positions: torch.Tensor):
        super().__init__()
        self.positions, self.stores = positions, {}

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> Any:
        if layer not in self.stores:
            shape = (*keys.shape[:2], LENGTH, keys.shape[3])
            self.stores[layer] = keys.new_zeros(shape), values.new_zeros(shape)
        at = self.positions.view(-1, 1, 1, 1).expand_as(keys)
        old_keys, old_values = self.stores[layer]
        return old_keys.scatter_(2, at, keys), old_values.scatter_(2, at, values)


@dataclasses.dataclass
class Request:
    prompt: list[int]
    schema: str | None
    max_tokens: int
    answer: list[int] = dataclasses.field(default_factory=list)
    # The token that the next step reads. Prompts are read in the same steps, one token in each.
    position: int = 0
    lost_masks: int = 0
    is_over: bool = False
    key: int = dataclasses.field(default_factory=itertools.count().__next__)
    # Tokens, then None or an error.
    replies: asyncio.Queue[Any] = dataclasses.field(default_factory=asyncio.Queue)

    def needs_mask(self) -> bool:
        return self.schema is not None and self.position >= len(self.prompt) - 1

    def advance(self, token: int, mask: int, end: int) -> list[Any]:
        """Takes the outcome of a step, and returns the replies. A lost mask repeats the step."""
        self.lost_masks += mask == LOST
        if mask == STUCK or self.lost_masks > 3:
            self.is_over = True
            return [ValueError("the schema could not be followed")]
        self.position += mask == MADE
        if mask == LOST or self.position < len(self.prompt):
            return []
        self.answer.append(token)
        self.is_over = token == end or len(self.answer) == self.max_tokens
        return [token, None] if self.is_over else [token]


class Server:
    def __init__(self, model: Any, tokenizer: Any):
        self.model, self.tokenizer, self.end = model, tokenizer, tokenizer.eos_token_id
        vocabulary, self.loop = model.config.vocab_size, asyncio.get_running_loop()
        self.guide = hl.Isolated(Guides, tokenizer.backend_tokenizer.to_str(), vocabulary, self.end)
        self.restarting: asyncio.Task[None] | None = None
        self.restarts = 0
        self.rows: dict[int, Request] = {}
        self.has_room, self.has_work = asyncio.Semaphore(ROWS), asyncio.Event()
        self.admissions = hl.device("cpu").create_stream()
        self.stream = hl.device(model.device).create_stream()
        self.record(vocabulary)

    def record(self, vocabulary: int) -> None:
        model = self.model
        self.plan = torch.zeros(4, ROWS, dtype=torch.long, pin_memory=model.device.type == "cuda")
        with model.device:
            plan, slots = torch.zeros(4, ROWS, dtype=torch.long), torch.arange(LENGTH)
            logits, chosen = torch.zeros(ROWS, vocabulary), torch.zeros(ROWS, dtype=torch.long)
            masks = torch.zeros(ROWS, (vocabulary + 31) // 32, dtype=torch.int32)
            outcomes, bits = torch.zeros(ROWS, dtype=torch.int32), torch.arange(32).int()
        tokens, positions, live, count = plan[0], plan[1], plan[2], plan[3, :1]
        cache = {cache_keyword(model): RowCache(positions)}

        def predict(_: hl.Stream) -> None:
            hidden = torch.where(slots <= positions[:, None], 0.0, -torch.inf).to(model.dtype)
            inputs = {"attention_mask": hidden[:, None, None], "position_ids": positions[:, None]}
            logits.copy_(model(tokens[:, None], **inputs, **cache).logits[:, 0])

        def sample(_: hl.Stream) -> None:
            allowed = (masks[:, :, None] >> bits & 1).flatten(1)[:, :vocabulary]
            chosen.copy_(logits.masked_fill(allowed == 0, -torch.inf).argmax(dim=1))

        predict(self.stream), sample(self.stream)  # No graph can hold a kernel's first use.
        self.stream.device.synchronize()

        self.step = step = self.stream.device.create_command_buffer()
        step.copy(self.plan, plan)
        step.fill(masks, -1)
        step.fill(outcomes, MADE)
        self.masking = step.call(
            self.guide.fill,
            out=(hl.select(masks, live, count=count), hl.select(outcomes, live, count=count)),
            in_place=True,
            when=count,
            join=False,
            on_error=("keep", LOST),
            name="grammar",
        )
        step.launch(predict)
        step.join(self.masking)
        step.launch(sample)
        self.delivery = step.notify(self.deliver, chosen, outcomes)
        step.end()

    async def run(self) -> None:
        while True:
            batch = {
                row: request
                for row, request in self.rows.items()
                if not request.is_over and not (self.restarting and request.needs_mask())
            }
            if not batch:
                await self.has_work.wait()
                self.has_work.clear()
                continue
            with hl.span("plan a step"):
                self.queue_step(batch)
            try:
                await self.stream.synchronize_async()
            except hl.CallbackError as error:
                if "grammar" not in str(error):
                    raise
                self.restart()

    def queue_step(self, batch: dict[int, Request]) -> None:
        tokens, positions, live, count = self.plan.numpy()
        for row, it in batch.items():
            tokens[row], positions[row] = (it.prompt + it.answer)[it.position], it.position
        guided = {row: it for row, it in batch.items() if it.needs_mask()}
        live[: len(guided)], count[0] = list(guided), len(guided)
        documents = [(it.key, it.schema, it.answer) for it in guided.values()]
        self.masking.feed(stream=self.stream, documents=documents)
        self.delivery.feed(stream=self.stream, batch=batch)
        self.stream.execute(self.step)

    def deliver(self, chosen: Any, outcomes: Any, batch: dict[int, Request]) -> None:
        """On a worker thread, while `run` waits."""
        for row, request in batch.items():
            for reply in request.advance(int(chosen[row]), int(outcomes[row]), self.end):
                self.loop.call_soon_threadsafe(request.replies.put_nowait, reply)

    def restart(self) -> asyncio.Task[None]:
        """Revives the guide, while the requests that need no mask go on."""

        def resume(_: object) -> None:
            self.restarting, self.restarts = None, self.restarts + 1
            self.has_work.set()

        if not self.restarting:
            self.restarting = asyncio.create_task(asyncio.to_thread(hl.restart, self.guide))
            self.restarting.add_done_callback(resume)
        return self.restarting

    async def check(self, schema: str) -> None:
        for _ in range(3):
            try:
                return await hl.call(self.guide.check, schema, stream=self.admissions)
            except hl.CallbackError as error:
                if isinstance(error.__cause__, ValueError):
                    raise error.__cause__ from None
                await asyncio.shield(self.restart())
        raise ValueError("the schema could not be compiled")

    async def generate(
        self, prompt: str, schema: Any = None, max_tokens: int = 128
    ) -> AsyncGenerator[int]:
        """Yields greedy tokens. Closing it gives up the request's row."""
        if not isinstance(prompt, str) or not isinstance(max_tokens, int) or max_tokens < 1:
            raise ValueError("give a string as the prompt, and an integer above 0 as max_tokens")
        tokens = [self.end, *self.tokenizer.encode(prompt)]
        if max_tokens > LENGTH - len(tokens):
            raise ValueError(f"this prompt leaves room for {max(0, LENGTH - len(tokens))} tokens")
        request = Request(tokens, None if schema is None else json.dumps(schema), max_tokens)
        if request.schema:
            await self.check(request.schema)
        async with self.has_room:
            self.rows[row := min({*range(ROWS)} - {*self.rows})] = request
            self.has_work.set()
            try:
                while (reply := await request.replies.get()) is not None:
                    if isinstance(reply, Exception):
                        raise reply
                    yield reply
            finally:
                del self.rows[row]

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serves one connection. A client cancels its request by hanging up."""
        decoder = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            try:
                fields = json.loads(await reader.readline())
                async with contextlib.aclosing(self.generate(**fields)) as tokens:
                    async for token in tokens:
                        text = decoder.step(self.tokenizer.backend_tokenizer, token) or ""
                        writer.write(line(token=token, text=text))
                        await writer.drain()
            except (TypeError, ValueError) as error:
                writer.write(line(error=str(error)))


def line(**fields: Any) -> bytes:
    return json.dumps(fields).encode() + b"\n"


PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{1,8}$"},
        "born": {"type": "integer", "minimum": 1500, "maximum": 2020},
    },
    "required": ["name", "born"],
    "additionalProperties": False,
}
REQUESTS: dict[str, dict[str, Any]] = {
    "story": {"prompt": "Once upon a time", "max_tokens": 40},
    "physicist": {"prompt": "A physicist:", "schema": PERSON},
    "cancelled": {"prompt": "Count: 1, 2,", "max_tokens": 170},
    "bad schema": {"prompt": "Anything:", "schema": {"type": "colour"}},
    "poet": {"prompt": "A poet:", "schema": PERSON},
    "yes or no": {"prompt": "Is it wet?", "schema": {"enum": ["yes", "no"]}},
    "recipe": {"prompt": "To bake bread,", "max_tokens": 12},
}


async def demonstrate(server: Server, port: int) -> dict[str, list[dict[str, Any]]]:
    """Sends more requests than there are rows, cancels one, and kills the guide during another."""

    async def client(name: str) -> list[dict[str, Any]]:
        (reader, writer), replies = await asyncio.open_connection("127.0.0.1", port), []
        with contextlib.closing(writer):
            writer.write(line(**REQUESTS[name]))
            async for reply in reader:
                replies.append(json.loads(reply))
                if (name, len(replies)) == ("physicist", 3):
                    os.kill(server.guide.pid, signal.SIGKILL)
                if (name, len(replies)) == ("cancelled", 5):
                    break
        text = "".join(reply.get("text") or reply.get("error", "") for reply in replies)
        if "schema" in REQUESTS[name] and name != "bad schema":
            jsonschema.validate(json.loads(text), REQUESTS[name]["schema"])
        print(f"{name:>10}: {text!a}")
        return replies

    replies = dict(zip(REQUESTS, await asyncio.gather(*map(client, REQUESTS)), strict=True))
    print(f"{server.delivery.runs} steps on {server.stream.device}; restarts: {server.restarts}")
    return replies


async def serve(model: Any, tokenizer: Any, port: int | None = None) -> Any:
    server = Server(model.eval().requires_grad_(False), tokenizer)
    listener = await asyncio.start_server(server.answer, "127.0.0.1", port or 0)
    with server.guide, contextlib.closing(listener):
        jobs = [server.run()]
        if port is None:
            jobs.append(demonstrate(server, listener.sockets[0].getsockname()[1]))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            tasks[0].cancel()
            await server.stream.synchronize_async()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--random-weights", action="store_true", help="a tiny model over bytes; no download")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--port", type=int, help="serve on this port of localhost, and send no requests")
    options = parser.parse_args()
    model, tokenizer = random_model() if options.random_weights else pretrained_model(options.model)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(model.to(options.device), tokenizer, options.port))
