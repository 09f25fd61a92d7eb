#include "hostline/call.hpp"

#include <cstdio>

#include "call_builder.hpp"
#include "glue.hpp"
#include "hostline/error.hpp"
#include "submit.hpp"

namespace hostline {

using namespace detail;

namespace {

bridge::Thrown invoke(void* body, const void* run) noexcept {
  return catching([&] { (*static_cast<Body*>(body))(Run(*static_cast<const bridge::Run*>(run))); });
}

rust::Box<bridge::Call> new_call(const Arguments& args, Function& function,
                                 const CallOptions& options, bridge::CallMode mode) {
  auto built = bridge::new_call(CallBuilder::function(function, options.name),
                                {mode, options.max_stall.count, options.spin});
  for (const Selection& arg : args.items) built->add_arg(arg.raw());
  if (options.when) built->set_flag(options.when->raw());
  return built;
}

struct DoneCallback {
  Task task;
  std::function<void(const Task&)> function;
};

bridge::Thrown invoke_done_callback(void* state, const void*) noexcept {
  const auto& callback = *static_cast<DoneCallback*>(state);
  bridge::Thrown thrown = catching([&] { callback.function(callback.task); });
  if (thrown.what) std::fprintf(stderr, "hostline: a done callback has thrown: %s\n", thrown.what);
  return thrown;
}

}  // namespace

Seconds default_max_stall() { return bridge::default_max_stall(); }

std::string detail::name_of_line(std::string_view file, int line) {
  file.remove_prefix(file.rfind('/') + 1);
  return "at " + std::string(file) + ':' + std::to_string(line);
}

rust::Box<bridge::Function> CallBuilder::function(Function& function, const std::string& name) {
  if (!function.body_) throw ValueError("call: the function has been moved from; pass a new one");
  auto shown = text(name.empty() ? name_of_line(function.file_, function.line_) : name);
  return bridge::new_function({hand_over(std::move(function.body_)), invoke}, std::move(shown));
}

rust::Box<bridge::Op> CallBuilder::call(const Arguments& args, const std::vector<Output>& outs,
                                        Function& function, const CallOptions& options) {
  auto mode = options.join ? bridge::CallMode::Blocking : bridge::CallMode::JoinLater;
  auto built = new_call(args, function, options, mode);
  for (const Output& out : outs) {
    const bridge::Scalar value = to_bridge(out.on_error.value_or(Scalar()));
    const Selection operand = out.slices.value_or(out.view);
    checked([&] { built->add_out(operand.raw(), out.on_error ? &value : nullptr, out.keep); });
  }
  return bridge::call_op(std::move(built));
}

rust::Box<bridge::Op> CallBuilder::notification(const Arguments& args, Function& function,
                                                const NotifyOptions& options) {
  const CallOptions all{true, default_max_stall(), options.when, options.name};
  return bridge::call_op(new_call(args, function, all, bridge::CallMode::Notify));
}

std::uint64_t Run::index() const { return run_->index(); }
std::size_t Run::arg_count() const { return run_->arg_count(); }
std::size_t Run::out_count() const { return run_->out_count(); }

const std::any* Run::any_values() const {
  return reinterpret_cast<const std::any*>(checked([&] { return run_->values(); }));
}

View Run::arg_view(std::size_t position) const {
  return View(made([&] { return run_->arg(position); }));
}

View Run::out_view(std::size_t position) const {
  return View(made([&] { return run_->out(position); }));
}

Pending Run::defer() const {
  return Pending(made([&] { return run_->defer(); }));
}

void Pending::finish() const {
  checked([&] { run_->end({}); });
}

void Pending::fail(std::exception_ptr exception) const {
  if (!exception) throw ValueError("Pending.fail: the exception is null; for success, call finish");
  checked([&] { run_->end(catching([&] { std::rethrow_exception(exception); })); });
}

bool Task::done() const { return raw().done(); }
std::uint64_t Task::runs() const { return raw().runs(); }
void Task::close() const { raw().close(); }

void Task::result(Seconds timeout) const {
  checked([&] { raw().result(timeout.count); });
}

void Task::on_done(std::function<void(const Task&)> callback) const {
  if (!callback)
    throw ValueError("Task.on_done: the callback is empty; pass one that takes a task");
  auto state = std::make_unique<DoneCallback>(DoneCallback{*this, std::move(callback)});
  checked([&] { raw().on_done({hand_over(std::move(state)), invoke_done_callback}); });
}

void Task::join() const {
  checked([&] { raw().join(*raw().stream()); });
}

void Task::join(const Stream& stream) const {
  checked([&] { raw().join(stream.raw()); });
}

void Task::feed(const Stream& stream, std::any values) const {
  checked(
      [&] { raw().feed(hand_over(std::make_unique<std::any>(std::move(values))), stream.raw()); });
}

Task call(const Stream& stream, const Arguments& args, const std::vector<Output>& outs,
          Function function, const CallOptions& options) {
  return Task(submit_op(CallBuilder::call(args, outs, function, options), to(stream.raw())));
}

Task call(const Stream& stream, Function function, const CallOptions& options) {
  return call(stream, {}, {}, std::move(function), options);
}

Task notify(const Stream& stream, const Arguments& args, Function function,
            const NotifyOptions& options) {
  return Task(submit_op(CallBuilder::notification(args, function, options), to(stream.raw())));
}

Task notify(const Stream& stream, Function function, const NotifyOptions& options) {
  return notify(stream, {}, std::move(function), options);
}

void check() { checked(bridge::check); }

}  // namespace hostline
