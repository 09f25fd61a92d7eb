"""Models of transformers with host layers: the examples, through `generate`, on tiny models."""

import argparse
import copy
import importlib
from pathlib import Path

import pytest

import hostline as hl
from support.call_tools import explode
from support.torch_tools import compiled, replayed_graphs, torch

transformers = pytest.importorskip("transformers", minversion="5")
run_and_get_code = pytest.importorskip("torch._inductor.utils").run_and_get_code
pytestmark = pytest.mark.usefixtures("fresh_compiler")

EXAMPLES = Path(__file__).parents[2] / "examples"
IDS, COUNT = torch.tensor([[1, 2, 3]]), 6


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    names = ("generation", "cpu_experts", "disk_embeddings")
    threads = torch.get_num_threads()
    with torch.random.fork_rng([]):
        yield argparse.Namespace(**{name: importlib.import_module(name) for name in names})
    torch.set_num_threads(threads)


def generate_in_one_graph(examples, model):
    """Returns the tokens, and the launches that Inductor makes between the call and its join."""
    config = transformers.CompileConfig(fullgraph=True)
    with replayed_graphs() as graphs:
        (tokens, _), (code,) = run_and_get_code(
            examples.generation.generate, model, IDS, COUNT, compile_config=config
        )
    # The first token comes from the prompt, and the second from Inductor's warm-up.
    assert len(set(graphs)) == 1 and len(graphs) == COUNT - 2
    between = code[
        code.rindex("torch.ops.hostline.call.") : code.rindex("torch.ops.hostline.join.")
    ]
    return tokens, between.count("extern_kernels.")


def experts_and_plain(examples, kind, dtype, **sizes):
    plain = examples.generation.random_model(kind, dtype, num_hidden_layers=1, **sizes)
    plain.set_experts_implementation("eager")
    model = copy.deepcopy(plain)
    for block in examples.cpu_experts.blocks_of(model):
        examples.cpu_experts.keep_experts_on_host(block)
    return model, plain


def test_cpu_experts_overlap_the_shared_expert_in_one_cuda_graph(examples):
    model, plain = experts_and_plain(examples, "qwen2_moe", "float32", **examples.cpu_experts.TINY)
    tokens, products = generate_in_one_graph(examples, model.cuda())
    assert tokens == examples.generation.generate(plain, IDS, COUNT)[0] and len(set(tokens)) > 2
    assert products >= 3, "the shared expert's three matrix products must overlap the host"


@pytest.mark.parametrize("kind", ["qwen2_moe", "mixtral"])
def test_cpu_experts_in_bfloat16(examples, device, kind):
    sizes = examples.cpu_experts.TINY if kind == "qwen2_moe" else {}
    models = experts_and_plain(examples, kind, "bfloat16", **sizes)
    ours, theirs = (
        examples.generation.generate(it.to(device.kind), IDS, COUNT, disable_compile=True)[0]
        for it in models
    )
    assert ours == theirs and len(set(ours)) > 2


def test_a_table_on_disk_in_one_cuda_graph_and_a_read_that_fails(examples, tmp_path):
    example, model = examples.disk_embeddings, examples.generation.random_model("llama")
    without_table = examples.generation.generate(model, IDS, COUNT)[0]
    example.write_table(path := tmp_path / "table.safetensors", 1 << 18, model.config.hidden_size)
    table = example.Table(path, 1, torch.float32)
    assert (pytest.importorskip("safetensors.numpy").load_file(path)["table"] == table.rows).all()
    table.rows = table.rows * 10
    hooks = example.Hooks(model, -1, example.Plain(table))
    expected = examples.generation.generate(model, IDS, COUNT)[0]
    hooks.way = example.Overlapped(table)
    tokens, products = generate_in_one_graph(examples, model.cuda())
    assert tokens == expected != without_table
    assert products >= 7, "the first layer's seven matrix products must overlap the read"

    def read_only_the_prompt(ids, positions):
        reads.append(ids.shape[1])
        return table.read(ids, positions) if ids.shape[1] > 1 else explode()

    hooks.way.lookup._host.module, reads = read_only_the_prompt, []
    config = transformers.CompileConfig(fullgraph=True)
    with pytest.raises(hl.CallbackError, match="boom"):
        model.generate(
            IDS.cuda(), max_new_tokens=COUNT, cache_implementation="static", compile_config=config
        )
    torch.cuda.synchronize()
    assert reads[:2] == [3, 1] and len(reads) < COUNT


def test_the_examples_run_as_programs_on_the_cpu(examples, monkeypatch, capsys, tmp_path):
    options = ["", "--random-weights", "--device=cpu", "--max-tokens=4"]
    monkeypatch.setattr("sys.argv", options)
    examples.cpu_experts.main(examples.cpu_experts.parse_options())
    assert "The first 4 of 4 tokens equal" in capsys.readouterr().out
    monkeypatch.setattr("sys.argv", [*options, "--table=1.5MiB", f"--folder={tmp_path}"])
    examples.disk_embeddings.main(examples.disk_embeddings.parse_options())
    assert "times as many" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_the_math_that_compiled_models_use():
    def functions(x):
        unary = (torch.rsqrt, torch.exp, torch.tanh, torch.erf, torch.sigmoid, torch.log1p)
        rounded = (x * 1.37).bfloat16()
        return [f(x) for f in unary], x**1.7, (x - 1).sqrt().isnan(), x.softmax(0), rounded

    x = torch.linspace(0.1, 3, 8)
    results = compiled(functions, "inductor")(x.cuda())
    torch.testing.assert_close(results, functions(x), check_device=False)
    assert results[-1].tolist() == functions(x)[-1].tolist()
