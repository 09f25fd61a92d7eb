"""The least that an installed hostline must do. check_installs.py runs this in each environment."""

import sys
import sysconfig

import ml_dtypes
import numpy as np

import hostline as hl

x = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3)
assert (hl.transpose(x) == x.T).all()
out = np.empty_like(x)
hl.call(lambda x: x + x, x, out=out, stream=hl.device("cpu").stream).result()
assert (out == x + x).all()
assert hl.__file__.startswith(sys.prefix)
assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
