// What every topic of the shim, and every cxx module of rust/python, is written against.
#pragma once

#include <nanobind/nanobind.h>

#include <type_traits>
#include <utility>

#include "rust/cxx.h"
#include "signatures.hpp"

namespace nb = nanobind;

template <>
struct rust::IsRelocatable<nb::object> : std::true_type {};

namespace hostline::python {

using namespace nb::literals;

// Rust's `Object`: a bridged function takes `&Object` and returns `Object`.
using Object = nb::object;

// What an instance of a Python class holds: a value of an opaque Rust type.
template <typename T>
struct Instance {
  rust::Box<T> value;
};

// Declares the Python class of an opaque Rust type.
template <typename T>
using Class = nb::class_<Instance<T>>;

// Rust declares these two for each of its classes, and deduction picks the instantiation.
template <typename T>
Object wrap(rust::Box<T> value) {
  return nb::cast(Instance<T>{std::move(value)});
}

// Null unless `object` is an initialised instance of T's class.
template <typename T>
const T* unwrap(const Object& object) {
  static const nb::handle type = nb::type<Instance<T>>();
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) ||
      !nb::inst_ready(object)) {
    return nullptr;
  }
  return &*nb::inst_ptr<Instance<T>>(object)->value;
}

// The slots of a class that holds Python objects, which Rust's `traverse` shows to the collector.
template <typename T, typename... Slots>
nb::type_slots collected(Slots... others) {
  const traverseproc slot = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const T& value = *nb::inst_ptr<Instance<T>>(self)->value;
    return traverse(value, reinterpret_cast<size_t>(visit), reinterpret_cast<size_t>(arg));
  };
  static const PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(slot)}, others..., {}};
  return slots;
}

// An object, or a new instance, as one of the types of signatures.hpp.
template <typename Type>
Type named(Object object) {
  return nb::steal<Type>(object.release());
}

template <typename Type, typename T>
Type named(rust::Box<T> value) {
  return named<Type>(wrap(std::move(value)));
}

template <typename Signature>
struct Typed;

template <typename Result, typename... Parameters>
struct Typed<Result(Parameters...)> {
  template <typename... Self, typename Function>
  static auto bind(Function* function) {
    return [function](Self... self, const Parameters&... args) -> Result {
      using Returned = decltype(function(self..., args...));
      if constexpr (std::is_same_v<Returned, Result>) {
        return function(self..., args...);
      } else if constexpr (std::is_void_v<Returned>) {
        function(self..., args...);
        return nb::borrow<Result>(nb::none());
      } else {
        return named<Result>(function(self..., args...));
      }
    };
  }

  template <typename Returned>
  static auto of(Returned (*function)()) {
    return bind<>(function);
  }

  template <typename Returned, typename First, typename... Rest>
  static auto of(Returned (*function)(First, Rest...)) {
    if constexpr (sizeof...(Rest) == sizeof...(Parameters)) {
      return bind<First>(function);
    } else {
      return bind<>(function);
    }
  }
};

// A bridged function with Python's types for its objects, from which nanobind writes the signature:
// `typed<py::Stream(py::DeviceLike)>(&current_stream)`. A method's `self` is left out.
//
// Without `.none()` nanobind refuses `None` itself; with it, Rust says what was expected.
template <typename Signature, typename Function>
auto typed(Function* function) {
  return Typed<Signature>::of(function);
}

// Registers the function that declares a topic's classes and functions.
struct Topic {
  Topic(const char* name, void (*declare)(nb::module_&));
};

#define HOSTLINE_TOPIC(name, module)                                          \
  static void declare_##name(nb::module_&);                                   \
  static const ::hostline::python::Topic topic_##name(#name, declare_##name); \
  static void declare_##name(nb::module_& module)

}  // namespace hostline::python

// With these casters a bridged function can be bound as it is.
namespace nanobind::detail {

template <typename T>
struct type_caster<T, enable_if_t<std::is_base_of_v<rust::Opaque, T>>> {
  using Instance = hostline::python::Instance<T>;
  static constexpr auto Name = const_name<Instance>();
  template <typename U>
  using Cast = T&;
  template <typename U>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    return !source.is_none() && instance.from_python(source, flags, cleanup);
  }
  operator T&() { return *static_cast<Instance&>(instance).value; }

  make_caster<Instance> instance;
};

template <typename T>
struct type_caster<rust::Box<T>> {
  using Instance = hostline::python::Instance<T>;
  static constexpr auto Name = const_name<Instance>();

  static handle from_cpp(rust::Box<T>&& value, rv_policy, cleanup_list* cleanup) noexcept {
    return make_caster<Instance>::from_cpp(Instance{std::move(value)}, rv_policy::move, cleanup);
  }
};

template <typename Text>
struct type_caster<
    Text, enable_if_t<std::is_same_v<Text, rust::Str> || std::is_same_v<Text, rust::String>>> {
  NB_TYPE_CASTER(Text, const_name("str"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(source.ptr(), &size);
    if (!text) {
      PyErr_Clear();
      return false;
    }
    value = Text(text, size);
    return true;
  }

  static handle from_cpp(const Text& text, rv_policy, cleanup_list*) noexcept {
    return PyUnicode_FromStringAndSize(text.data(), text.size());
  }
};

}  // namespace nanobind::detail
