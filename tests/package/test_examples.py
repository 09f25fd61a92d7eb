"""The examples of guided decoding, of training, of `Native` and of a KV cache."""

import collections
import contextlib
import importlib.util
import json
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
DECODING = ("torch", "transformers", "llguidance", "jsonschema")


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_hand_over_between_processes(run_script):
    whole, cut_short = run_script(EXAMPLES / "hand_over.py").stdout.splitlines()
    assert whole == "20 frames arrived on cuda:0"
    assert cut_short.startswith("after 10 frames") and "was killed" in cut_short


@needs("torch")
@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": ""}], ids=["graph", "cpu"])
def test_the_readmes_example(run_script, env):
    assert run_script(EXAMPLES / "layer_on_host.py", env=env).stdout == "torch.Size([1, 8])\n"


@needs("torch")
@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": ""}], ids=["graph", "cpu"])
def test_the_guides_graph(run_script, env):
    assert run_script(EXAMPLES / "in_a_graph.py", env=env).stdout == "[1, 3, 2, 0]\n"


def test_native_with_ctypes(run_script):
    printed = run_script(EXAMPLES / "native_ctypes.py").stdout
    assert "[ 9. 18. 27. 36.]" in printed and "it returned 2" in printed


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_pages_are_offloaded_and_restored(run_script, where):
    printed = run_script(EXAMPLES / "kv_offload.py", f"--device={where}", "--pages=4", "--steps=2")
    assert printed.stdout.count("all correct") == 2


@needs("numba")
def test_native_with_numba(run_script):
    assert len(run_script(EXAMPLES / "native_numba.py").stdout.strip("[ ]\n").split()) == 8


@needs("torch", "scipy")
def test_a_model_learns_through_scipy(monkeypatch, device):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("scipy_layer")
    torch, random = example.torch, example.np.random.default_rng(0)
    shapes = (example.CHANNELS, example.SPECTRA), (2, example.CHANNELS)
    inputs = [torch.tensor(random.normal(size=shape), requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(example.unmix, inputs, fast_mode=True)
    losses = example.train(device.kind, 40, compiled=False)
    assert losses[-1] < losses[0] / 10


@needs(*DECODING)
def test_every_way_of_decoding_gives_valid_json(run_script, tmp_path):
    fields = {"tags": {"type": "array", "items": {"type": "string"}}, "n": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    options = ["--random-weights", "--isolated", "--repeats=1", "--max-tokens=64"]
    script = EXAMPLES / "guided_decoding.py"
    env = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    printed = run_script(script, *options, "--schema", path, "", "é?", env=env, timeout=280).stdout
    *batches, report = printed.split("\n\n")
    documents = [json.loads(line) for batch in batches for line in batch.split("\n")]
    assert documents and all(type(d["tags"]) is list and type(d["n"]) is int for d in documents)
    title, *rates = report.splitlines()
    assert len(rates) == 5 and all(float(line.split()[-1]) > 0 for line in rates)
    assert len(documents) == 2 and "on cpu" in title


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("guided_decoding")


@needs(*DECODING)
def test_on_a_gpu_every_way_of_decoding_replays_a_graph(example, monkeypatch, capsys):
    schema = {"type": "array", "items": {"enum": [1, 23]}, "minItems": 2, "maxItems": 2}
    options = ["--random-weights", "--isolated", "--repeats=1", "--max-tokens=9"]
    monkeypatch.setattr("sys.argv", ["", *options, "--schema", json.dumps(schema), "a", "bc"])
    graph, replays = example.torch.cuda.CUDAGraph, collections.Counter()
    replay = graph.replay
    monkeypatch.setattr(graph, "replay", lambda it: (replays.update([id(it)]), replay(it)))
    with contextlib.ExitStack() as stack, example.torch.random.fork_rng([0]):
        example.main(example.parse_options(), stack)
    *batches, report = capsys.readouterr().out.split("\n\n")
    documents = [json.loads(line) for batch in batches for line in batch.split("\n")]
    assert documents and all(len(d) == 2 and {*d} <= {1, 23} for d in documents)
    assert "on cuda:0" in report
    # Each of the five ways decodes twice, and the shortest document takes six steps.
    assert len(replays) == 5 and min(replays.values()) >= 12


@needs(*DECODING)
def test_a_recorded_step_of_decoding_can_be_replayed(example):
    """A trace, like a CUDA graph, repeats only the work on tensors, and refuses to read one."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    model, tokenizer = example.random_model()
    prompts = ["a", "a longer one"]
    decoder = example.Decoder(model.eval().requires_grad_(False), tokenizer, prompts, 6)

    def step():
        logits = decoder.forward()
        decoder.sample(logits)
        return logits

    decoder.restart()
    replay = make_fx(step)()
    decoder.restart()
    logits = [replay() for _ in range(6)][-1]
    for row, prompt in enumerate(prompts):
        tokens = [decoder.end, *tokenizer.encode(prompt), *decoder.history[row, :-1].tolist()]
        torch.testing.assert_close(logits[row], model(torch.tensor([tokens])).logits[0, -1])
