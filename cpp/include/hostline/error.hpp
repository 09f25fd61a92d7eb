// The exceptions that hostline throws. Each message names the operation, the values and the remedy.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace hostline {

namespace bridge {
struct Cause;
}
namespace detail {
struct CauseOf;
}

/// The base of every error.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

 private:
  friend detail::CauseOf;

  // The error as Rust made it, from which an extension can raise the same one in Python.
  std::shared_ptr<const bridge::Cause> cause_;
};

/// An element type is unknown or does not match.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// An argument, or the state of an object, does not suit the operation.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// An index or an axis is out of bounds.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// Memory cannot be mapped, shared or described in the way that was asked for.
class BufferError : public Error {
 public:
  using Error::Error;
};

/// Memory has run out, or a backlog is at its limit.
class MemoryError : public Error {
 public:
  using Error::Error;
};

/// A wait ran out of time. The work goes on.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// A device or its driver failed, or is missing.
class DeviceError : public Error {
 public:
  DeviceError(const std::string& message, int code) : Error(message), code_(code) {}

  /// Returns the driver's `CUresult`, or 0 if the driver gave none.
  int code() const noexcept { return code_; }

 private:
  int code_;
};

/// A queued function failed. `std::rethrow_if_nested` throws what it threw.
class CallbackError : public Error {
 public:
  CallbackError(const std::string& message, std::uint64_t run) : Error(message), run_(run) {}

  /// Returns which run of the call failed, from 0.
  std::uint64_t run() const noexcept { return run_; }

 private:
  std::uint64_t run_;
};

/// A stream waited `max_stall` for a function, and went on without it.
class CallbackTimeout : public CallbackError {
 public:
  using CallbackError::CallbackError;
};

/// A semaphore has failed. If a queued function caused that, its exception is nested.
class SemaphoreError : public Error {
 public:
  using Error::Error;
};

}  // namespace hostline
