// What the topics share: errors, and the conversions between the API's types and the bridge's.
#pragma once

#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "hostline/bridge/dtype.rs.h"
#include "hostline/detail/foreign.hpp"
#include "hostline/dtype.hpp"
#include "hostline/error.hpp"
#include "rust/cxx.h"

namespace hostline::detail {

// Reaches the error that Rust made, inside the exception that stands for it.
struct CauseOf {
  static const std::shared_ptr<const bridge::Cause>& get(const Error& error) {
    return error.cause_;
  }
  static void set(Error& error, std::shared_ptr<const bridge::Cause> cause) {
    error.cause_ = std::move(cause);
  }
};

// Throws the typed exception that `error` stands for.
[[noreturn]] void raise(const rust::Error& error);

// Wraps every call of the bridge that can fail.
template <typename Action>
auto checked(Action action) {
  try {
    return action();
  } catch (const rust::Error& error) {
    raise(error);
  }
}

template <typename T>
std::shared_ptr<T> share(rust::Box<T> box) {
  return {box.into_raw(), [](T* value) { rust::Box<T>::from_raw(value); }};
}

// The value that a call of the bridge makes, ready for a handle.
template <typename Action>
auto made(Action action) {
  return share(checked(action));
}

template <typename T>
bridge::Owned hand_over(std::unique_ptr<T> object) {
  if (!object) return {};
  return {object.release(), [](void* data) noexcept { delete static_cast<T*>(data); }};
}

// The exception that is being handled, in the form that `raise` throws again.
bridge::Thrown current_exception();

// Keeps what `action` throws from unwinding into Rust.
template <typename Action>
bridge::Thrown catching(Action action) noexcept {
  try {
    action();
    return {};
  } catch (...) {
    return current_exception();
  }
}

inline rust::String text(std::string_view bytes) {
  return rust::String::lossy(bytes.data(), bytes.size());
}

inline rust::Slice<const std::uint8_t> bytes_of(std::string_view handle) {
  return {reinterpret_cast<const std::uint8_t*>(handle.data()), handle.size()};
}

// cxx's own conversion is compiled by cargo, perhaps for another ABI of std::string.
inline std::string to_std(rust::Str text) { return {text.data(), text.size()}; }

inline bridge::DType to_bridge(DType dtype) {
  return {dtype.code(), static_cast<std::uint32_t>(dtype.size())};
}

inline bridge::Scalar to_bridge(const Scalar& value) {
  return {to_bridge(value.dtype), value.bytes};
}

template <typename Container>
rust::Slice<const typename Container::value_type> borrowed(const Container& values) {
  return {values.data(), values.size()};
}

}  // namespace hostline::detail
