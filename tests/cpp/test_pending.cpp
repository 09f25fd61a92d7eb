// Calls that finish later, and callbacks for calls that have finished.
#include <thread>

#include "driver.hpp"

// Queues a call that defers its run, and returns that run.
static std::future<hl::Pending> defer_on(const hl::Stream& stream, const hl::View& data,
                                         std::optional<hl::Task>& task,
                                         const hl::CallOptions& options = {}) {
  std::promise<hl::Pending> promise;
  auto future = promise.get_future();
  auto defer = [promise = std::move(promise)](const hl::Run& run) mutable {
    // The promise goes now, so that the function keeps no copy of the run.
    std::promise<hl::Pending>(std::move(promise)).set_value(run.defer());
  };
  task = hl::call(stream, {data}, {{data, -1}}, std::move(defer), options);
  return future;
}

TEST(a_pending_run_holds_the_stream_until_it_finishes) {
  hl::View data = upload({1, 2}, device);
  std::optional<hl::Task> task;
  hl::Pending pending = defer_on(stream, data, task).get();
  hl::Task next = hl::call(stream, {data}, {data}, add_one);
  THROWS(hl::TimeoutError, "", next.result(0.02));
  CHECK(!task->done());
  THROWS(hl::Error, "defer a run once", static_cast<void>(pending.defer()));
  add_one(pending);
  pending.finish();
  next.result();
  CHECK(task->done() && download(data) == Ints{3, 4});
  THROWS(hl::ValueError, "has ended", pending.out<int>(0));
  THROWS(hl::ValueError, "has ended", pending.finish());
}

TEST(unjoined_pending_runs_finish_in_any_order) {
  hl::View first = upload({1}, device), second = upload({10}, device);
  std::optional<hl::Task> tasks[2];
  hl::Pending early = defer_on(stream, first, tasks[0], {false}).get();
  hl::Pending late = defer_on(stream, second, tasks[1], {false}).get();
  for (const hl::Pending& pending : {late, early}) {
    add_one(pending);
    pending.finish();
  }
  for (const auto& task : tasks) task->join();
  stream.synchronize();
  CHECK(download(first) == Ints{2} && download(second) == Ints{11});
}

TEST(a_pending_run_can_fail_or_be_dropped) {
  hl::View data = upload({1}, device);
  std::optional<hl::Task> task;
  hl::Pending pending = defer_on(stream, data, task).get();
  THROWS(hl::ValueError, "null", pending.fail(nullptr));
  pending.fail(std::make_exception_ptr(std::out_of_range("no such row")));
  THROWS(std::out_of_range, "no such row",
         throw_cause(THROWS(hl::CallbackError, "no such row", task->result())));
  CHECK(download(data) == Ints{-1});

  hl::fill(data, 1);
  defer_on(stream, data, task).get();
  THROWS(hl::CallbackError, "", task->result());
  CHECK(download(data) == Ints{-1});

  auto defer_and_throw = [](const hl::Run& run) {
    hl::Pending dropped = run.defer();
    throw std::runtime_error("the pool is full");
  };
  THROWS(hl::CallbackError, "the pool is full", hl::call(stream, defer_and_throw).result());
}

TEST(an_answer_after_the_timeout_is_discarded) {
  hl::View data = upload({1}, device);
  std::optional<hl::Task> task;
  hl::Pending pending = defer_on(stream, data, task, {true, 0.3}).get();
  THROWS(hl::CallbackTimeout, "max_stall", task->result());
  add_one(pending);
  pending.finish();
  stream.synchronize();
  CHECK(download(data) == Ints{-1});
}

TEST(recorded_runs_finish_later_with_their_fed_values) {
  hl::View data = upload({0}, device);
  std::vector<std::thread> pool;
  hl::CommandBuffer step(device);
  hl::CallOptions options;
  options.spin = false;
  auto submit = [&](const hl::Run& run) {
    pool.emplace_back([pending = run.defer()] {
      pending.out<int>(0)[0] = pending.arg<int>(0)[0] * 10 + pending.fed<int>();
      pending.finish();
    });
  };
  hl::Task task = step.call({data}, {data}, submit, options);
  step.end();
  for (int digit : {1, 2, 3}) {
    task.feed(stream, digit);
    stream.execute(step);
    stream.synchronize();
  }
  for (std::thread& thread : pool) thread.join();
  CHECK(download(data) == Ints{123});
}

TEST(done_callbacks_see_the_outcome) {
  Latch gate, called, called_late;
  hl::View data = upload({1}, device);
  hl::call(stream, [gate] { gate.wait(); });
  hl::call(stream, {data}, {data}, add_one).on_done([=](const hl::Task& task) {
    task.result(0);
    CHECK(download(data) == Ints{2});
    called.open();
  });
  CHECK(!called.is_open());
  gate.open();
  called.wait();

  hl::Task failed = hl::call(stream, [] { throw std::runtime_error("no token"); });
  THROWS(hl::CallbackError, "no token", failed.result());
  failed.on_done([](const hl::Task&) { throw std::runtime_error("this is only printed"); });
  failed.on_done([=](const hl::Task& task) {
    THROWS(hl::CallbackError, "no token", task.result());
    called_late.open();
  });
  called_late.wait();
  THROWS(hl::ValueError, "empty", failed.on_done({}));
  THROWS(hl::ValueError, "recorded",
         hl::CommandBuffer(device).call({}, {}, [] {}).on_done([](const hl::Task&) {}));
}
