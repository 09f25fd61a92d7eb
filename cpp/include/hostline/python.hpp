// Passing hostline's objects between Python and a C++ extension.
//
// This header comes with the wheel, and needs only Python.h, so it suits nanobind, pybind11 and the
// plain C API. Call its functions with the GIL held. They borrow the objects that you pass, return
// new references, and throw `hostline::Error` where they fail.
//
// In an extension, any function of hostline's C++ API that can block or that asks the CUDA driver
// releases the GIL while it runs. Lambdas that you give to hostline run without the GIL.
#pragma once

#include <Python.h>

#include <any>
#include <exception>
#include <functional>
#include <optional>

#include "hostline/hostline.hpp"

#if !defined(__GLIBCXX__) || !_GLIBCXX_USE_CXX11_ABI || defined(_GLIBCXX_DEBUG)
#error "hostline's wheel needs libstdc++ with _GLIBCXX_USE_CXX11_ABI=1 and without _GLIBCXX_DEBUG"
#endif

namespace hostline::python {

/// Returns a view of any array that `hostline.asview` takes, without a copy. The view keeps the
/// array alive. Any thread may destroy it, without the GIL, and even after Python has shut down.
///
/// Work that you then queue on `stream` runs after whatever is still writing a GPU's array. With no
/// stream, that holds for the current stream of the array's device.
View to_view(PyObject* array, const std::optional<Stream>& stream = {});

/// Returns the stream for a hostline, torch or CuPy stream, or for an integer handle. `None` means
/// the current stream of `device`, as in `hostline.current_stream`, so it follows torch's.
Stream to_stream(PyObject* stream, const std::optional<Device>& device = {});

/// Returns the device for a `hostline.Device`, a name such as "cuda:0", a `torch.device` or `None`.
Device to_device(PyObject* device);

/// Returns the semaphore of a `hostline.Semaphore`.
Semaphore to_semaphore(PyObject* semaphore);

/// These return a `hostline.BufferView`, a `hostline.Stream` and a `hostline.Task`.
PyObject* to_python(const View& view);
PyObject* to_python(const Stream& stream);
PyObject* to_python(const Task& task);

/// Turns the keywords of Python's `task.feed(...)`, a dict, into the value for `Run::fed`. It runs
/// inside `feed`, with the GIL. To refuse the keywords, it throws or sets a Python exception. It is
/// destroyed without the GIL, so it must not capture Python objects.
using FeedReader = std::function<std::any(PyObject* keywords)>;

/// Returns a `hostline.Native` that runs `function`. Python's `hostline.call`, `notify` and their
/// kin take it, and run it without the GIL. Several calls may run it at the same time. Their tasks
/// can be fed only if you give `read_feed`.
PyObject* to_python(Function function, FeedReader read_feed = {});

/// If `exception` is a `hostline::Error`, this sets the exception that hostline's Python API would
/// have raised, such as `hostline.CallbackError` or `KeyboardInterrupt`. It throws any other
/// exception again, as the exception translators of nanobind and pybind11 must.
void translate_exception(std::exception_ptr exception);

}  // namespace hostline::python
