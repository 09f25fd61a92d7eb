// C++ functions in the middle of a stream.
#pragma once

#include <any>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "hostline/copy.hpp"
#include "hostline/view.hpp"

namespace hostline {

namespace bridge {
struct Run;
struct Task;
}  // namespace bridge

/// What a function is given. It and its spans are valid until the function returns. All arrays are
/// dense, aligned and in host memory.
class Run {
 public:
  explicit Run(const bridge::Run& run) : run_(run) {}
  Run(const Run&) = delete;

  /// Which replay this is, from 0, counting failed ones too.
  std::uint64_t index() const;
  std::size_t arg_count() const;
  std::size_t out_count() const;

  /// What an argument holds at this point of the stream.
  template <typename T>
  Span<const T> arg(std::size_t position) const {
    return arg_view(position).span<const T>();
  }
  /// An output, of unspecified contents. The function writes all of it.
  template <typename T>
  Span<T> out(std::size_t position) const {
    return out_view(position).span<T>();
  }
  /// The same with their shapes. A view that is kept never dangles, but a replay may overwrite it.
  View arg_view(std::size_t position) const;
  View out_view(std::size_t position) const;

  /// What `Task::feed` last gave before this replay. Null if that is nothing, or not a `T`.
  template <typename T>
  const T* values() const {
    return std::any_cast<T>(fed());
  }

 private:
  const std::any* fed() const;

  const bridge::Run& run_;
};

namespace detail {

struct Body {
  virtual ~Body() = default;
  virtual void operator()(const Run& run) = 0;
};

template <typename F>
struct BodyOf final : Body {
  explicit BodyOf(F from) : function(std::move(from)) {}

  void operator()(const Run& run) override {
    if constexpr (std::is_invocable_v<F&, const Run&>) {
      invoke(run);
    } else {
      invoke();
    }
  }

  template <typename... Args>
  void invoke(const Args&... args) {
    static_assert(std::is_void_v<decltype(function(args...))>,
                  "a function returns nothing: it writes run.out, and throws to fail");
    function(args...);
  }

  F function;
};

struct CallBuilder;

}  // namespace detail

/// A lambda or other callable, of `const Run&` or of nothing. It need not be copyable. It runs on a
/// worker, where it may block, and is destroyed soon after its last run, on another thread.
/// Messages name it by the line that passed it.
class Function {
 public:
  template <typename F, typename = std::enable_if_t<std::disjunction_v<
                            std::is_invocable<F&, const Run&>, std::is_invocable<F&>>>>
  Function(F function, const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : body_(new detail::BodyOf<F>(std::move(function))), file_(file), line_(line) {}

 private:
  friend detail::CallBuilder;

  std::unique_ptr<detail::Body> body_;
  const char* file_;
  int line_;
};

/// A call's arguments: views, and selections from `take`. Of a selection, the function sees a dense
/// array of just those slices.
struct Arguments {
  Arguments() = default;
  Arguments(std::initializer_list<Selection> list) : items(list) {}
  Arguments(std::vector<Selection> list) : items(std::move(list)) {}
  Arguments(const std::vector<View>& list) : items(list.begin(), list.end()) {}
  template <typename Iterator, typename = typename std::iterator_traits<Iterator>::value_type>
  Arguments(Iterator first, Iterator last) : items(first, last) {}

  std::vector<Selection> items;
};

/// In place of an `on_error` value: a failed call leaves the output as it was.
inline constexpr struct Keep {
  constexpr explicit Keep(std::nullptr_t) {}
} kKeep{nullptr};

/// An array or a selection that a call fills, and what it is filled with if the call fails.
struct Output {
  Output(const View& array, const Scalar& if_failed = {}) : view(array), on_error(if_failed) {}
  Output(const View& array, Keep) : view(array), keep(true) {}
  Output(const Selection& some, const Scalar& if_failed = {})
      : view(some.array()), on_error(if_failed), slices(some) {}
  Output(const Selection& some, Keep) : view(some.array()), slices(some), keep(true) {}

  View view;
  Scalar on_error;
  /// Without it, all of `view`.
  std::optional<Selection> slices;
  bool keep = false;
};

struct CallOptions {
  /// If false, the arguments are snapshots and the stream goes on; it waits, and fills the outputs,
  /// at `Task::join`.
  bool join = true;
  /// How long the stream waits before it is released and the call fails with `CallbackTimeout`.
  Seconds max_stall = kMaxStall;
  /// One bool or integer, which is read at that point in the stream. If it is zero the function
  /// does not run, no output is written, and a GPU does not wait for the host.
  std::optional<View> when = {};
  /// For errors and NVTX, in place of the line that passed the function.
  std::string name = {};
};

/// As in `CallOptions`.
struct NotifyOptions {
  std::optional<View> when = {};
  std::string name = {};
};

/// A queued call, or all replays of a captured or recorded one. Destroying it cancels nothing, but
/// a failure is then printed too.
class Task : public detail::Handle<bridge::Task> {
 public:
  using Handle::Handle;

  /// Waits until the function has ended and, unless the join is still to come, the outputs are
  /// written; throws `CallbackError` if it failed. For a captured call it does not wait, and throws
  /// the first failure not yet reported.
  void result(Seconds timeout = kForever) const;
  /// Whether the function has ended or failed; for a captured call, at least once.
  bool done() const;
  /// Runs that have ended, failed and skipped ones included.
  std::uint64_t runs() const;

  /// Has the call's stream wait for a call with `join = false`. A captured call is joined in its
  /// capture.
  void join() const;
  /// The same for another stream of its device.
  void join(const Stream& stream) const;
  /// Gives `values` to `Run::values` in the replays that `stream` is given from now on, until the
  /// next feed. It waits for no replay. It throws under capture, and for a call that runs once.
  void feed(const Stream& stream, std::any values) const;
  /// Lets go of the function. A run that has not started fails, as does every later replay.
  void close() const;
};

/// Queues `function` after the stream's earlier work, or records it in the stream's capture; later
/// work waits for it. What it captures by reference must outlive its runs. If it throws, the
/// outputs get their `on_error` values, and the stream goes on.
Task call(const Stream& stream, const Arguments& args, const std::vector<Output>& outs,
          Function function, const CallOptions& options = {});
Task call(const Stream& stream, Function function, const CallOptions& options = {});

/// Snapshots `args` and lets the stream go on without waiting for `function`, until a backlog is
/// full. The notifications of a stream run in order.
Task notify(const Stream& stream, const Arguments& args, Function function,
            const NotifyOptions& options = {});
Task notify(const Stream& stream, Function function, const NotifyOptions& options = {});

/// Throws the oldest failure that nobody has seen. It never waits.
void check();

}  // namespace hostline
