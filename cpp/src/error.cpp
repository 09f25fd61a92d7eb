#include "hostline/error.hpp"

#include <cxxabi.h>

#include <cstdlib>

#include "glue.hpp"
#include "hostline/bridge/cause.rs.h"
#include "hostline/bridge/error.rs.h"
#include "hostline/call.hpp"

namespace hostline::detail {
namespace {

struct Caught {
  std::exception_ptr exception;
  std::string what;
};

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "it threw what is not a std::exception";
  }
}

const Caught* caught_in(const bridge::Cause& cause) {
  return reinterpret_cast<const Caught*>(cause.exception());
}

// Throws `error`. If a C++ function's exception caused it, that exception is nested.
template <typename Typed>
[[noreturn]] void raise_as(Typed error, const std::shared_ptr<bridge::Cause>& cause) {
  CauseOf::set(error, cause);
  const Caught* caught = caught_in(*cause);
  if (!caught) throw error;
  try {
    std::rethrow_exception(caught->exception);
  } catch (...) {
    std::throw_with_nested(error);
  }
}

std::string readable(const char* type) {
  int status = 0;
  std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(type, nullptr, nullptr, &status),
                                              std::free);
  return name ? name.get() : type;
}

}  // namespace

void throw_fed_type_differs(const char* wanted, const char* fed) {
  throw TypeError("Run.values: the function asks for " + readable(wanted) + ", but was fed " +
                  readable(fed) + "; feed exactly the type that it asks for");
}

bridge::Thrown current_exception() {
  auto caught =
      std::make_unique<Caught>(Caught{std::current_exception(), describe_current_exception()});
  const char* what = caught->what.c_str();
  return {hand_over(std::move(caught)), what};
}

void raise(const rust::Error& error) {
  auto cause = share(bridge::take_cause());
  const Caught* caught = caught_in(*cause);
  if (caught && cause->is_direct()) std::rethrow_exception(caught->exception);

  auto info = bridge::describe_error(error.what());
  std::string message = to_std(info.message);
  using Kind = bridge::ErrorKind;
  switch (info.kind) {
    case Kind::Type:
      raise_as(TypeError(message), cause);
    case Kind::Value:
      raise_as(ValueError(message), cause);
    case Kind::Index:
      raise_as(IndexError(message), cause);
    case Kind::Buffer:
      raise_as(BufferError(message), cause);
    case Kind::Memory:
      raise_as(MemoryError(message), cause);
    case Kind::Timeout:
      raise_as(TimeoutError(message), cause);
    case Kind::Device:
      raise_as(DeviceError(message, info.code), cause);
    case Kind::Callback:
      raise_as(CallbackError(message, cause->run()), cause);
    case Kind::CallbackTimeout:
      raise_as(CallbackTimeout(message, cause->run()), cause);
    case Kind::Semaphore:
      raise_as(SemaphoreError(message), cause);
    default:
      raise_as(Error(message), cause);
  }
}

}  // namespace hostline::detail
