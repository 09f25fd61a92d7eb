"""The self-test's framework over libcuda, and the controls of the stand-in driver."""

from hostline._selftest.cuda import *  # noqa: F403

from .controls import has_call as has_call
from .controls import standin as standin
from .controls import use_standin as use_standin
