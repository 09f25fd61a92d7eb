"""The handlers' idea of XLA's C interface, against the header that jaxlib ships."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cuda_driver as cu
from hostline import _core
from support.call_tools import explode
from support.samples import ML_TYPES, NUMPY_TYPES, assert_same, noise

jaxlib = pytest.importorskip("jaxlib")
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def xla(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("xla") / "frames.so", Path(__file__).parent
    headers = Path(jaxlib.__file__).parent / "include"
    command = ["cc", "-shared", "-fPIC", "-I", headers, "-o", library, source / "xla_frames.c"]
    subprocess.run(command, check=True)
    xla, address = ctypes.CDLL(library), ctypes.c_void_p
    xla.agrees_on_the_version.argtypes = [address]
    xla.run.argtypes = [address, ctypes.c_uint64, ctypes.c_char_p, address, address, address]
    xla.run.restype = ctypes.c_char_p
    return xla


def run(xla, host, dtype, source, result, stream=None):
    key = _core._xla_register(host, 1, 1)
    message = xla.run(_core._xla_handler(bool(stream)), key, dtype.encode(), source, result, stream)
    _core._xla_forget(key)
    return message


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_version(xla, on_gpu):
    assert xla.agrees_on_the_version(_core._xla_handler(on_gpu))


def test_every_dtype_runs_once(xla):
    def host(a):
        seen.append(a.dtype.name)
        return (a[::-1],)

    seen = []
    for name in NUMPY_TYPES + ML_TYPES:
        x, y = noise((3, 4), name), np.empty((3, 4), name)
        assert run(xla, host, name, x.ctypes.data, y.ctypes.data) is None
        assert_same(y, x[::-1].copy())
    assert seen == list(NUMPY_TYPES + ML_TYPES)


def test_a_gpu_s_stream_and_an_error(xla):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    stream, x = cu.Stream(), cu.upload(values)
    assert run(xla, lambda a: (a + 1,), "float32", x.address, x.address, stream.handle) is None
    np.testing.assert_array_equal(x.numpy(stream), values + 1)
    assert b"ValueError: boom" in run(xla, explode, "float32", x.address, x.address, stream.handle)
    stream.synchronize()
