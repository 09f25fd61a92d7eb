"""The server with continuous batching, against each request decoded alone and with no cache."""

import asyncio
import importlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
torch, jsonschema, llguidance, _ = map(
    pytest.importorskip, ["torch", "jsonschema", "llguidance", "transformers"]
)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("serve")


def lively_model(example):
    """Its usual small weights repeat one token, which would hide a mix-up of rows."""
    with torch.random.fork_rng([]):
        model, tokenizer = example.random_model()
        for weights in model.eval().requires_grad_(False).parameters():
            weights *= 25 if weights.ndim == 2 else 1
    return model, tokenizer


def alone(example, prompt, schema=None, max_tokens=128):
    (model, tokenizer), answer = lively_model(example), []
    end, guides = tokenizer.eos_token_id, importlib.import_module("json_guide")
    words = llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=end)
    matcher = schema and guides.new_matcher(words, json.dumps(schema))
    while end not in answer and len(answer) < max_tokens:
        logits = model(torch.tensor([[end, *tokenizer.encode(prompt), *answer]])).logits[0, -1]
        if matcher:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            logits[torch.tensor(allowed == 0)] = -torch.inf
        answer.append(int(logits.argmax()))
        assert not matcher or matcher.consume_token(answer[-1])
    return answer


def test_answers_are_those_of_the_same_requests_alone(example, device, capsys):
    model, tokenizer = lively_model(example)
    replies = asyncio.run(example.serve(model.to(device.kind), tokenizer))
    (refusal,) = replies.pop("bad schema")
    assert "cannot follow the schema" in refusal["error"]
    for name, answer in replies.items():
        request = example.REQUESTS[name] | ({"max_tokens": 5} if name == "cancelled" else {})
        assert [reply["token"] for reply in answer] == alone(example, **request), name
        if "schema" in request:
            document = json.loads("".join(reply["text"] for reply in answer))
            jsonschema.validate(document, request["schema"])
    assert len({reply["token"] for reply in replies["story"]}) > 10
    steps, report = capsys.readouterr().out.splitlines()[-1].split(" ", 1)
    assert report == f"steps on {device}; restarts: 1" and int(steps) > 40


def test_rows_are_given_up_and_plain_requests_need_no_guide(example):
    async def scenario():
        server = example.Server(*lively_model(example))
        running = asyncio.create_task(server.run())

        async def collect(*request):
            return [token async for token in server.generate(*request)]

        with server.guide:
            os.kill(server.guide.pid, signal.SIGKILL)
            endless = [server.generate("a", None, 150) for _ in range(example.ROWS)]
            await asyncio.gather(*map(anext, endless))
            waiting = asyncio.create_task(collect("b", None, 3))
            await endless.pop().aclose()
            assert await waiting == alone(example, "b", None, 3)
            assert server.restarts == 0 and server.masking.runs < 150
            with pytest.raises(ValueError, match="leaves room for 190 tokens"):
                await collect("a", None, 191)
            with pytest.raises(ValueError, match="a string as the prompt"):
                await collect(["a", "b"])
            assert await collect("c", {"const": 7}) == alone(example, "c", {"const": 7})
            assert server.restarts == 1 and not running.done()
            running.cancel()
            await server.stream.synchronize_async()

    asyncio.run(asyncio.wait_for(scenario(), 120))
