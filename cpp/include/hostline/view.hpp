// Views: arrays in hostline's memory or in the program's own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "hostline/device.hpp"
#include "hostline/dlpack.hpp"
#include "hostline/dtype.hpp"

namespace hostline {

namespace bridge {
struct View;
}

class Buffer;

/// A shape, strides or axes: `{rows, 4}` with integers of any types, or a vector of them.
struct Dims : std::vector<std::int64_t> {
  template <typename... Ints, typename = std::enable_if_t<(std::is_integral_v<Ints> && ...)>>
  Dims(Ints... values) : vector{static_cast<std::int64_t>(values)...} {}
  template <typename Int>
  Dims(const std::vector<Int>& values) : vector(values.begin(), values.end()) {}
};

/// Elements that lie one after another in host memory, which it does not keep alive.
template <typename T>
class Span {
 public:
  Span(T* data, std::size_t size) : data_(data), size_(size) {}

  T* data() const { return data_; }
  std::size_t size() const { return size_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](std::size_t index) const { return data_[index]; }

 private:
  T* data_;
  std::size_t size_;
};

/// Keeps the program's memory alive while hostline uses it. It is released soon after the last use,
/// on a thread where its deleter may block. With none, the memory must outlive all work on it.
using Owner = std::shared_ptr<const void>;

/// Calls the deleter of a `DLManagedTensorVersioned` or a `DLManagedTensor`.
struct TensorDeleter {
  template <typename Managed>
  void operator()(Managed* tensor) const {
    if (tensor && tensor->deleter) tensor->deleter(tensor);
  }
};

/// An array in any strides, which keeps its buffer alive. No method copies or waits but
/// `to_vector`.
class View : public detail::Handle<bridge::View> {
 public:
  using Handle::Handle;

  /// The program's memory on `device`. With no strides it is dense; const elements are read-only.
  template <typename T>
  static View wrap(T* data, const Dims& shape, const Device& device, const Dims& strides = {},
                   Owner owner = {}) {
    return wrap(data, shape, DType::of<T>(), device, strides, std::move(owner));
  }
  static View wrap(void* data, const Dims& shape, DType dtype, const Device& device,
                   const Dims& strides = {}, Owner owner = {});
  static View wrap(const void* data, const Dims& shape, DType dtype, const Device& device,
                   const Dims& strides = {}, Owner owner = {});
  /// The elements of a vector or an array, as one axis. They must outlive all work on them.
  template <typename Container>
  static View borrow(Container& elements) {
    return wrap(std::data(elements), {std::size(elements)}, Device::cpu());
  }

  /// The memory that `tensor` describes. The description itself is not kept.
  static View from_dlpack(const DLTensor& tensor, Owner owner = {});
  /// Takes over a `DLManagedTensorVersioned` or a `DLManagedTensor`, even if it throws.
  template <typename Managed, typename = decltype(Managed::manager_ctx)>
  static View from_dlpack(Managed* tensor) {
    Owner owner(tensor, TensorDeleter());
    if constexpr (std::is_same_v<Managed, DLManagedTensor>) {
      return import_tensor(tensor ? &tensor->dl_tensor : nullptr, std::move(owner));
    } else {
      return import_tensor(tensor, std::move(owner));
    }
  }
  /// A tensor that keeps the memory alive; `->dl_tensor` is its `DLTensor`, and `release()` hands
  /// it to a consumer. It is not ordered after queued work.
  template <typename Managed = DLManagedTensorVersioned>
  std::unique_ptr<Managed, TensorDeleter> to_dlpack() const {
    constexpr bool versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
    static_assert(versioned || std::is_same_v<Managed, DLManagedTensor>);
    return {static_cast<Managed*>(export_tensor(versioned)), TensorDeleter()};
  }

  Dims shape() const;
  Dims strides() const;
  DType dtype() const;
  Device device() const;
  Buffer buffer() const;
  /// The number of elements.
  std::size_t size() const { return nbytes() / dtype().size(); }
  std::size_t nbytes() const;
  bool is_readonly() const;
  /// Whether the elements lie one after another, with the last axis changing fastest.
  bool is_dense() const;
  /// Whether the host may touch the elements.
  bool is_host() const;
  /// Such as "float32 of shape (2, 3) on cuda:0".
  std::string to_string() const;

  /// The address of the first element, on its device. `T` matches the dtype, or is void.
  template <typename T = void>
  T* data() const {
    if constexpr (std::is_void_v<T>) {
      return address(dtype(), !std::is_const_v<T>);
    } else {
      return static_cast<T*>(address(DType::of<T>(), !std::is_const_v<T>));
    }
  }
  /// The elements of a dense view in host memory.
  template <typename T>
  Span<T> span() const {
    return {static_cast<T*>(map(DType::of<T>(), alignof(T), !std::is_const_v<T>)), size()};
  }
  /// A dense copy of the elements, made as by `copy` with no stream.
  template <typename T>
  std::vector<T> to_vector() const {
    static_assert(!std::is_same_v<T, bool>, "std::vector<bool> packs bits; use std::byte");
    std::vector<T> elements(size());
    read_into(elements.data(), DType::of<T>());
    return elements;
  }

  View as_readonly() const;
  /// Axes as in `numpy.transpose`; with none they are reversed.
  View transposed(const Dims& axes = {}) const;
  /// The same elements in another shape, of which one extent may be -1. It never copies.
  View reshaped(const Dims& shape) const;
  /// Every `step`th of the positions from `start` up to `stop`; a negative step begins at the last.
  View slice(std::int64_t axis, std::int64_t start, std::int64_t stop, std::int64_t step = 1) const;
  /// One position of an axis, which goes. A negative axis or index counts from the end.
  View select(std::int64_t axis, std::int64_t index) const;

 private:
  static View import_tensor(const DLTensor* tensor, Owner owner);
  static View import_tensor(const DLManagedTensorVersioned* tensor, Owner owner);
  void* export_tensor(bool versioned) const;
  void* address(DType as, bool for_writing) const;
  void* map(DType as, std::size_t alignment, bool for_writing) const;
  void read_into(void* elements, DType as) const;
};

/// Where new memory lies.
enum class Memory {
  /// The device's own.
  kDevice,
  /// Host memory that GPUs copy at full speed. It is ordinary memory where there is no GPU.
  kPinned,
};

/// A new dense array of unspecified contents.
View empty(const Dims& shape, DType dtype, const Device& device = {},
           Memory memory = Memory::kDevice);
/// A new dense array of zeros, which are in place on return.
View zeros(const Dims& shape, DType dtype, const Device& device = {},
           Memory memory = Memory::kDevice);

}  // namespace hostline
