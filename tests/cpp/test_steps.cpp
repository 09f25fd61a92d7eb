#include "driver.hpp"

TEST(a_flag_skips_a_call_or_a_notification) {
  hl::View data = upload({1}, device), flag = upload({0}, device);
  hl::CallOptions options;
  options.when = flag;
  Ints seen;
  for (int value : {0, 1, 0, 2}) {
    hl::fill(flag, value, stream);
    hl::call(stream, {data}, {data}, add_one, options);
    hl::notify(stream, {data}, [&](const hl::Run& run) { seen.push_back(run.arg<int>(0)[0]); },
               {flag});
  }
  stream.synchronize();
  CHECK(seen == Ints{2, 3});
  options.when = hl::zeros({1}, "float32", device);
  THROWS(hl::TypeError, "when has dtype float32", hl::call(stream, [] {}, options));
}

TEST(a_call_takes_selections_among_its_views) {
  hl::View rows = upload({0, 1, 10, 11, 20, 21}, device).reshaped({3, 2});
  hl::View index = upload({2, 0}, device), count = upload({1}, device);
  hl::Selection live = hl::take(rows, index, count);
  hl::call(stream, {live, count}, {live}, [](const hl::Run& run) {
    CHECK(run.arg_view(0).shape() == hl::Dims{1, 2} && run.arg<int>(1)[0] == 1);
    add_one(run);
  }).result();
  CHECK(download(rows) == Ints{0, 1, 10, 11, 21, 22});
  hl::Semaphore done(device);
  hl::Queue(device).call({live}, {live}, add_one, {}, {{done, 1}});
  CHECK(done.wait(1, kPatience) && download(rows) == Ints{0, 1, 10, 11, 22, 23});
  hl::fill(count, 3, stream);
  hl::Task past = hl::call(stream, std::vector<hl::Selection>{live}, {}, [] {});
  THROWS(hl::CallbackError, "count", past.result());
}

TEST(a_failure_keeps_or_fills_each_output_and_has_the_programs_names) {
  hl::View kept = upload({5}, device), rows = upload({1, 2, 3}, device);
  hl::Selection first = hl::take(rows, {}, 1), last = hl::take(rows, upload({2}, device));
  hl::CallOptions options;
  options.name = "grammar";
  const auto fail = [](const hl::Run& run) {
    run.out<int>(0)[0] = run.out<int>(2)[0] = 7;
    throw std::range_error("too far");
  };
  {
    hl::TraceSpan outer("decode");
    {
      hl::TraceSpan inner("mask");
      hl::Task task =
          hl::call(stream, {}, {{kept, hl::kKeep}, {first, -1}, {last, hl::kKeep}}, fail, options);
      THROWS(hl::CallbackError, "grammar failed (in the span decode/mask): too far", task.result());
    }
    hl::copy(hl::take(rows, upload({3}, device)), kept, stream);
  }
  THROWS(hl::CallbackError, "copy failed (in the span decode): index 3", stream.synchronize());
  CHECK(download(kept) == Ints{5} && download(rows) == Ints{-1, 2, 3});
  THROWS(hl::CallbackError, "grammar failed: ", hl::call(stream, fail, options).result());
}

TEST(a_whole_step_is_recorded_fed_and_executed) {
  hl::View total = upload({0}, device), next = upload({0}, device);
  hl::CommandBuffer step(device);
  int launches = 0;
  Ints seen;
  hl::CallOptions unjoined;
  unjoined.join = false;
  const auto append = [](const hl::Run& run) {
    const int* digit = run.values<int>();
    run.out<int>(0)[0] = run.arg<int>(0)[0] * 10 + (digit ? *digit : 9);
  };
  hl::Task task = step.call({total}, {next}, append, unjoined);
  step.fill(total, -1);
  THROWS(hl::ValueError, "no join", step.end());
  step.join(task);
  step.launch([&](const hl::Stream& on) {
    ++launches;
    hl::copy(next, total, on);
  });
  hl::Task note =
      step.notify({total}, [&](const hl::Run& run) { seen.push_back(run.arg<int>(0)[0]); });
  THROWS(hl::ValueError, "end()", stream.execute(step));
  step.end();

  Latch go;
  hl::call(stream, [&] { go.wait(); });
  stream.execute(step);
  for (int digit : {1, 2}) {
    task.feed(stream, digit);
    stream.execute(step);
  }
  stream.execute(step);
  go.open();
  stream.synchronize();
  CHECK(seen == Ints{9, 91, 912, 9122} && task.runs() == 4 && note.runs() == 4);
  CHECK(launches == (device.is_cuda() ? 1 : 4));
}

TEST(fed_values_are_destroyed_once_replaced_or_refused) {
  hl::CommandBuffer step(device);
  hl::Task task = step.call({}, {}, [] {});
  step.end();
  Latch replaced, closed, refused;
  task.feed(stream, replaced.opener());
  task.feed(stream, closed.opener());
  replaced.wait();
  stream.synchronize();
  CHECK(!closed.is_open());
  task.close();
  closed.wait();
  THROWS(hl::ValueError, "closed", task.feed(stream, refused.opener()));
  refused.wait();
  THROWS(hl::ValueError, "runs once", hl::call(stream, [] {}).feed(stream, 1));
}

TEST(what_a_launch_throws_comes_back) {
  hl::CommandBuffer step(device);
  THROWS(hl::ValueError, "empty", step.launch({}));
  step.launch([](const hl::Stream&) { throw std::range_error("too far"); });
  if (device.is_cuda()) {
    THROWS(std::range_error, "too far", step.end());
    return;
  }
  step.end();
  stream.execute(step);
  auto error = THROWS(hl::CallbackError, "test_steps.cpp:", stream.synchronize());
  THROWS(std::range_error, "too far", throw_cause(error));
}

TEST_ON("cuda", a_captured_call_is_fed_between_replays) {
  CUstream_st* raw = enter_gpu_and_create_stream();
  std::vector<std::string> seen;
  std::optional<hl::Task> task;
  Graph graph(raw, [&] {
    task = hl::call(raw, [&](const hl::Run& run) { seen.push_back(*run.values<std::string>()); });
    THROWS(hl::ValueError, "being captured", task->feed(raw, 0));
  });
  for (const char* word : {"a", "b"}) {
    task->feed(raw, std::string(word));
    graph.replay(2);
  }
  CHECK(seen == std::vector<std::string>{"a", "a", "b", "b"});
}

TEST(a_run_that_is_fed_another_type_or_nothing_fails) {
  hl::CommandBuffer step(device);
  int seen = 0;
  hl::Task task = step.call({}, {}, [&](const hl::Run& run) { seen = run.fed<int>(); });
  step.end();
  const auto run_and_throw_cause = [&] {
    stream.execute(step);
    throw_cause(THROWS(hl::CallbackError, "", stream.synchronize()));
  };
  THROWS(hl::ValueError, "nothing was fed", run_and_throw_cause());
  task.feed(stream, std::size_t{7});
  THROWS(hl::TypeError, "asks for int, but was fed unsigned long", run_and_throw_cause());
  task.feed(stream, 7);
  stream.execute(step);
  stream.synchronize();
  CHECK(seen == 7);
}

TEST(lists_of_views_are_taken_in_every_form) {
  hl::View data = upload({0}, device);
  const std::vector<hl::View> views{data};
  hl::call(stream, views, {{data, {}}}, add_one);
  hl::call(stream, {views.begin(), views.end()}, {{data, 0}}, add_one, {true, 5.0});
  hl::call(stream, {{data, data}}, {data}, add_one);
  hl::CommandBuffer step(device);
  step.call(views, {data}, add_one, std::chrono::seconds(5));
  step.call({data}, {data}, add_one, 5.0);
  step.call(views, {data}, add_one, hl::CallOptions{});
  step.end();
  stream.execute(step);
  hl::notify(stream, {}, [] {}).result();
  CHECK(download(data) == Ints{6});
}
