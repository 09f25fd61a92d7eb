// What happens to queued work when `main` returns, or a thread ends.
#include <atomic>
#include <thread>

#include "harness.hpp"

static void nap(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

// Made before the first call, so it is destroyed after pending work has ended.
struct Epitaph {
  ~Epitaph() {
    CHECK(calls == expected);
    hl::View grid = hl::zeros({300, 300}, "int32", hl::Device::cpu());
    CHECK(download(hl::transpose(grid)) == Ints(300 * 300));
    THROWS(hl::TypeError, "unknown dtype", hl::DType("?"));
  }

  int expected;
  std::atomic<int> calls{0};
};

TEST(the_exit_finishes_pending_calls) {
  static Epitaph epitaph{2};
  hl::transpose(hl::zeros({300, 300}, "int32", hl::Device::cpu()));
  THROWS(hl::TypeError, "unknown dtype", hl::DType("?"));
  hl::Owner counted(nullptr, [](const void*) { ++epitaph.calls; });
  hl::call(stream, [] { std::this_thread::sleep_for(std::chrono::milliseconds(50)); });
  hl::notify(stream, [counted] { ++epitaph.calls; });
}

TEST(the_exit_waits_for_as_long_as_work_runs) {
  static Epitaph epitaph{25};
  for (int i = 0; i < 25; ++i) hl::call(stream, [] { nap(100), ++epitaph.calls; });
}

TEST(the_exit_waits_for_a_pending_run) {
  static Epitaph epitaph{1};
  hl::call(stream, [](const hl::Run& run) {
    std::thread([pending = run.defer()] { nap(200), ++epitaph.calls, pending.finish(); }).detach();
  });
}

TEST_ON("cpu", the_exit_waits_for_done_callbacks) {
  static Epitaph epitaph{1};
  hl::call(stream, [] { nap(100); }).on_done([](const hl::Task&) { nap(100), ++epitaph.calls; });
}

TEST_ON("cuda", the_exit_names_the_done_callbacks_that_need_the_driver) {
  hl::call(stream, [] { nap(500); }).on_done([](const hl::Task&) {});
}

TEST(the_exit_gives_a_function_that_never_returns_its_max_stall) {
  static Epitaph epitaph{0};
  hl::call(stream, [] { nap(3'600'000), ++epitaph.calls; }, {true, 0.5});
}

TEST(the_exit_gives_up_on_a_wait_that_nobody_ends) {
  static hl::Semaphore never(device);
  static Epitaph epitaph{0};
  stream.wait(never, 1, 3600);
  hl::call(stream, [] { ++epitaph.calls; });
}

TEST(a_thread_local_may_copy_in_its_destructor) {
  struct Flush {
    ~Flush() { *seen = download(upload({7}, on)); }
    hl::Device on;
    Ints* seen;
  };
  Ints seen;
  std::thread([&] {
    // The driver's own thread-locals must be older than `flush`, and so outlive it.
    hl::zeros({1}, "int32", device);
    thread_local Flush flush{device, &seen};
    download(upload({1}, device));
  }).join();
  CHECK(seen == Ints{7});
}
