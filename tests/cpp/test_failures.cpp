// A failure that has no `on_error` stops the program, and one that has does not.
#include <cmath>
#include <thread>

#include "harness.hpp"

static void throw_no_token() { throw std::runtime_error("no token"); }

// Waits until the stream has run its work, without being told of its failures.
static void wait_until_idle(const hl::Stream& stream) {
  while (!stream.query()) std::this_thread::yield();
}

TEST(with_no_on_error_floats_get_nan_and_others_zero) {
  hl::View floats = hl::zeros({1}, "float32", device), ints = upload({5}, device);
  THROWS(hl::CallbackError, "no token",
         hl::call(stream, {}, {floats, ints}, throw_no_token).result());
  CHECK(std::isnan(floats.to_vector<float>()[0]) && download(ints) == Ints{0});
  THROWS(hl::CallbackError, "no token",
         hl::call(stream, {}, {{floats, {}}}, throw_no_token).result());
  CHECK(floats.to_vector<float>()[0] == 0);
}

TEST(the_next_call_throws_an_unplanned_failure_and_queues_nothing) {
  bool ran = false;
  hl::call(stream, throw_no_token);
  wait_until_idle(stream);
  std::thread([&] { hl::call(stream, [] {}).result(); }).join();
  THROWS(
      std::runtime_error, "no token",
      throw_cause(THROWS(hl::CallbackError, "no token", hl::notify(stream, [&] { ran = true; }))));
  hl::call(stream, [] {});
  stream.synchronize();
  CHECK(!ran);
}

TEST(a_planned_or_held_failure_lets_the_next_call_through) {
  hl::View out = upload({5}, device);
  hl::call(stream, {}, {{out, hl::kKeep}}, throw_no_token);
  hl::Task held = hl::call(stream, throw_no_token);
  wait_until_idle(stream);
  hl::call(stream, {out}, {out}, add_one).result();
  CHECK(download(out) == Ints{6});
  THROWS(hl::CallbackError, "no token", held.result());
  THROWS(hl::CallbackError, "no token", stream.synchronize());
}

TEST(one_exception_counts_the_streams_other_failures) {
  Latch gate;
  hl::call(stream, [gate] { gate.wait(); });
  for (int i = 0; i < 3; ++i) hl::call(stream, throw_no_token);
  gate.open();
  THROWS(hl::CallbackError, "2 ", stream.synchronize());
  stream.synchronize();
}

TEST(a_signal_carries_on_only_an_unplanned_failure) {
  hl::Semaphore written(device);
  hl::View frame = upload({5}, device);
  hl::Task planned = hl::call(stream, {}, {{frame, -1}}, throw_no_token);
  stream.signal(written, 1);
  CHECK(written.wait(1, kPatience));
  THROWS(hl::CallbackError, "no token", planned.result());

  hl::call(stream, {}, {frame}, throw_no_token);
  stream.signal(written, 2);
  THROWS(std::runtime_error, "no token",
         throw_cause(THROWS(hl::SemaphoreError, "no token", written.wait(2))));
  stream.synchronize();
}

TEST(a_wait_that_times_out_fails_the_signals_behind_it) {
  hl::Semaphore never(device), passed(device);
  stream.wait(never, 1, 0.05);
  stream.signal(passed, 1);
  THROWS(hl::SemaphoreError, "max_stall", passed.wait(1));
  stream.synchronize();
}

// check_consumers.py sets the variable for this test.
TEST(max_stall_defaults_to_the_environments) {
  Latch gate;
  CHECK(hl::default_max_stall().count == 0.25 && hl::CallOptions().max_stall.count == 0.25);
  THROWS(hl::CallbackTimeout, "250ms", hl::call(stream, [gate] { gate.wait(); }).result());
  gate.open();
}
