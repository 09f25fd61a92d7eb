#include <functional>
#include <numeric>
#include <thread>

#include "driver.hpp"

TEST(devices_are_cached_and_streams_know_theirs) {
  CHECK(hl::Device(device.uri()) == device && stream.device() == device);
  CHECK(device.is_cuda() == (device != hl::Device::cpu()) && device.index() == 0);
  CHECK(!device.name().empty());
  CHECK(device.stream() == device.stream() && stream != device.stream());
  CHECK(stream.query() && !stream.is_capturing());
  THROWS(hl::ValueError, "tpu", hl::Device("tpu"));
  THROWS(hl::ValueError, "\xef\xbf\xbd", hl::Device("\xff"));
  THROWS(hl::ValueError, "timeout is -1", stream.synchronize(-1));
  THROWS(hl::ValueError, "no cudaStream_t", hl::Device::cpu().stream().handle());
}

TEST(a_moved_handle_stays_usable) {
  hl::View first = upload({7}, device);
  hl::View second = std::move(first);
  CHECK(download(first) == Ints{7} && second.data() == first.data());
}

TEST_ON("cpu", types_have_their_names) {
  CHECK(hl::DType::of<bool>() == "bool" && hl::DType::of<const std::uint16_t>() == "uint16");
  CHECK(hl::DType::of<long long>() == "int64" && hl::DType::of<double>() == "float64");
  CHECK(hl::DType::of<std::complex<float>>() == "complex64");
  CHECK(hl::DType::of<std::array<char, 40>>().name() == "V40");
  for (const char* name : {"bfloat16", "float8_e4m3fn", "float4_e2m1fn_x2", "V3"}) {
    CHECK(hl::empty({1}, name, device).dtype().name() == name);
  }
  CHECK(hl::kFloat16 == "float16" && hl::kBFloat16 == "bfloat16");
  CHECK(hl::kFloat8E4M3FN == "float8_e4m3fn" && hl::kFloat8E5M2 == "float8_e5m2");
  THROWS(hl::TypeError, "unknown dtype \"float31\"", hl::DType("float31"));
}

// cuda_fp16.h defines the real one.
struct __half {
  std::uint16_t bits;
};

struct BrainFloat {
  std::uint16_t bits;
};
template <>
inline constexpr hl::DType hl::kDTypeOf<BrainFloat> = hl::kBFloat16;

TEST(elements_are_read_only_as_their_own_type) {
  hl::View halves = hl::empty({2}, "float16", device);
  hl::fill(halves, __half{0x3c00});
  CHECK(halves.to_vector<__half>()[1].bits == 0x3c00 && halves.data<__half>() == halves.data());
  THROWS(hl::TypeError, "uint16", halves.data<std::uint16_t>());
  THROWS(hl::TypeError, "float64", halves.to_vector<double>());
  THROWS(hl::TypeError, "int32", hl::fill(halves, 1));
  THROWS(hl::TypeError, "is bfloat16", hl::fill(halves, BrainFloat{0x3f80}));
  hl::fill(halves, {});
  CHECK(halves.to_vector<__half>()[1].bits == 0);
}

TEST(a_type_of_the_right_size_is_not_enough) {
  enum class Token : int { kStop = 7 };
  struct Unnamed {
    int bits;
  };
  hl::View floats = hl::zeros({2}, "float32", device);
  THROWS(hl::TypeError, "is int32", floats.to_vector<Token>());
  THROWS(hl::TypeError, "kDTypeOf", floats.data<Unnamed>());
  THROWS(hl::TypeError, "kDTypeOf", hl::fill(floats, Unnamed{1}));
  THROWS(hl::TypeError, "kDTypeOf", hl::call(stream, {}, {{floats, Unnamed{1}}}, [] {}));
  THROWS(hl::TypeError, "View::view", floats.view("V4").to_vector<float>());

  CHECK(upload({7}, device).to_vector<Token>()[0] == Token::kStop);
  CHECK(upload({7}, device).view(hl::DType::of<Unnamed>()).to_vector<Unnamed>()[0].bits == 7);
  CHECK(hl::zeros({1}, "bool", device).to_vector<std::byte>()[0] == std::byte{0});
  THROWS(hl::TypeError, "float32", floats.to_vector<std::byte>());
}

TEST(strides_and_offsets_in_elements_are_refused) {
  float values[12] = {};
  void* untyped = values;
  const hl::Device cpu = hl::Device::cpu();
  THROWS(hl::ValueError, "multiply", hl::View::wrap(values, {2, 3}, cpu, {3, 1}));
  THROWS(hl::ValueError, "(5,)", hl::View::wrap(untyped, {2}, "float32", cpu, {5}));
  THROWS(hl::ValueError, "(-1,)", hl::View::wrap(values + 4, {2}, cpu, {-1}));
  THROWS(hl::ValueError, "complex64", hl::View::wrap(untyped, {2}, "complex64", cpu, {4}));
  THROWS(hl::ValueError, "V12", hl::View::wrap(untyped, {2}, "V12", cpu, {1}));
  // The stride of an axis with one position is never used, and a stride of 0 repeats an element.
  CHECK(hl::View::wrap(values, {1, 3, 2}, cpu, {1, 0, 4}).size() == 6);

  hl::Buffer buffer(64, device);
  THROWS(hl::ValueError, "multiply", buffer.view({2, 3}, "float32", {3, 1}));
  THROWS(hl::ValueError, "offset 3", buffer.view({2}, "float32", {}, 3));
  // Records of a tag and an int32, with no padding.
  hl::View fields = buffer.view({2, 4}, "uint8", {5, 1}, 1).view("int32");
  hl::fill(fields, 258);
  CHECK(download(fields) == Ints{258, 258} && buffer.bytes().to_vector<std::uint8_t>()[6] == 2);
}

TEST(bytes_can_be_viewed_as_another_type) {
  hl::View words = upload({0x3f800000, 0x40000000}, device);
  CHECK(words.view("float32").to_vector<float>() == std::vector<float>{1, 2});
  CHECK(words.view("bfloat16").to_vector<BrainFloat>()[1].bits == 0x3f80);
  THROWS(hl::ValueError, "whole number", words.view("complex128"));
}

TEST(a_checked_index_fails_the_call) {
  hl::View out = upload({0, 0}, device);
  hl::Task task = hl::call(stream, {}, {out}, [](const hl::Run& run) {
    run.out<int>(0).at(1) = 1;
    run.out<int>(0).at(2) = 1;
  });
  THROWS(hl::IndexError, "index 2 is out of bounds for 2",
         throw_cause(THROWS(hl::CallbackError, "", task.result())));
}

TEST(statistics_count_what_is_live) {
  const auto live = [&] { return device.statistics().device.live(); };
  const std::uint64_t before = live();
  {
    hl::Buffer buffer(1000, device);
    CHECK(live() == before + 1000);
  }
  device.trim();
  CHECK(live() == before && device.statistics().device.peak >= 1000);
}

TEST(views_select_without_copying) {
  hl::View grid = upload({0, 1, 2, 3, 4, 5}, device).reshaped({2, 3});
  CHECK(grid.shape() == hl::Dims{2, 3} && grid.strides() == hl::Dims{12, 4});
  CHECK(grid.size() == 6 && grid.nbytes() == 24 && grid.is_host() != device.is_cuda());
  CHECK(grid.to_string() == "int32 of shape (2, 3) on " + device.uri());
  CHECK(download(grid.transposed()) == Ints{0, 3, 1, 4, 2, 5});
  CHECK(download(grid.slice(-1, 0, 3, -2)) == Ints{2, 0, 5, 3});
  CHECK(download(grid.slice(1, 1, 3, INT64_MIN)) == Ints{2, 5});
  CHECK(download(grid.slice(0, 2, 2)).empty());
  CHECK(grid.select(0, -1).data<int>() == grid.data<int>() + 3);
  CHECK(download(grid.select(1, 1).select(0, 1)) == Ints{4});
  THROWS(hl::IndexError, "axis 2", grid.select(2, 0));
  THROWS(hl::IndexError, "index 3", grid.select(1, 3));
  THROWS(hl::IndexError, "range 1 to 4", grid.slice(1, 1, 4));
  THROWS(hl::ValueError, "step is 0", grid.slice(1, 0, 1, 0));
  THROWS(hl::ValueError, "6 elements", grid.reshaped({4}));
  THROWS(hl::ValueError, "not dense", grid.transposed().reshaped({6}));
  THROWS(hl::ValueError, "transpose", grid.transposed({0, 0}));
  THROWS(hl::BufferError, "int32", grid.transposed().span<int>());
  THROWS(hl::ValueError, "negative", hl::empty({2, -1}, "int8", device));
}

TEST(a_transpose_matches_a_loop) {
  Ints values(3 * 37 * 50), expected;
  std::iota(values.begin(), values.end(), 0);
  for (int k = 0; k < 50; ++k) {
    for (int row = 0; row < 3 * 37; ++row) expected.push_back(row * 50 + k);
  }
  hl::View moved = hl::transpose(upload(values, device).reshaped({3, 37, 50}), {2, 0, 1}, stream);
  stream.synchronize();
  CHECK(moved.is_dense() && moved.device() == device && moved.shape() == hl::Dims{50, 3, 37});
  CHECK(download(moved) == expected);
  THROWS(hl::ValueError, "shape", hl::copy(moved, moved.transposed(), stream));
  THROWS(hl::TypeError, "dtype", hl::copy(moved, hl::empty(moved.shape(), "uint32", device)));
}

TEST(const_memory_stays_read_only) {
  const Ints values{1, 2};
  hl::View view = hl::View::borrow(values);
  CHECK(view.span<const int>().data() == values.data());
  THROWS(hl::ValueError, "read-only", view.span<int>());
  THROWS(hl::ValueError, "read-only", view.data());
  THROWS(hl::ValueError, "read-only", hl::copy(upload({3, 4}, device), view));
  THROWS(hl::ValueError, "read-only", hl::fill(view.buffer().bytes(), {}));
  THROWS(hl::BufferError, "read-only", view.to_dlpack<DLManagedTensor>());
  CHECK(hl::View::from_dlpack(view.to_dlpack().release()).is_readonly());
}

TEST(queued_work_keeps_an_owner) {
  Latch gate, released;
  hl::View result = hl::empty({2}, "int32", device);
  hl::call(stream, [gate] { gate.wait(); });
  {
    auto kept = std::make_shared<std::pair<hl::Owner, Ints>>(released.opener(), Ints{5, 0, 6});
    hl::copy(hl::View::wrap(kept->second.data(), {2}, hl::Device::cpu(), {8}, kept), result,
             stream);
  }
  CHECK(!released.is_open());
  gate.open();
  stream.synchronize();
  CHECK(download(result) == Ints{5, 6});
  released.wait();
}

TEST(buffers_are_zeroed_bounded_and_shareable) {
  hl::Buffer buffer = hl::Buffer::shareable(16, device);
  CHECK(buffer.nbytes() == 16 && buffer.capacity() >= 16 && buffer.device() == device);
  hl::fill(hl::Buffer::open(buffer.export_handle()).view({2}, "int32", {8}, 4), 9);
  CHECK(download(hl::Buffer::open(buffer.export_handle(), device).view({4}, "int32")) ==
        Ints{0, 9, 0, 9});
  THROWS(hl::ValueError, "inside the buffer", buffer.view({4}, "int32", {}, 1));
  THROWS(hl::BufferError, "not shareable", hl::Buffer(16, device).export_handle());
  THROWS(hl::ValueError, "handle", hl::Buffer::open(""));
  CHECK(hl::Buffer(3, device, hl::Memory::kPinned).bytes().span<std::uint8_t>()[2] == 0);
  THROWS(hl::MemoryError, "", hl::Buffer(std::size_t{1} << 60, device));
}

TEST(dlpack_goes_both_ways) {
  auto tensor = upload({0, 1, 2, 3, 4, 5}, device).reshaped({2, 3}).transposed().to_dlpack();
  const DLTensor& plain = tensor->dl_tensor;
  CHECK(plain.ndim == 2 && plain.shape[0] == 3 && plain.strides[0] == 1 && plain.strides[1] == 3);
  CHECK(plain.dtype.code == kDLInt && plain.dtype.bits == 32);
  CHECK(plain.device.device_type == (device.is_cuda() ? kDLCUDA : kDLCPU));
  CHECK(download(hl::View::from_dlpack(plain)) == Ints{0, 3, 1, 4, 2, 5});
  auto legacy = hl::View::from_dlpack(tensor.release()).to_dlpack<DLManagedTensor>();
  CHECK(download(hl::View::from_dlpack(legacy.release()).select(0, 2)) == Ints{2, 5});
}

TEST(reading_host_memory_waits_for_queued_writes) {
  const std::function<int(const hl::View&)> reads[] = {
      [](auto& view) { return *view.template data<int>(); },
      [](auto& view) { return view.template span<int>()[0]; },
      [](auto& view) { return view.template to_vector<int>()[0]; },
      [](auto& view) { return *static_cast<int*>(view.to_dlpack()->dl_tensor.data); }};
  for (auto& read : reads) {
    hl::View out = upload({0}, hl::Device::cpu());
    hl::call(stream, {}, {},
             [](const hl::Run&) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); });
    hl::fill(out, 7, stream);
    CHECK(read(out) == 7);
  }
}

TEST_ON("cpu", a_refused_tensor_is_deleted) {
  Latch deleted;
  DLManagedTensorVersioned future{};
  future.version.major = 2;
  future.manager_ctx = &deleted;
  future.deleter = [](DLManagedTensorVersioned* self) {
    Latch(*static_cast<Latch*>(self->manager_ctx)).open();
  };
  THROWS(hl::BufferError, "DLPack 2", hl::View::from_dlpack(&future));
  deleted.wait();
  THROWS(hl::ValueError, "null", hl::View::from_dlpack(static_cast<DLManagedTensor*>(nullptr)));
}

TEST_ON("cuda", the_programs_own_stream_and_memory) {
  CUstream_st* own = enter_gpu_and_create_stream();
  CHECK(hl::Stream(own).handle() == own && hl::Stream(own) == own);
  CHECK(hl::Stream(nullptr) == device.stream());
  int* memory = cu_create<int*>("cuMemAlloc_v2", sizeof(int));
  hl::View view = hl::View::wrap(memory, {1}, device);
  hl::fill(view, 8, own);
  cu("cuStreamSynchronize", own);
  CHECK(download(view) == Ints{8});
  int on_host = 0;
  THROWS(hl::ValueError, "not CUDA memory", hl::View::wrap(&on_host, {1}, device));
  THROWS(hl::ValueError, "cannot reach", hl::fill(view, 1, hl::Device::cpu().stream()));
  cu("cuMemFree_v2", memory);
}

TEST_ON("standin", a_device_error_has_the_drivers_code) {
  driver_function<void(const char*, std::int64_t, std::int64_t, int)>("standin_fail")(
      "cuStreamCreate", 1, 1, 999);
  try {
    std::rethrow_exception(THROWS(hl::DeviceError, "cuStreamCreate", device.create_stream()));
  } catch (const hl::DeviceError& error) {
    CHECK(error.code() == 999);
  }
}
