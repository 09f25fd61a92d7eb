#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "driver.hpp"

TEST(a_semaphore_rises_and_fails) {
  hl::Semaphore semaphore(device, 2);
  CHECK(semaphore.query() == 2 && semaphore.wait(2, 0) && !semaphore.wait(3, 0.001));
  THROWS(hl::ValueError, "does not rise", semaphore.signal(2));
  semaphore.signal(UINT64_MAX);
  CHECK(semaphore.query() == UINT64_MAX);
  semaphore.fail("first");
  semaphore.fail("second");
  THROWS(hl::SemaphoreError, "first", semaphore.wait(1));
}

TEST_ON("cpu", a_semaphore_is_shared_until_a_holder_is_killed) {
  // The fork comes before any thread, since AddressSanitizer's locks do not survive one.
  int ends[2];
  CHECK(pipe(ends) == 0);
  const pid_t child = fork();
  if (child == 0) {
    close(ends[1]);
    std::string handle(4096, 0);
    handle.resize(read(ends[0], handle.data(), handle.size()));
    auto opened = hl::Semaphore::open(handle, device);
    opened.signal(2);
    static_cast<void>(opened.wait(3, 60));
    raise(SIGKILL);
  }
  auto semaphore = hl::Semaphore::shareable(device, 1);
  const std::string handle = semaphore.export_handle();
  CHECK(write(ends[1], handle.data(), handle.size()) > 0 && semaphore.wait(2, 60));
  semaphore.signal(3);
  THROWS(hl::SemaphoreError, std::to_string(child).c_str(), semaphore.wait(4));
  CHECK(waitpid(child, nullptr, 0) == child);
  THROWS(hl::ValueError, "not a buffer's handle", hl::Buffer::open(handle));
  THROWS(hl::ValueError, "not shareable", hl::Semaphore(device).export_handle());
}

TEST(a_stream_waits_for_the_host) {
  hl::Semaphore semaphore(device);
  hl::View data = upload({0}, device);
  stream.wait(semaphore, 1);
  hl::fill(data, 4, stream);
  stream.signal(semaphore, 2);
  THROWS(hl::TimeoutError, "busy", stream.synchronize(0.01));
  semaphore.signal(1);
  semaphore.wait(2);
  CHECK(download(data) == Ints{4});
}

TEST(a_fence_is_a_value) {
  hl::Semaphore first(device), second(device);
  hl::Fence both{{first, 1}, {second, 2}, {first, 3}}, copy = both;
  copy.insert(hl::Semaphore(device), 1);
  copy.extend(copy);
  CHECK(both.timepoint_count() == 2 && copy.timepoint_count() == 3);
  CHECK(hl::Fence().wait(0) && !both.wait(0));
  both.signal();
  CHECK(first.query() == 3 && both.wait(0) && !copy.wait(0));
  copy = hl::Fence(second, 5);
  copy.fail("stop");
  THROWS(hl::SemaphoreError, "stop", both.wait());
}

TEST(a_queue_orders_allocations_copies_and_calls) {
  hl::Queue queue(device);
  hl::Semaphore step(device);
  hl::View result = upload({0, 0}, device);
  hl::Buffer scratch = queue.allocate(8, {step, 1}, {step, 2});
  hl::View view = scratch.view({2}, "int32");
  queue.deallocate(scratch, {step, 4}, {step, 5});
  queue.call({view}, {result}, add_one, {step, 3}, {step, 4});
  queue.copy(upload({1, 2}, device), view, {step, 2}, {step, 3});
  THROWS(hl::BufferError, "has not run yet", view.data());
  step.signal(1);
  step.wait(5);
  CHECK(download(result) == Ints{2, 3});
}

TEST(an_exception_flows_down_a_queue) {
  hl::Queue queue(device);
  hl::Semaphore first(device), second(device);
  queue.call({}, {}, [] { CHECK(false); }, {first, 1}, {second, 1});
  queue.call({}, {}, [] { throw std::length_error("long"); }, {}, {first, 1});
  THROWS(std::length_error, "long",
         throw_cause(THROWS(hl::SemaphoreError, "long", second.wait(1))));
}

TEST(command_buffers_run_again) {
  hl::View count = upload({0}, device), log = upload({0, 0}, device);
  hl::CommandBuffer commands(device);
  hl::Semaphore done(device);
  commands.call({count}, {count}, add_one);
  commands.fill(log, 7);
  commands.copy(count, log.slice(0, 1, 2));
  THROWS(hl::ValueError, "end()", hl::Queue(device).execute({commands}, {}, {}));
  commands.end();
  hl::Queue(device).execute({commands, commands, commands}, {}, {done, 1});
  done.wait(1);
  CHECK(download(log) == Ints{7, 3});
}

TEST_ON("cuda", timepoints_pass_as_events) {
  CUstream_st* own = enter_gpu_and_create_stream();
  hl::Semaphore first(device), second(device);
  Latch gate;
  hl::call(own, [gate] { gate.wait(); });
  hl::Stream(own).signal(first, 1);
  second.import_timepoint(6, first.export_timepoint(1).get());
  CHECK(second.query() == 0);
  gate.open();
  second.wait(6);
  THROWS(hl::ValueError, "not been issued", first.export_timepoint(2));
}
