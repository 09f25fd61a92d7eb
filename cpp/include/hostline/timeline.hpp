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

/// A 64-bit counter that only rises, and that any device may use.
///
/// If its last handle is destroyed and no queued work will signal it, the work that waits for it
/// fails. That does not hold for a shareable semaphore, which another process may still signal.
class Semaphore : public detail::Handle<bridge::Semaphore> {
 public:
  using Handle::Handle;
  explicit Semaphore(const Device& device, std::uint64_t initial_value = 0);
  /// Makes a semaphore that other processes of the same user can open. A process holds it until it
  /// drops it or calls `exit`. If a holder ends in any other way, the semaphore fails, and the
  /// message names that process.
  static Semaphore shareable(const Device& device, std::uint64_t initial_value = 0);

  /// Returns bytes that `open` accepts, in C++ or Python, for as long as any process holds this
  /// semaphore. The semaphore must be shareable.
  std::string export_handle() const;
  static Semaphore open(std::string_view handle);
  static Semaphore open(std::string_view handle, const Device& device);

  std::uint64_t query() const;
  /// Raises the value from the host.
  void signal(std::uint64_t value) const;
  /// Waits until the semaphore reaches `value`. Returns false at the timeout.
  [[nodiscard]] bool wait(std::uint64_t value, Seconds timeout) const;
  void wait(std::uint64_t value) const { static_cast<void>(wait(value, kForever)); }
  /// Makes every wait and query throw `SemaphoreError` from now on. Only the first message is kept.
  void fail(std::string_view message) const;

  /// Signals `value` after the work that a `cudaEvent_t` has recorded. You may then destroy the
  /// event.
  void import_timepoint(std::uint64_t value, CUevent_st* event) const;
  /// Returns a `cudaEvent_t` that completes when `value` is reached. The signal of that value must
  /// already have been issued to a GPU, or have taken effect.
  std::shared_ptr<CUevent_st> export_timepoint(std::uint64_t value) const;
};

/// A set of semaphores, each with a value to reach. A fence keeps its semaphores alive, and holds
/// only the highest value given for each. An empty fence counts as reached.
///
/// A fence is a value, not a handle: changing a copy leaves the original as it is. Only one thread
/// at a time may change it.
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

  /// Signals every semaphore. If one has failed or would not rise, it signals none and throws.
  void signal() const;
  /// Waits for every semaphore, and throws as soon as one fails. Returns false at the timeout.
  [[nodiscard]] bool wait(Seconds timeout) const;
  void wait() const { static_cast<void>(wait(kForever)); }
  void fail(std::string_view message) const;

  /// Returns the value that the functions of the generated headers take.
  const bridge::Fence& raw() const { return *value_; }

 private:
  std::shared_ptr<bridge::Fence> value_;
};

}  // namespace hostline
