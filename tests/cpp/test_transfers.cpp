#include "driver.hpp"

TEST(a_selection_is_read_each_time_that_its_transfer_runs) {
  hl::View pages = upload({0, 1, 10, 11, 20, 21}, device).reshaped({3, 2});
  hl::View index = upload({2, 0}, device), count = upload({2}, device);
  hl::View out = hl::zeros({2, 2}, "int32", device);
  hl::Selection some = hl::take(pages, index, count);
  CHECK(some.shape() == hl::Dims{2, 2});
  hl::Transfer gather = hl::Transfer::copy({some}, {out});
  gather.run();
  CHECK(download(out) == Ints{20, 21, 0, 1});
  hl::fill(index, 1, stream);
  hl::fill(count, 1, stream);
  gather.run(stream);
  stream.synchronize();
  CHECK(download(out) == Ints{10, 11, 0, 1});
  hl::fill(hl::take(out, {}, 1, -1), 7);
  CHECK(download(out) == Ints{7, 11, 7, 1});
}

TEST(a_bad_index_throws_at_once_or_fails_as_a_call_does) {
  hl::View values = upload({1, 2}, device), out = hl::zeros({1}, "int32", device);
  hl::Selection past = hl::take(values, upload({2}, device));
  THROWS(hl::IndexError, "index 2", hl::copy(past, out));
  hl::Transfer::copy({past}, {out}).named("offload").run(stream);
  THROWS(hl::CallbackError, "offload failed: index 2", stream.synchronize());
  THROWS(hl::TypeError, "float32", hl::take(values, hl::zeros({1}, "float32", device)));
  THROWS(hl::ValueError, "length 2", hl::Transfer::copy({out, out}, {out}));
  CHECK(download(out) == Ints{0});
}

TEST(a_conversion_scales_rounds_and_saturates) {
  hl::View values = upload({1, 3, -4, 900}, device), bytes = hl::empty({4}, "uint8", device);
  hl::convert(values, bytes, 0.5);
  CHECK(bytes.to_vector<std::uint8_t>() == std::vector<std::uint8_t>{0, 2, 0, 255});
  hl::convert(bytes, values, upload({1, 2, 3, 4}, device), -1.0);
  CHECK(download(values) == Ints{-1, 3, -1, 1019});
  THROWS(hl::ValueError, "scale", hl::convert(bytes, values, upload({1, 2}, device)));
}

TEST(queues_and_command_buffers_take_any_transfer) {
  hl::View values = upload({1, 2}, device), swapped = upload({0, 0}, device);
  hl::View index = upload({1, 0}, device);
  hl::CommandBuffer commands(device);
  commands.transfer(hl::Transfer::copy({hl::take(values, index)}, {swapped}));
  commands.end();
  hl::Semaphore done(device);
  hl::Queue queue(device);
  queue.execute({commands}, {}, {{done, 1}});
  queue.transfer(hl::Transfer::convert({swapped}, {values}, 10.0), {{done, 1}}, {{done, 2}});
  CHECK(done.wait(2, kPatience) && download(values) == Ints{20, 10});
  hl::fill(index, -1);
  queue.execute({commands}, {}, {{done, 3}});
  THROWS(hl::SemaphoreError, "index -1", done.wait(3));
}
