"""The real frameworks on the stand-in. Unmarked tests ask the same of a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cuda_driver as cu
from support.programs import source_of

TESTS = Path(__file__).parents[1]


def skip_a_kernel():
    import cupy

    _ = cupy.zeros(3) + 1


def test_torchs_operators_run_in_stream_order_and_in_graphs():
    torch = pytest.importorskip("torch")
    x, seen = torch.arange(6.0, device="cuda").view(2, 3), torch.zeros(2, 2, pin_memory=True)

    def step():
        x.add_(1)
        seen.copy_(x @ x.T, non_blocking=True)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(), stream.synchronize()
        with cu.Latch(stream):
            step()
            assert seen.tolist() == [[14, 32], [32, 77]]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    assert seen.tolist() == [[29, 56], [56, 110]]
    graph.replay()
    assert x[x > 6].tolist() == [7, 8] and seen.tolist() == [[50, 86], [86, 149]]


@pytest.mark.standin
def test_run_counts_skipped_kernels_and_does_not_fail():
    pytest.importorskip("cupy")
    hidden = ("LD_LIBRARY_PATH", "PYTHONPATH", "STANDIN_JOURNAL")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    command = [TESTS / "standin/run", sys.executable, "-c", source_of(skip_a_kernel)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert result.stderr.startswith("stand-in libcuda: skipped 1 of cupy_add")


@pytest.mark.standin
def test_a_skipped_kernel_fails_its_test_and_a_choice_lists_it(run_script, tmp_path):
    pytest.importorskip("cupy")

    def suite():
        def test_unmarked():
            skip_a_kernel()

        @pytest.mark.skips_kernels
        def test_marked():
            skip_a_kernel()

        def test_free():
            with cu.Latch(cu.Stream(), limit=0.1), cu.context(), cu.standin.choose("free", False):
                cu.call("cuMemFreeHost", cu.create("cuMemHostAlloc", 16, 0))

    (tmp_path / "test_inner.py").write_text(source_of(suite))
    options = ["-p", "conftest", "--standin", "--list-affected", tmp_path / "list", tmp_path]
    main = "import pytest, sys; sys.exit(pytest.main(['--rootdir', sys.argv[-1], *sys.argv[1:]]))"
    printed = run_script(main, "-c", os.devnull, *options, status=1).stdout
    assert "ERROR at teardown of test_unmarked" in printed and "skipped cupy_add" in printed
    assert "3 passed" in printed and "1 error" in printed
    assert (tmp_path / "list").read_text() == "test_inner.py::test_free\n"
