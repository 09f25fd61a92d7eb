"""The glue in a framework that lacks one of the private parts that it uses."""

import importlib
import re
import sys

import pytest


@pytest.mark.parametrize(
    ("glue", "owner", "part", "oldest"),
    [
        ("hostline._torch.private.dynamo", "torch._dynamo.codegen", "PyCodegen", "torch 2.11"),
        ("hostline._jax_primitives", "jax._src.callback", "_OrderedIOEffect", "jax 0.10.1"),
    ],
)
def test_the_error_names_the_part_and_the_versions(monkeypatch, glue, owner, part, oldest):
    framework = pytest.importorskip(owner.partition(".")[0])
    monkeypatch.delattr(importlib.import_module(owner), part)
    monkeypatch.delitem(sys.modules, glue, raising=False)
    message = f"{re.escape(framework.__version__)} lacks .*{part}.*; install {oldest} to"
    with pytest.raises(ImportError, match=message):
        importlib.import_module(glue)
