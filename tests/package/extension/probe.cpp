// What test_extension.py asks of C++. None of these functions releases the GIL itself.
#include <hostline/python.hpp>
#include <thread>

namespace hl = hostline;
using namespace hl::python;

namespace {

// Makes a method of a function that takes its arguments as an array, and may throw.
template <PyObject* (*function)(PyObject* const*)>
PyMethodDef method(const char* name) {
  PyCFunction entry = [](PyObject*, PyObject* args) -> PyObject* {
    try {
      return function(PySequence_Fast_ITEMS(args));
    } catch (const hl::Error&) {
      translate_exception(std::current_exception());
      return nullptr;
    }
  };
  return {name, entry, METH_VARARGS};
}

PyObject* fail(PyObject* const* args) {
  hl::call(to_stream(args[0]), [] { throw std::runtime_error("thrown in C++"); });
  Py_RETURN_NONE;
}

PyObject* synchronize(PyObject* const* args) {
  to_stream(args[0]).synchronize();
  Py_RETURN_NONE;
}

PyObject* wait_for_one(PyObject* const* args) {
  to_semaphore(args[0]).wait(1);
  Py_RETURN_NONE;
}

PyObject* zeros_on(PyObject* const* args) {
  return to_python(hl::zeros({3}, "int32", hl::Device(PyUnicode_AsUTF8(args[0]))));
}

PyObject* new_stream(PyObject* const* args) {
  return to_python(to_device(args[0]).create_stream());
}

PyObject* read_fourth(PyObject* const* args) {
  return PyLong_FromLong(to_view(args[0]).span<const int>().at(3));
}

// Queues slow calls whose owners take the GIL when they are destroyed, as `nb::ndarray` does.
PyObject* hold_in_slow_calls(PyObject* const* args) {
  static int memory[1];
  static std::vector<hl::View> outlive_python;
  for (int count = 0; count < 20; ++count) {
    Py_INCREF(args[0]);
    hl::Owner owner(args[0], [](PyObject* object) {
      PyGILState_STATE state = PyGILState_Ensure();
      Py_DECREF(object);
      PyGILState_Release(state);
    });
    hl::View owned = hl::View::wrap(memory, {1}, hl::Device::cpu(), {}, owner);
    if (count == 0) outlive_python = {owned, to_view(args[0])};
    hl::call(to_stream(args[1]), {owned, to_view(args[0])}, {}, [count] {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      if (count == 19) std::puts("the last call ran");
    });
  }
  Py_RETURN_NONE;
}

// Returns a function that writes the fed number, or -1 if it finds that it has the GIL.
PyObject* writer(PyObject* const* args) {
  auto write = [](const hl::Run& run) {
    run.out<int>(0)[0] = PyGILState_Check() ? -1 : static_cast<int>(run.fed<long>());
  };
  auto read_feed = [](PyObject* keywords) {
    PyObject* number = PyDict_GetItemString(keywords, "number");
    if (!number) throw std::invalid_argument("number is missing");
    return PyLong_AsLong(number);
  };
  return args[0] == Py_True ? to_python(write, read_feed) : to_python(write);
}

PyMethodDef methods[] = {method<fail>("fail"),
                         method<synchronize>("synchronize"),
                         method<wait_for_one>("wait_for_one"),
                         method<zeros_on>("zeros_on"),
                         method<new_stream>("new_stream"),
                         method<read_fourth>("read_fourth"),
                         method<hold_in_slow_calls>("hold_in_slow_calls"),
                         method<writer>("writer"),
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_probe() { return PyModule_Create(&module); }
