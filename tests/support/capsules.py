"""DLPack's structures in ctypes, to make and inspect capsules by hand."""

import ctypes as c

import numpy as np

Deleter = c.CFUNCTYPE(None, c.c_void_p)
TENSOR = [
    ("data", c.c_void_p),
    ("device_type", c.c_int32),
    ("device_id", c.c_int32),
    ("ndim", c.c_int32),
    ("code", c.c_uint8),
    ("bits", c.c_uint8),
    ("lanes", c.c_uint16),
    ("shape", c.POINTER(c.c_int64)),
    ("strides", c.POINTER(c.c_int64)),
    ("byte_offset", c.c_uint64),
]
MANAGER = [("context", c.c_void_p), ("deleter", Deleter)]


class Legacy(c.Structure):
    name = b"dltensor"
    _fields_ = TENSOR + MANAGER


class Versioned(c.Structure):
    name = b"dltensor_versioned"
    _fields_ = [
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        *MANAGER,
        ("flags", c.c_uint64),
        *TENSOR,
    ]


new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)
capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)


def longs(*values):
    return (c.c_int64 * len(values))(*values)


class Handmade:
    """A capsule of 0 to 5 as int32 that counts its deleter's calls."""

    def __init__(self, kind, **fields):
        self.values, self.deleted = np.arange(6, dtype=np.int32), []
        self.tensor = kind(data=self.values.ctypes.data, device_type=1, ndim=1, bits=32, lanes=1)
        defaults = {"major": 1, "shape": longs(6), "deleter": Deleter(self.deleted.append)}
        for name, value in (defaults | fields).items():
            setattr(self.tensor, name, value)
        self.capsule = new_capsule(c.addressof(self.tensor), kind.name, None)


def take(capsule, kind):
    """The tensor in a capsule, whose deleter is now the caller's to call."""
    tensor = kind.from_address(capsule_pointer(capsule, kind.name))
    c.pythonapi.PyCapsule_SetName(c.py_object(capsule), None)
    return tensor
