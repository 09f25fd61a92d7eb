// Whether this thread holds the GIL. Only Python's headers know how to ask that in each version.
#pragma once

#include <Python.h>

namespace hostline::python {

// Any thread may call this at any time. `PyGILState_Check` would not do: it is not in the stable
// ABI, and it says yes to every thread after the exit, or once there is a subinterpreter.
inline bool holds_gil() {
#if PY_VERSION_HEX >= 0x030C0000
  return PyThreadState_GetDict() != nullptr;
#else
  // In these versions the current thread state is that of the GIL's holder, whoever asks.
  PyThreadState* holder = _PyThreadState_UncheckedGet();
  return holder && holder == PyGILState_GetThisThreadState();
#endif
}

}  // namespace hostline::python
