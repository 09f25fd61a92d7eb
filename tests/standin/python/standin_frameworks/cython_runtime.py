"""CuPy calls the CUDA runtime through cuda.bindings, which has that runtime linked into it.

Cython modules hand their functions to each other as capsules, so each can be pointed elsewhere.
"""

import ctypes

set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def redirect(module, runtime):
    """Gives `runtime`'s functions to the modules that import them from `module` from now on."""
    for name, capsule in module.__pyx_capi__.items():
        if hasattr(runtime, name):
            set_pointer(capsule, ctypes.cast(runtime[name], ctypes.c_void_p))
