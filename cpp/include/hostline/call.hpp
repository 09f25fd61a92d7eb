// C++ functions in the middle of a stream.
#pragma once

#include <any>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include "hostline/copy.hpp"
#include "hostline/view.hpp"

namespace hostline {

namespace bridge {
struct Run;
struct Task;
}  // namespace bridge

namespace detail {

// The names are those of `std::type_info`.
[[noreturn]] void throw_fed_type_differs(const char* wanted, const char* fed);

template <typename T>
[[noreturn]] void throw_fed_type_differs([[maybe_unused]] const std::any& fed) {
#ifdef __cpp_rtti
  throw_fed_type_differs(typeid(T).name(), fed.type().name());
#else
  throw_fed_type_differs("one type", "another");
#endif
}

}  // namespace detail

class Pending;

/// What a call's function is given. The run and its spans are valid until the function returns. All
/// of its arrays are dense, aligned and in host memory.
class Run {
 public:
  explicit Run(const bridge::Run& run) : run_(&run) {}

  /// Returns which replay this is, from 0. Failed replays count too.
  std::uint64_t index() const;
  std::size_t arg_count() const;
  std::size_t out_count() const;

  /// Returns what an argument holds at this point of the stream.
  template <typename T>
  Span<const T> arg(std::size_t position) const {
    return arg_view(position).span<const T>();
  }
  /// Returns an output. The function must write all of it.
  template <typename T>
  Span<T> out(std::size_t position) const {
    return out_view(position).span<T>();
  }
  /// These return the same arrays as views, which know their shapes. A view that you keep never
  /// dangles, but a later replay may overwrite its elements.
  View arg_view(std::size_t position) const;
  View out_view(std::size_t position) const;

  /// Returns what `Task::feed` last gave before this replay. It throws `TypeError` if that is not a
  /// `T`, and `ValueError` if nothing was fed. `T` may be `std::any`, which matches every type.
  template <typename T>
  const T& fed() const {
    if (const T* found = values<T>()) return *found;
    throw ValueError("Run.fed: nothing was fed before this run; call Task::feed first");
  }
  /// Does the same, but returns null if nothing was fed.
  template <typename T>
  const T* values() const {
    const std::any* any = any_values();
    if constexpr (std::is_same_v<T, std::any>) {
      return any;
    } else {
      const T* found = std::any_cast<T>(any);
      if (any && any->has_value() && !found) detail::throw_fed_type_differs<T>(*any);
      return found;
    }
  }

  /// Lets the function return before the call ends. The call then ends through the result, and no
  /// thread waits for it meanwhile. If the function goes on to throw, the call fails all the same.
  [[nodiscard]] Pending defer() const;

 protected:
  Run(const Run&) = default;
  Run& operator=(const Run&) = default;

  const bridge::Run* run_;

 private:
  const std::any* any_values() const;
};

/// A run that ends later, on any thread. Call `finish` or `fail` once.
///
/// It is a shared handle, so a `std::function` can capture it. If the last copy is destroyed before
/// the run has ended, the call fails. The run's arrays and fed values stay valid until `finish` or
/// `fail`, even if the call has timed out; an answer after a timeout is discarded.
class Pending : public Run {
 public:
  explicit Pending(std::shared_ptr<const bridge::Run> run) : Run(*run), owner_(std::move(run)) {}
  // These are declared so that a move copies, and no handle is ever empty.
  Pending(const Pending&) = default;
  Pending& operator=(const Pending&) = default;

  /// Ends the call with the outputs as they are now, and lets the stream go on.
  void finish() const;
  /// Ends the call as if its function had thrown `exception`.
  void fail(std::exception_ptr exception) const;

 private:
  std::shared_ptr<const bridge::Run> owner_;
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

/// A lambda or other callable that takes a `const Run&` or nothing. It need not be copyable.
///
/// It runs on a worker thread, where it may block. It is destroyed on another thread, soon after
/// its last run. Messages name it by the source line that passed it.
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

/// A call's arguments: views, and selections from `take`. For a selection, the function sees a
/// dense array that holds only the selected slices.
struct Arguments {
  Arguments() = default;
  Arguments(std::initializer_list<Selection> list) : items(list) {}
  Arguments(std::vector<Selection> list) : items(std::move(list)) {}
  Arguments(const std::vector<View>& list) : items(list.begin(), list.end()) {}
  template <typename Iterator, typename = typename std::iterator_traits<Iterator>::value_type>
  Arguments(Iterator first, Iterator last) : items(first, last) {}

  std::vector<Selection> items;
};

/// Give this as an output's `on_error` to have a failed call leave that output as it was.
inline constexpr struct Keep {
  constexpr explicit Keep(std::nullptr_t) {}
} kKeep{nullptr};

/// An array or a selection that a call fills, and what fills it if the call fails.
///
/// With no `on_error` value, a failure fills floating-point outputs with NaN and others with 0. If
/// no output of a call has a value or `kKeep`, the call has no plan for failure, and its failure
/// stops the program's later work: see `call`.
struct Output {
  Output(const View& array) : view(array) {}
  Output(const View& array, const Scalar& if_failed) : view(array), on_error(if_failed) {}
  Output(const View& array, Keep) : view(array), keep(true) {}
  Output(const Selection& some) : view(some.array()), slices(some) {}
  Output(const Selection& some, const Scalar& if_failed)
      : view(some.array()), on_error(if_failed), slices(some) {}
  Output(const Selection& some, Keep) : view(some.array()), slices(some), keep(true) {}

  View view;
  std::optional<Scalar> on_error;
  /// The part of `view` that the call fills. If this is empty, it fills all of `view`.
  std::optional<Selection> slices;
  bool keep = false;
};

struct CallOptions {
  /// If this is false, the stream takes a snapshot of the arguments and goes on. It waits for the
  /// function, and fills the outputs, where you call `Task::join`.
  bool join = true;
  /// How long the stream waits. After that it goes on, and the call fails with `CallbackTimeout`.
  Seconds max_stall = default_max_stall();
  /// One bool or integer, which is read at the call's place in the stream. If it is zero, the
  /// function does not run, no output is written, and a GPU does not wait for the host.
  std::optional<View> when = {};
  /// The call's name in errors, traces and NVTX. The default names the function's source line.
  std::string name = {};
  /// If this is false, a GPU's stream waits without a spinning kernel, and so holds no SM. That
  /// suits functions that take long, laptops, and GPUs that processes share. The CPU device ignores
  /// it.
  bool spin = true;
};

/// These mean what they do in `CallOptions`.
struct NotifyOptions {
  std::optional<View> when = {};
  std::string name = {};
};

/// A queued call, or all replays of a captured or recorded call. Destroying it cancels nothing.
class Task : public detail::Handle<bridge::Task> {
 public:
  using Handle::Handle;

  /// Waits until the function has ended and the outputs are written, and throws `CallbackError` if
  /// the call failed. Before the join of a call with `join = false`, it waits only for the
  /// function. For a captured call it does not wait, and throws the first failure not yet reported.
  void result(Seconds timeout = kForever) const;
  /// Whether the function has ended or failed. A captured call is done after its first run.
  bool done() const;
  /// Returns how many runs have ended, including failed and skipped ones.
  std::uint64_t runs() const;
  /// Calls `callback` with this task once `result` would not wait. It runs on a worker thread, also
  /// if the task is done already. Callbacks run one at a time, and no stream waits for them. What a
  /// callback throws is printed. A captured call never ends, so its task throws `ValueError`.
  void on_done(std::function<void(const Task&)> callback) const;

  /// Makes the call's stream wait for a call with `join = false`. A captured call must be joined in
  /// the same capture.
  void join() const;
  /// Does the same for another stream of the call's device.
  void join(const Stream& stream) const;
  /// Gives `values` to `Run::fed` in the replays that are queued on `stream` from now on, until the
  /// next feed. It waits for no replay. It throws during a capture, and for a call that runs once.
  void feed(const Stream& stream, std::any values) const;
  /// Lets go of the function. A run that has not started fails, and so does every later replay.
  void close() const;
};

/// Queues `function` after the stream's earlier work, and makes later work wait for it. If the
/// stream is being captured, the call becomes part of the graph. What the function captures by
/// reference must outlive its runs.
///
/// If the function throws, the outputs get their `on_error` values and the stream goes on. If no
/// output has one, two more things happen until the failure has been thrown to the program. Signals
/// queued behind the call fail their semaphores. And if nobody holds the task, this thread's next
/// `call` or `notify` on the stream throws the failure in place of queuing anything.
Task call(const Stream& stream, const Arguments& args, const std::vector<Output>& outs,
          Function function, const CallOptions& options = {});
Task call(const Stream& stream, Function function, const CallOptions& options = {});

/// Takes a snapshot of `args`, and lets the stream go on without waiting for `function`. The stream
/// waits only while its backlog of notifications is full. A stream's notifications run in order. A
/// failure counts as that of a call with no `on_error`.
Task notify(const Stream& stream, const Arguments& args, Function function,
            const NotifyOptions& options = {});
Task notify(const Stream& stream, Function function, const NotifyOptions& options = {});

/// Throws the oldest failure that nobody has seen. It never waits.
void check();

}  // namespace hostline
