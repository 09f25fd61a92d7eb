"""Connects torch and CuPy to the stand-in as they are imported. Until then it loads nothing."""

import os
import sys
from importlib.machinery import PathFinder


def library(name):
    import ctypes

    return ctypes.CDLL(os.path.join(os.environ["HOSTLINE_STANDIN"], name))


def _connect_torch(path):
    import ctypes
    import runpy

    # The runtime's structures differ between major versions. Any other torch finds no GPU.
    cuda = runpy.run_path(os.path.join(os.path.dirname(path), "version.py"))["cuda"]
    if not str(cuda).startswith("13."):
        return
    # Loaded before torch's own runtime, it is the first place where torch finds each call.
    ctypes.CDLL(library("libstandin_runtime.so")._name, os.RTLD_GLOBAL)
    # Triton links its launcher to the driver that it finds here.
    os.environ["TRITON_LIBCUDA_PATH"] = os.environ["HOSTLINE_STANDIN"]


def _connect_cupy():
    from .cython_runtime import redirect

    redirect(sys.modules["cuda.bindings.cyruntime"], library("libstandin_runtime.so"))


def _install_torch_kernels():
    import torch

    from . import torch_kernels

    torch.cuda._lazy_call(torch_kernels.install)


def _install_triton_kernels():
    from . import triton_kernels

    triton_kernels.install()


BEFORE = {"torch": _connect_torch}
AFTER = {
    "cuda.bindings.cyruntime": _connect_cupy,
    "torch": _install_torch_kernels,
    "torch._inductor.runtime.triton_heuristics": _install_triton_kernels,
}


class _Finder:
    """Finds nothing new, but does the steps above around the loading of their modules."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in BEFORE | AFTER or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        create, execute = spec.loader.create_module, spec.loader.exec_module

        def create_module(spec):
            if name in BEFORE:
                BEFORE[name](spec.origin)
            return create(spec)

        def exec_module(module):
            execute(module)
            if name in AFTER:
                AFTER[name]()

        spec.loader.create_module, spec.loader.exec_module = create_module, exec_module
        return spec


def install():
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
