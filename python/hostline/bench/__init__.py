"""Times code on a GPU or the CPU, with NVBench's Python API, flags and files.

| To | Use |
|---|---|
| Time one function | `measure` |
| Tell whether one function is slower than another | `compare_functions` |
| Time a function over many sizes or settings | `register`, then `run_all_benchmarks` |
| Compare two saved runs | `compare` |

The last two use NVBench's words:

- An *axis* is a parameter of a benchmark, with the list of values to try.
- A *state* is one combination of the axes' values, on one device. The benchmark's function is
  called once for each state.
- A *launcher* is the function that you pass to `State.exec`. It queues the work to be timed.
- A *cold* sample times one launch, after the GPU's L2 cache has been flushed. The *batch*
  measurement times many launches in a row, with a warm cache.
- The *stopping criterion* decides when there are enough samples.

The methods of `Benchmark`, `State` and `Launch` also have the camelCase names of `cuda.nvbench`.
"""

from . import results
from ._benchmark import Benchmark
from ._compare import Comparison, ComparisonRow, compare
from ._decorators import axis, option, register
from ._errors import NVBenchRuntimeError
from ._measure import FunctionComparison, Measurement, compare_functions, measure
from ._runner import run_all_benchmarks
from ._state import CudaStream, Launch, State, Timer

__all__ = [
    "Benchmark",
    "Comparison",
    "ComparisonRow",
    "CudaStream",
    "FunctionComparison",
    "Launch",
    "Measurement",
    "NVBenchRuntimeError",
    "State",
    "Timer",
    "axis",
    "compare",
    "compare_functions",
    "measure",
    "option",
    "register",
    "results",
    "run_all_benchmarks",
]
