// Semaphores and fences.
#include "hostline/timeline.hpp"

#include "glue.hpp"
#include "submit.hpp"

namespace hostline {

using namespace detail;

Semaphore::Semaphore(const Device& device, std::uint64_t initial_value)
    : Handle(share(bridge::create_semaphore(device.raw(), initial_value))) {}

Semaphore Semaphore::shareable(const Device& device, std::uint64_t initial_value) {
  return Semaphore(
      made([&] { return bridge::create_shareable_semaphore(device.raw(), initial_value); }));
}

std::string Semaphore::export_handle() const {
  auto handle = checked([&] { return raw().export_handle(); });
  return {handle.begin(), handle.end()};
}

Semaphore Semaphore::open(std::string_view handle) {
  return Semaphore(made([&] { return bridge::open_semaphore(bytes_of(handle)); }));
}

Semaphore Semaphore::open(std::string_view handle, const Device& device) {
  return Semaphore(
      made([&] { return bridge::open_semaphore_for(bytes_of(handle), device.raw()); }));
}

std::uint64_t Semaphore::query() const {
  return checked([&] { return raw().query(); });
}

void Semaphore::signal(std::uint64_t value) const {
  checked([&] { raw().signal(value); });
}

bool Semaphore::wait(std::uint64_t value, Seconds timeout) const {
  return checked([&] { return raw().wait(value, timeout.count); });
}

void Semaphore::fail(std::string_view message) const {
  checked([&] { raw().fail(text(message)); });
}

void Semaphore::import_timepoint(std::uint64_t value, CUevent_st* event) const {
  checked([&] { raw().import_timepoint(value, reinterpret_cast<std::size_t>(event)); });
}

std::shared_ptr<CUevent_st> Semaphore::export_timepoint(std::uint64_t value) const {
  auto event = made([&] { return raw().export_timepoint(value); });
  return {event, reinterpret_cast<CUevent_st*>(event->handle())};
}

void Stream::signal(const Semaphore& semaphore, std::uint64_t value) const {
  submit_op(bridge::signal_op(semaphore.raw(), value), to(raw()));
}

void Stream::wait(const Semaphore& semaphore, std::uint64_t value, Seconds max_stall) const {
  submit_op(bridge::wait_op(semaphore.raw(), value, max_stall.count), to(raw()));
}

Fence::Fence() : value_(share(bridge::new_fence())) {}
Fence::Fence(const Semaphore& semaphore, std::uint64_t value) : Fence() {
  insert(semaphore, value);
}
Fence::Fence(const Fence& other) : value_(share(other.raw().clone())) {}

Fence::Fence(std::initializer_list<Fence> fences) : Fence() {
  for (const Fence& fence : fences) extend(fence);
}

Fence& Fence::operator=(const Fence& other) {
  value_ = share(other.raw().clone());
  return *this;
}

void Fence::insert(const Semaphore& semaphore, std::uint64_t value) {
  value_->insert(semaphore.raw(), value);
}

void Fence::extend(const Fence& other) {
  // Rust must not see one fence as both sides.
  if (&other != this) value_->extend(other.raw());
}

std::size_t Fence::timepoint_count() const { return raw().timepoint_count(); }

void Fence::signal() const {
  checked([&] { raw().signal(); });
}

bool Fence::wait(Seconds timeout) const {
  return checked([&] { return raw().wait(timeout.count); });
}

void Fence::fail(std::string_view message) const {
  checked([&] { raw().fail(text(message)); });
}

}  // namespace hostline
