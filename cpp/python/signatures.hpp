// Python's types, as names that nanobind puts in signatures. Each takes any object: Rust checks it,
// and its errors say more than nanobind's list of overloads does.
#pragma once

#include <nanobind/nanobind.h>

namespace hostline::python::py {

#define HOSTLINE_PYTHON_TYPE(Type, name) \
  struct Type : ::nanobind::object {     \
    using object::object;                \
    static constexpr auto Name = name;   \
  }
#define HOSTLINE_PYTHON_NAME(Type, text) \
  HOSTLINE_PYTHON_TYPE(Type, ::nanobind::detail::const_name(text))

HOSTLINE_PYTHON_NAME(Any, "Any");
HOSTLINE_PYTHON_NAME(Bool, "bool");
HOSTLINE_PYTHON_NAME(Bytes, "bytes");
HOSTLINE_PYTHON_NAME(Etc, "...");
HOSTLINE_PYTHON_NAME(Float, "float");
HOSTLINE_PYTHON_NAME(Index, "SupportsIndex");
HOSTLINE_PYTHON_NAME(Int, "int");
HOSTLINE_PYTHON_NAME(MemoryView, "memoryview");
HOSTLINE_PYTHON_NAME(None, "None");
HOSTLINE_PYTHON_NAME(NoReturn, "NoReturn");
HOSTLINE_PYTHON_NAME(Str, "str");
HOSTLINE_PYTHON_NAME(Thunk, "Callable[[], object]");

// The aliases of hostline/_typing.py.
HOSTLINE_PYTHON_NAME(Array, "Array");
HOSTLINE_PYTHON_NAME(DeviceLike, "DeviceLike");
HOSTLINE_PYTHON_NAME(DTypeLike, "DTypeLike");
HOSTLINE_PYTHON_NAME(Factor, "Factor");
HOSTLINE_PYTHON_NAME(Function, "Function");
HOSTLINE_PYTHON_NAME(Integers, "Integers");
HOSTLINE_PYTHON_NAME(NumPyArray, "NumPyArray");
HOSTLINE_PYTHON_NAME(Operands, "Operands");
HOSTLINE_PYTHON_NAME(PathLike, "PathLike");
HOSTLINE_PYTHON_NAME(StreamLike, "StreamLike");
HOSTLINE_PYTHON_NAME(Timepoints, "Timepoints");

// The classes that several topics name. A topic declares the rest for itself.
HOSTLINE_PYTHON_NAME(Buffer, "Buffer");
HOSTLINE_PYTHON_NAME(BufferUsage, "BufferUsage");
HOSTLINE_PYTHON_NAME(BufferView, "BufferView");
HOSTLINE_PYTHON_NAME(CommandBuffer, "CommandBuffer");
HOSTLINE_PYTHON_NAME(Device, "Device");
HOSTLINE_PYTHON_NAME(Fence, "Fence");
HOSTLINE_PYTHON_NAME(MemoryType, "MemoryType");
HOSTLINE_PYTHON_NAME(Semaphore, "Semaphore");
HOSTLINE_PYTHON_NAME(Stream, "Stream");
HOSTLINE_PYTHON_NAME(Task, "Task");

#define HOSTLINE_PYTHON_GENERIC(Type, text)                                   \
  template <typename... Items>                                                \
  HOSTLINE_PYTHON_TYPE(Type, ::nanobind::detail::const_name(text "[") +       \
                                 ::nanobind::detail::concat(Items::Name...) + \
                                 ::nanobind::detail::const_name("]"))

HOSTLINE_PYTHON_GENERIC(Coroutine, "Coroutine");
HOSTLINE_PYTHON_GENERIC(Dict, "dict");
HOSTLINE_PYTHON_GENERIC(List, "list");
// For a result, or a required argument. A default of `None` says as much by itself.
HOSTLINE_PYTHON_GENERIC(Optional, "Optional");
HOSTLINE_PYTHON_GENERIC(Sequence, "Sequence");
HOSTLINE_PYTHON_GENERIC(Tuple, "tuple");

template <typename... Choices>
HOSTLINE_PYTHON_TYPE(Union, nanobind::detail::union_name(Choices::Name...));

}  // namespace hostline::python::py
