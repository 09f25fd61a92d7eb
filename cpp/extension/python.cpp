// <hostline/python.hpp>, over rust/python/src/ffi/extension.rs.
#include "hostline/python.hpp"

#include "call_builder.hpp"
#include "glue.hpp"
#include "hostline/python/extension.rs.h"

namespace hostline::python {

using namespace hostline::detail;

namespace {

std::size_t address_of(PyObject* object) { return reinterpret_cast<std::size_t>(object); }

template <typename Action>
PyObject* new_reference(Action action) {
  return reinterpret_cast<PyObject*>(checked(action));
}

// Rust's `FeedRequest`.
struct FeedRequest {
  PyObject* keywords;
  bridge::Owned* values;
};

bridge::Thrown invoke_reader(void* reader, const void* argument) noexcept {
  const auto& request = *static_cast<const FeedRequest*>(argument);
  return catching([&] {
    std::any values = (*static_cast<FeedReader*>(reader))(request.keywords);
    *request.values = hand_over(std::make_unique<std::any>(std::move(values)));
  });
}

// An extension can load this library before Python has imported hostline. That import is what
// makes the exit wait for queued work, so it must follow. It cannot happen here, where the dynamic
// loader's lock is held, so Python is asked to do it at its next instruction.
int import_hostline(void*) {
  if (PyDict_GetItemString(PyImport_GetModuleDict(), "hostline")) return 0;
  PyObject* module = PyImport_ImportModule("hostline");
  Py_XDECREF(module);
  return module ? 0 : -1;
}
[[maybe_unused]] const int import_requested = Py_AddPendingCall(import_hostline, nullptr);

// The class for an error that C++ made itself, and that so has no cause.
PyObject* class_of(const Error& error) {
  if (dynamic_cast<const TypeError*>(&error)) return PyExc_TypeError;
  if (dynamic_cast<const ValueError*>(&error)) return PyExc_ValueError;
  if (dynamic_cast<const IndexError*>(&error)) return PyExc_IndexError;
  return PyExc_RuntimeError;
}

}  // namespace

View to_view(PyObject* array, const std::optional<Stream>& stream) {
  return View(made(
      [&] { return extension::view_of(address_of(array), stream ? &stream->raw() : nullptr); }));
}

Stream to_stream(PyObject* stream, const std::optional<Device>& device) {
  return Stream(made(
      [&] { return extension::stream_of(address_of(stream), device ? &device->raw() : nullptr); }));
}

Device to_device(PyObject* device) {
  return Device(made([&] { return extension::device_of(address_of(device)); }));
}

Semaphore to_semaphore(PyObject* semaphore) {
  return Semaphore(made([&] { return extension::semaphore_of(address_of(semaphore)); }));
}

PyObject* to_python(const View& view) {
  return new_reference([&] { return extension::view_object(view.raw()); });
}

PyObject* to_python(const Stream& stream) {
  return new_reference([&] { return extension::stream_object(stream.raw()); });
}

PyObject* to_python(const Task& task) {
  return new_reference([&] { return extension::task_object(task.raw()); });
}

PyObject* to_python(Function function, FeedReader read_feed) {
  auto wrapped = CallBuilder::function(function);
  auto reader = read_feed ? std::make_unique<FeedReader>(std::move(read_feed)) : nullptr;
  return new_reference([&] {
    return extension::function_object(std::move(wrapped),
                                      {hand_over(std::move(reader)), invoke_reader});
  });
}

void translate_exception(std::exception_ptr exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    if (const auto& cause = CauseOf::get(error)) return extension::raise_cause(*cause);
    PyErr_SetString(class_of(error), error.what());
  }
}

}  // namespace hostline::python
