#include "hostline/call.hpp"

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

}  // namespace

std::string detail::name_of_line(std::string_view file, int line) {
  file.remove_prefix(file.rfind('/') + 1);
  return "the function at " + std::string(file) + ':' + std::to_string(line);
}

rust::Box<bridge::Call> CallBuilder::build(const Arguments& args, Function& function,
                                           const CallOptions& options, bridge::CallMode mode) {
  if (!function.body_) throw ValueError("call: the function has been moved from; pass a new one");
  auto name =
      text(options.name.empty() ? name_of_line(function.file_, function.line_) : options.name);
  bridge::Closure closure{hand_over(std::move(function.body_)), invoke};
  auto built = bridge::new_call(closure, std::move(name), mode, options.max_stall.count);
  for (const Selection& arg : args.items) built->add_arg(arg.raw());
  if (options.when) built->set_flag(options.when->raw());
  return built;
}

rust::Box<bridge::Op> CallBuilder::call(const Arguments& args, const std::vector<Output>& outs,
                                        Function& function, const CallOptions& options) {
  auto mode = options.join ? bridge::CallMode::Blocking : bridge::CallMode::Deferred;
  auto built = build(args, function, options, mode);
  for (const Output& out : outs) {
    checked([&] {
      built->add_out(out.slices.value_or(out.view).raw(), to_bridge(out.on_error), out.keep);
    });
  }
  return bridge::call_op(std::move(built));
}

rust::Box<bridge::Op> CallBuilder::notification(const Arguments& args, Function& function,
                                                const NotifyOptions& options) {
  return bridge::call_op(build(args, function, {true, kMaxStall, options.when, options.name},
                               bridge::CallMode::Notify));
}

const std::any* Run::fed() const { return reinterpret_cast<const std::any*>(run_.values()); }
std::uint64_t Run::index() const { return run_.index(); }
std::size_t Run::arg_count() const { return run_.arg_count(); }
std::size_t Run::out_count() const { return run_.out_count(); }

View Run::arg_view(std::size_t position) const {
  return View(made([&] { return run_.arg(position); }));
}

View Run::out_view(std::size_t position) const {
  return View(made([&] { return run_.out(position); }));
}

bool Task::done() const { return raw().done(); }
std::uint64_t Task::runs() const { return raw().runs(); }
void Task::close() const { raw().close(); }

void Task::result(Seconds timeout) const {
  checked([&] { raw().result(timeout.count); });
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
