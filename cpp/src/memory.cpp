// Types, views, buffers and copies.
#include "glue.hpp"
#include "hostline/bridge/buffer.rs.h"
#include "hostline/buffer.hpp"
#include "hostline/copy.hpp"

namespace hostline {

using namespace detail;

namespace {

DType from_bridge(bridge::DType dtype) { return {dtype.code, dtype.size}; }

template <typename Int>
Dims from_bridge(rust::Slice<const Int> values) {
  Dims dims;
  dims.assign(values.begin(), values.end());
  return dims;
}

std::size_t address_of(const void* pointer) { return reinterpret_cast<std::size_t>(pointer); }

bridge::Owned keep(Owner& owner) {
  return hand_over(owner.use_count() ? std::make_unique<Owner>(std::move(owner)) : nullptr);
}

View allocate(const Dims& shape, DType dtype, const Device& device, Memory memory, bool zeroed) {
  return View(made([&] {
    bool pinned = memory == Memory::kPinned;
    return bridge::allocate_view(borrowed(shape), to_bridge(dtype), device.raw(), pinned, zeroed);
  }));
}

auto allocate(std::size_t nbytes, const Device& device, Memory memory, bool shareable) {
  return made([&] {
    return bridge::allocate_buffer(nbytes, device.raw(), memory == Memory::kPinned, shareable);
  });
}

}  // namespace

DType::DType(std::string_view name)
    : DType(from_bridge(checked([&] { return bridge::parse_dtype(text(name)); }))) {}

std::string DType::name() const {
  return to_std(checked([&] { return bridge::dtype_name(to_bridge(*this)); }));
}

View empty(const Dims& shape, DType dtype, const Device& device, Memory memory) {
  return allocate(shape, dtype, device, memory, false);
}

View zeros(const Dims& shape, DType dtype, const Device& device, Memory memory) {
  return allocate(shape, dtype, device, memory, true);
}

View View::wrap(void* data, const Dims& shape, DType dtype, const Device& device,
                const Dims& strides, Owner owner) {
  return View(made([&] {
    return bridge::wrap_memory(address_of(data), borrowed(shape), borrowed(strides),
                               to_bridge(dtype), device.raw(), keep(owner));
  }));
}

View View::wrap(const void* data, const Dims& shape, DType dtype, const Device& device,
                const Dims& strides, Owner owner) {
  return wrap(const_cast<void*>(data), shape, dtype, device, strides, std::move(owner))
      .as_readonly();
}

View View::from_dlpack(const DLTensor& tensor, Owner owner) {
  return import_tensor(&tensor, std::move(owner));
}

View View::import_tensor(const DLTensor* tensor, Owner owner) {
  return View(made([&] { return bridge::import_tensor(address_of(tensor), keep(owner)); }));
}

View View::import_tensor(const DLManagedTensorVersioned* tensor, Owner owner) {
  return View(
      made([&] { return bridge::import_versioned_tensor(address_of(tensor), keep(owner)); }));
}

void* View::export_tensor(bool versioned) const {
  return reinterpret_cast<void*>(checked([&] { return raw().export_tensor(versioned); }));
}

Dims View::shape() const { return from_bridge(raw().shape()); }
Dims View::strides() const { return from_bridge(raw().strides()); }
DType View::dtype() const { return from_bridge(raw().dtype()); }
Device View::device() const { return Device(share(raw().device())); }
Buffer View::buffer() const { return Buffer(share(bridge::buffer_of(raw()))); }
std::size_t View::nbytes() const { return raw().nbytes(); }
bool View::is_readonly() const { return raw().is_readonly(); }
bool View::is_dense() const { return raw().is_dense(); }
bool View::is_host() const { return raw().is_host(); }
std::string View::to_string() const { return to_std(raw().describe()); }
View View::as_readonly() const { return View(share(raw().as_readonly())); }

void* View::address(DType as, bool for_writing) const {
  return reinterpret_cast<void*>(
      checked([&] { return raw().address(to_bridge(as), for_writing); }));
}

void* View::map(DType as, std::size_t alignment, bool for_writing) const {
  return reinterpret_cast<void*>(
      checked([&] { return raw().map(to_bridge(as), alignment, for_writing); }));
}

void View::read_into(void* elements, DType as) const {
  checked([&] { raw().prepare_to_read(to_bridge(as)); });
  copy(*this, wrap(elements, shape(), dtype(), Device::cpu()));
}

View View::transposed(const Dims& axes) const {
  return View(made([&] { return raw().transposed(borrowed(axes)); }));
}

View View::reshaped(const Dims& shape) const {
  return View(made([&] { return raw().reshaped(borrowed(shape)); }));
}

View View::view(DType dtype) const {
  return View(made([&] { return raw().reinterpreted(to_bridge(dtype)); }));
}

View View::slice(std::int64_t axis, std::int64_t start, std::int64_t stop,
                 std::int64_t step) const {
  return View(made([&] { return raw().slice(axis, start, stop, step); }));
}

View View::select(std::int64_t axis, std::int64_t index) const {
  return View(made([&] { return raw().select(axis, index); }));
}

Buffer::Buffer(std::size_t nbytes, const Device& device, Memory memory)
    : Handle(allocate(nbytes, device, memory, false)) {}

Buffer Buffer::shareable(std::size_t nbytes, const Device& device, Memory memory) {
  return Buffer(allocate(nbytes, device, memory, true));
}

std::string Buffer::export_handle() const {
  auto handle = checked([&] { return raw().export_handle(); });
  return {handle.begin(), handle.end()};
}

Buffer Buffer::open(std::string_view handle) {
  return Buffer(made([&] { return bridge::open_buffer(bytes_of(handle)); }));
}

Buffer Buffer::open(std::string_view handle, const Device& device) {
  return Buffer(made([&] { return bridge::open_buffer_for(bytes_of(handle), device.raw()); }));
}

std::size_t Buffer::nbytes() const { return raw().nbytes(); }
std::size_t Buffer::capacity() const { return raw().capacity(); }
Device Buffer::device() const { return Device(share(raw().device())); }

View Buffer::view(const Dims& shape, DType dtype, const Dims& strides, std::size_t offset) const {
  return View(made(
      [&] { return raw().view(borrowed(shape), to_bridge(dtype), borrowed(strides), offset); }));
}

}  // namespace hostline
