"""Inductor's launcher, which holds the GIL, behind calls that need it."""

import pytest

import cuda_driver as cu
import hostline as hl
from support.torch_tools import add, compiled, torch


@pytest.mark.parametrize("is_tested", [True, False], ids=["tested torch", "any other torch"])
def test_a_loop_that_fills_the_launch_queue_does_not_stall_its_calls(run_script, is_tested):
    def program(is_tested):
        import hostline._torch.private

        x, count = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda")
        kernel = compiled(lambda x: x.add_(1), "inductor")
        if not is_tested:
            # The call breaks the graph, and only later kernels get a launcher that is safe.
            hostline._torch.private.IS_TESTED = False
            torch.compile(lambda x: hl.notify(len, x), backend="eager")(x)
        kernel(x), kernel(x), hl.call(add, count, out=count)
        # The GPU is busy until the launch queue is full, and then reaches the call.
        cu.spin(cu.Stream(handle=torch.cuda.current_stream().cuda_stream), 1.5e9)
        hl.call(add, count, out=count, max_stall=3)
        for _ in range(1100):
            kernel(x)
        hl.current_stream().synchronize()
        print(x.item(), count.item())

    assert run_script(program, is_tested).stdout == "1102.0 2.0\n"
