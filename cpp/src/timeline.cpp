// Semaphores and fences, and the queues that they order.
#include "call_builder.hpp"
#include "glue.hpp"
#include "hostline/bridge/queue.rs.h"
#include "hostline/error.hpp"
#include "hostline/queue.hpp"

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
  checked([&] { semaphore.raw().signal_on(raw(), value); });
}

void Stream::wait(const Semaphore& semaphore, std::uint64_t value, Seconds max_stall) const {
  checked([&] { semaphore.raw().wait_on(raw(), value, max_stall.count); });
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

CommandBuffer::CommandBuffer(const Device& device)
    : Handle(share(bridge::create_command_buffer(device.raw()))) {}

void CommandBuffer::copy(const Selection& src, const Selection& dst) const {
  transfer(Transfer::copy({src}, {dst}));
}

void CommandBuffer::fill(const Selection& dst, const Scalar& value) const {
  transfer(Transfer::fill(dst, value));
}

void CommandBuffer::transfer(const Transfer& work) const {
  checked([&] { raw().transfer(work.raw()); });
}

Task CommandBuffer::record(const Arguments& args, const std::vector<Output>& outs,
                           Function& function, const CallOptions& options) const {
  return Task(made([&] { return raw().call(CallBuilder::call(args, outs, function, options)); }));
}

Task CommandBuffer::notify(const Arguments& args, Function function,
                           const NotifyOptions& options) const {
  return Task(made([&] { return raw().call(CallBuilder::notification(args, function, options)); }));
}

void CommandBuffer::join(const Task& task) const {
  checked([&] { raw().join(task.raw()); });
}

void CommandBuffer::launch(std::function<void(const Stream&)> function, const char* file,
                           int line) const {
  using Launch = decltype(function);
  if (!function) throw ValueError("launch: the function is empty; pass one that takes a stream");
  const auto invoke = [](void* state, const void* boxed) noexcept {
    return catching([&] {
      auto* stream = static_cast<bridge::Stream*>(const_cast<void*>(boxed));
      (*static_cast<Launch*>(state))(Stream(share(rust::Box<bridge::Stream>::from_raw(stream))));
    });
  };
  auto name = text(name_of_line(file, line));
  bridge::Closure closure{hand_over(std::make_unique<Launch>(std::move(function))), invoke};
  checked([&] { raw().launch(closure, std::move(name)); });
}

void Stream::execute(const CommandBuffer& commands) const {
  checked([&] { commands.raw().execute_on(raw()); });
}

void CommandBuffer::end() const {
  checked([&] { raw().end(); });
}

void Queue::copy(const Selection& src, const Selection& dst, const Fence& wait,
                 const Fence& signal) const {
  transfer(Transfer::copy({src}, {dst}), wait, signal);
}

void Queue::transfer(const Transfer& work, const Fence& wait, const Fence& signal) const {
  checked([&] { bridge::queue_transfer(device_.raw(), work.raw(), wait.raw(), signal.raw()); });
}

void Queue::submit(const Arguments& args, const std::vector<Output>& outs, Function& function,
                   const Fence& wait, const Fence& signal, const CallOptions& options) const {
  checked([&] {
    auto built = CallBuilder::call(args, outs, function, options);
    bridge::queue_call(device_.raw(), std::move(built), wait.raw(), signal.raw());
  });
}

void Queue::execute(const std::vector<CommandBuffer>& commands, const Fence& wait,
                    const Fence& signal) const {
  std::vector<rust::Box<bridge::CommandBuffer>> boxes;
  for (const CommandBuffer& buffer : commands) boxes.push_back(buffer.raw().share());
  checked([&] { bridge::queue_execute(device_.raw(), borrowed(boxes), wait.raw(), signal.raw()); });
}

Buffer Queue::allocate(std::size_t nbytes, const Fence& wait, const Fence& signal) const {
  return Buffer(
      made([&] { return bridge::queue_alloca(device_.raw(), nbytes, wait.raw(), signal.raw()); }));
}

void Queue::deallocate(const Buffer& buffer, const Fence& wait, const Fence& signal) const {
  checked([&] { bridge::queue_dealloca(device_.raw(), buffer.raw(), wait.raw(), signal.raw()); });
}

}  // namespace hostline
