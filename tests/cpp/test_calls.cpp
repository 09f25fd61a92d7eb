#include <atomic>
#include <fstream>
#include <iterator>
#include <thread>

#include "driver.hpp"

TEST(calls_run_in_stream_order) {
  hl::View data = upload({1, 2}, device);
  for (int i = 0; i < 20; ++i) hl::call(stream, {data}, {data}, add_one);
  hl::Task last = hl::call(stream, {data}, {data}, add_one);
  last.result();
  CHECK(last.done() && last.runs() == 1 && download(data) == Ints{22, 23});
}

TEST(a_function_sees_plain_arrays_whatever_their_strides) {
  hl::View arg = upload({0, 1, 2, 3, 4, 5}, device).reshaped({2, 3}).transposed();
  hl::View out = hl::zeros({2, 3}, "int32", device);
  hl::View unaligned = hl::Buffer(9, hl::Device::cpu()).view({8}, "uint8", {}, 1).view("int32");
  std::optional<hl::View> kept;
  hl::call(stream, {arg, unaligned}, {out.transposed()}, [&](const hl::Run& run) {
    CHECK(run.index() == 0 && run.arg_count() == 2 && run.out_count() == 1);
    CHECK(run.arg<int>(0)[1] == 3 && run.arg<int>(1)[1] == 0);
    CHECK(run.out_view(0).shape() == hl::Dims{3, 2});
    THROWS(hl::ValueError, "read-only", run.arg_view(0).span<int>());
    THROWS(hl::IndexError, "no array 1", run.out<int>(1));
    kept = run.arg_view(0);
    add_one(run);
  });
  stream.synchronize();
  CHECK(download(out) == Ints{1, 2, 3, 4, 5, 6} && download(*kept) == Ints{0, 3, 1, 4, 2, 5});
}

TEST(an_exception_fails_its_call_and_is_nested) {
  hl::View first = upload({5}, device), second = upload({5}, device);
  hl::Task task = hl::call(stream, {}, {{first, -1}, second}, [](const hl::Run& run) {
    run.out<int>(0)[0] = run.out<int>(1)[0] = 7;
    throw std::range_error("too far");
  });
  auto error = THROWS(hl::CallbackError, "test_calls.cpp:", task.result());
  THROWS(std::range_error, "too far", throw_cause(error));
  THROWS(hl::CallbackError, "too far", task.result());
  stream.synchronize();
  CHECK(download(first) == Ints{-1} && download(second) == Ints{0});
}

TEST(any_exception_reaches_synchronize_or_check) {
  hl::Task odd = hl::call(stream, [] { throw 13; });
  try {
    throw_cause(THROWS(hl::CallbackError, "not a std::exception", stream.synchronize()));
    CHECK(false);
  } catch (int number) {
    CHECK(number == 13);
  }
  hl::Task garbled = hl::notify(stream, [] { throw std::runtime_error("byte \xff"); });
  while (!garbled.done()) std::this_thread::yield();
  THROWS(std::runtime_error, "byte \xff",
         throw_cause(THROWS(hl::CallbackError, "byte", hl::check())));
  throw_cause(THROWS(hl::ValueError, "max_stall", hl::call(stream, [] {}, {true, 0})));
}

TEST(a_wait_for_its_own_device_throws_in_a_function) {
  hl::Task task = hl::call(stream, [&] { stream.synchronize(); });
  THROWS(hl::Error, "deadlock", throw_cause(THROWS(hl::CallbackError, "deadlock", task.result())));
}

TEST(a_slow_function_releases_its_stream) {
  Latch gate, released;
  hl::View out = upload({5}, device);
  auto slow = [gate, opener = released.opener()] { gate.wait(); };
  hl::Task task =
      hl::call(stream, {}, {{out, 9}}, std::move(slow), {true, std::chrono::milliseconds(50)});
  THROWS(hl::CallbackTimeout, "max_stall", task.result());
  CHECK(download(out) == Ints{9});
  gate.open();
  released.wait();
}

TEST(a_deferred_call_lets_the_stream_go_on) {
  Latch gate;
  hl::View data = upload({1}, device), out = upload({0}, device);
  hl::Semaphore passed(device);
  auto held = [gate](const hl::Run& run) { gate.wait(), add_one(run); };
  hl::Task task = hl::call(stream, {data}, {out}, held, {false});
  hl::fill(data, 50, stream);
  stream.signal(passed, 1);
  CHECK(passed.wait(1, kPatience) && !task.done());
  THROWS(hl::TimeoutError, "timeout", task.result(0));
  task.join();
  THROWS(hl::ValueError, "already joined", task.join(stream));
  gate.open();
  stream.synchronize();
  CHECK(download(out) == Ints{2} && download(data) == Ints{50});
}

TEST(notifications_get_snapshots_in_order) {
  Latch gate;
  Ints seen;
  hl::View data = upload({0}, device);
  hl::Semaphore passed(device);
  hl::notify(stream, [gate] { gate.wait(); });
  for (int i = 1; i <= 3; ++i) {
    hl::fill(data, i, stream);
    hl::notify(stream, {data}, [&](const hl::Run& run) { seen.push_back(run.arg<int>(0)[0]); });
  }
  stream.signal(passed, 1);
  CHECK(passed.wait(1, kPatience));
  gate.open();
  device.synchronize();
  CHECK(seen == Ints{1, 2, 3});
}

TEST(a_destructor_may_block_and_call_hostline) {
  Latch entered, gate, left;
  auto destroy = [=](int* value) {
    entered.open();
    gate.wait();
    hl::call(stream, [] {}).result();
    delete value;
    left.open();
  };
  hl::call(stream, [only = std::unique_ptr<int, decltype(destroy)>(new int, destroy)] {});
  entered.wait();
  hl::call(stream, [] {}).result(kPatience);
  gate.open();
  left.wait();
}

TEST(a_refused_function_is_destroyed) {
  Latch released;
  hl::View out = upload({0}, device);
  THROWS(hl::TypeError, "on_error",
         hl::call(stream, {}, {{out, 1.5}}, [opener = released.opener()] {}));
  released.wait();
  THROWS(hl::ValueError, "read-only", hl::call(stream, {}, {out.as_readonly()}, [] {}));
}

TEST(threads_share_a_stream) {
  hl::View count = upload({0}, device);
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([=] {
      for (int j = 0; j < 10; ++j) hl::call(stream, {count}, {count}, add_one).result();
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(download(count) == Ints{40});
}

TEST_ON("cuda", a_graph_replays_a_lambda_between_two_kernels) {
  CUstream_st* own = enter_gpu_and_create_stream();
  std::ifstream file(TEST_KERNELS);
  std::string ptx(std::istreambuf_iterator<char>(file), {});
  void* add = cu_create("cuModuleGetFunction", cu_create("cuModuleLoadData", ptx.c_str()),
                        "test_add_int32");
  hl::View data = upload({0}, device);
  auto launch_add = [&](double addend) {
    struct {
      void *to, *from;
      std::uint64_t count;
      double addend;
    } params{data.data(), data.data(), 1, addend};
    void* arguments[] = {&params};
    cu("cuLaunchKernel", add, 1, 1, 1, 1, 1, 1, 0, own, arguments, static_cast<void*>(nullptr));
  };
  launch_add(0);

  Latch released;
  Ints logged;
  {
    Graph graph(own, [&] {
      CHECK(hl::Stream(own).is_capturing());
      launch_add(1);
      hl::call(own, {data}, {data}, [opener = released.opener()](const hl::Run& run) {
        run.out<int>(0)[0] = run.arg<int>(0)[0] * 10 + static_cast<int>(run.index());
      });
      launch_add(2);
      hl::notify(own, {data}, [&](const hl::Run& run) { logged.push_back(run.arg<int>(0)[0]); });
    });
    graph.replay(3);
    hl::Stream(own).synchronize();
    CHECK(logged == Ints{12, 133, 1344} && !released.is_open());
  }
  released.wait();
}

TEST_ON("cuda", a_replay_fails_alone_until_its_task_is_closed) {
  CUstream_st* own = enter_gpu_and_create_stream();
  hl::View data = upload({0}, device);
  auto fail_second = [](const hl::Run& run) {
    if (run.index() == 1) throw std::domain_error("second");
    add_one(run);
  };
  std::optional<hl::Task> task;
  Graph graph(own, [&] {
    task = hl::call(own, {data}, {{data, 100}}, fail_second, {false});
    task->join();
  });
  graph.replay(3);
  CHECK(task->runs() == 3 && download(data) == Ints{101});
  try {
    std::rethrow_exception(THROWS(hl::CallbackError, "replay 1", task->result()));
  } catch (const hl::CallbackError& error) {
    CHECK(error.run() == 1);
    THROWS(std::domain_error, "second", std::rethrow_if_nested(error));
  }
  task->result();
  task->close();
  graph.replay(1);
  THROWS(hl::CallbackError, "closed", task->result());
}
