// Command buffers and queues.
#include "hostline/queue.hpp"

#include "call_builder.hpp"
#include "glue.hpp"
#include "hostline/error.hpp"
#include "submit.hpp"

namespace hostline {

using namespace detail;

namespace {

rust::Box<bridge::Op> execute_op(const std::vector<CommandBuffer>& commands) {
  std::vector<rust::Box<bridge::CommandBuffer>> boxes;
  for (const CommandBuffer& buffer : commands) boxes.push_back(buffer.raw().share());
  return checked([&] { return bridge::execute_op(borrowed(boxes)); });
}

}  // namespace

CommandBuffer::CommandBuffer(const Device& device)
    : Handle(share(bridge::create_command_buffer(device.raw()))) {}

void CommandBuffer::copy(const Selection& src, const Selection& dst) const {
  transfer(Transfer::copy({src}, {dst}));
}

void CommandBuffer::fill(const Selection& dst, const Scalar& value) const {
  transfer(Transfer::fill(dst, value));
}

void CommandBuffer::transfer(const Transfer& work) const {
  submit_op(bridge::transfer_op(work.raw()), to(*this));
}

Task CommandBuffer::record(const Arguments& args, const std::vector<Output>& outs,
                           Function& function, const CallOptions& options) const {
  return Task(submit_op(CallBuilder::call(args, outs, function, options), to(*this)));
}

Task CommandBuffer::notify(const Arguments& args, Function function,
                           const NotifyOptions& options) const {
  return Task(submit_op(CallBuilder::notification(args, function, options), to(*this)));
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
  submit_op(bridge::launch_op(closure, std::move(name)), to(*this));
}

void Stream::execute(const CommandBuffer& commands) const {
  submit_op(execute_op({commands}), to(raw()));
}

void CommandBuffer::end() const {
  checked([&] { raw().end(); });
}

void Queue::copy(const Selection& src, const Selection& dst, const Fence& wait,
                 const Fence& signal) const {
  transfer(Transfer::copy({src}, {dst}), wait, signal);
}

void Queue::transfer(const Transfer& work, const Fence& wait, const Fence& signal) const {
  submit_op(bridge::transfer_op(work.raw()), to(device_, wait, signal));
}

void Queue::submit(const Arguments& args, const std::vector<Output>& outs, Function& function,
                   const Fence& wait, const Fence& signal, const CallOptions& options) const {
  submit_op(CallBuilder::call(args, outs, function, options), to(device_, wait, signal));
}

void Queue::execute(const std::vector<CommandBuffer>& commands, const Fence& wait,
                    const Fence& signal) const {
  submit_op(execute_op(commands), to(device_, wait, signal));
}

Buffer Queue::allocate(std::size_t nbytes, const Fence& wait, const Fence& signal) const {
  Buffer buffer(made([&] { return bridge::deferred_buffer(device_.raw(), nbytes); }));
  submit_op(bridge::allocate_op(buffer.raw()), to(device_, wait, signal));
  return buffer;
}

void Queue::deallocate(const Buffer& buffer, const Fence& wait, const Fence& signal) const {
  submit_op(bridge::release_op(buffer.raw()), to(device_, wait, signal));
}

}  // namespace hostline
