"""Time code on a GPU or the CPU, with NVBench's Python API, flags and files.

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
