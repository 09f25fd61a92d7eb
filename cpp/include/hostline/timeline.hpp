// Semaphores and fences.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

#include "hostline/device.hpp"

// What a `cudaEvent_t` points to.
struct CUevent_st;

namespace hostline {

namespace bridge {
struct Fence;
struct Semaphore;
}  // namespace bridge

/// A rising 64-bit counter that any device may use. When its last handle goes and no queued work
/// will signal it, the work that waits for it fails, unless the semaphore is shareable.
class Semaphore : public detail::Handle<bridge::Semaphore> {
 public:
  using Handle::Handle;
  explicit Semaphore(const Device& device, std::uint64_t initial_value = 0);
  /// One that other processes of the same user can open. A process holds it until it drops it or
  /// calls `exit`. Any other end of a holder fails it, with that process's id in the message.
  static Semaphore shareable(const Device& device, std::uint64_t initial_value = 0);

  /// Bytes that `open` accepts, in C++ or Python, while any process holds this shareable semaphore.
  std::string export_handle() const;
  static Semaphore open(std::string_view handle);
  static Semaphore open(std::string_view handle, const Device& device);

  std::uint64_t query() const;
  /// Raises the value from the host.
  void signal(std::uint64_t value) const;
  /// False at the timeout.
  [[nodiscard]] bool wait(std::uint64_t value, Seconds timeout) const;
  void wait(std::uint64_t value) const { static_cast<void>(wait(value, kForever)); }
  /// Every present and later wait and query throws `SemaphoreError`, with the first message.
  void fail(std::string_view message) const;

  /// Signals `value` after the work that a `cudaEvent_t` holds now. It may be destroyed at once.
  void import_timepoint(std::uint64_t value, CUevent_st* event) const;
  /// A `cudaEvent_t` that ends when `value` is reached. Its signal must have been issued to a GPU,
  /// or have taken effect.
  std::shared_ptr<CUevent_st> export_timepoint(std::uint64_t value) const;
};

/// The highest value for each of some semaphores, which it keeps alive. An empty one is reached. It
/// is a value, not a handle: a copy changes apart, and one thread at a time may change it.
class Fence {
 public:
  Fence();
  Fence(const Semaphore& semaphore, std::uint64_t value);
  /// Joins fences: `{{first, 1}, {second, 4}}`.
  Fence(std::initializer_list<Fence> fences);
  Fence(const Fence& other);
  Fence& operator=(const Fence& other);

  void insert(const Semaphore& semaphore, std::uint64_t value);
  void extend(const Fence& other);
  std::size_t timepoint_count() const;

  /// Signals every member, or none if one has failed or would not rise.
  void signal() const;
  /// False at the timeout. It throws as soon as any member fails.
  [[nodiscard]] bool wait(Seconds timeout) const;
  void wait() const { static_cast<void>(wait(kForever)); }
  void fail(std::string_view message) const;

  /// For the functions of the generated headers.
  const bridge::Fence& raw() const { return *value_; }

 private:
  std::shared_ptr<bridge::Fence> value_;
};

}  // namespace hostline
