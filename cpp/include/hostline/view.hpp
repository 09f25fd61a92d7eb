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
#include "hostline/error.hpp"

namespace hostline {

namespace bridge {
struct View;
}

class Buffer;

/// A shape, strides or axes. Write `{rows, 4}` with integers of any types, or pass a vector.
struct Dims : std::vector<std::int64_t> {
  template <typename... Ints, typename = std::enable_if_t<(std::is_integral_v<Ints> && ...)>>
  Dims(Ints... values) : vector{static_cast<std::int64_t>(values)...} {}
  template <typename Int>
  Dims(const std::vector<Int>& values) : vector(values.begin(), values.end()) {}
};

/// Elements that lie one after another in host memory. A span does not keep that memory alive.
template <typename T>
class Span {
 public:
  Span(T* data, std::size_t size) : data_(data), size_(size) {}

  T* data() const { return data_; }
  std::size_t size() const { return size_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  /// Returns an element without checking the index.
  T& operator[](std::size_t index) const { return data_[index]; }
  /// Returns an element, or throws `IndexError`. In a call's function, that fails the call.
  T& at(std::size_t index) const {
    if (index < size_) return data_[index];
    throw IndexError("Span.at: the index " + std::to_string(static_cast<std::ptrdiff_t>(index)) +
                     " is out of bounds for " + std::to_string(size_) + " elements");
  }

 private:
  T* data_;
  std::size_t size_;
};

/// Keeps the program's own memory alive while hostline uses it. hostline releases an owner soon
/// after the last use, on a thread where the deleter may block. If you give no owner, the memory
/// must outlive all work on it.
using Owner = std::shared_ptr<const void>;

/// Calls the deleter of a `DLManagedTensorVersioned` or a `DLManagedTensor`.
struct TensorDeleter {
  template <typename Managed>
  void operator()(Managed* tensor) const {
    if (tensor && tensor->deleter) tensor->deleter(tensor);
  }
};

/// An array with any strides. A view keeps its buffer alive. Only `to_vector` copies elements.
///
/// Methods that take an element type `T` throw `TypeError` unless `kDTypeOf<T>` is the view's
/// dtype. `std::byte` also matches every dtype of one byte. To read the bytes as another type, use
/// `view`.
class View : public detail::Handle<bridge::View> {
 public:
  using Handle::Handle;

  /// Describes the program's own memory on `device`. Const elements make the view read-only.
  /// Strides count bytes, unlike torch's and DLPack's. With no strides, the array is dense. Strides
  /// that would misalign or overlap the elements throw `ValueError`.
  template <typename T>
  static View wrap(T* data, const Dims& shape, const Device& device, const Dims& strides = {},
                   Owner owner = {}) {
    return wrap(data, shape, DType::of<T>(), device, strides, std::move(owner));
  }
  static View wrap(void* data, const Dims& shape, DType dtype, const Device& device,
                   const Dims& strides = {}, Owner owner = {});
  static View wrap(const void* data, const Dims& shape, DType dtype, const Device& device,
                   const Dims& strides = {}, Owner owner = {});
  /// Describes the elements of a vector or an array as one axis. They must outlive all work on
  /// them.
  template <typename Container>
  static View borrow(Container& elements) {
    return wrap(std::data(elements), {std::size(elements)}, Device::cpu());
  }

  /// Describes the same memory as `tensor`. The `DLTensor` itself need not outlive this call.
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
  /// Returns a tensor that keeps the memory alive. `->dl_tensor` is its `DLTensor`, and `release()`
  /// hands it to a consumer. For a GPU's memory, the consumer must order itself after queued work.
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
  /// Returns the number of elements.
  std::size_t size() const { return nbytes() / dtype().size(); }
  std::size_t nbytes() const;
  bool is_readonly() const;
  /// Whether the elements lie one after another, with the last axis changing fastest.
  bool is_dense() const;
  /// Whether the host may touch the elements.
  bool is_host() const;
  /// Returns a description such as "float32 of shape (2, 3) on cuda:0".
  std::string to_string() const;

  /// Returns the address of the first element on the view's device. `T` may also be void.
  ///
  /// For hostline's own host memory, this, `span`, `to_vector` and `to_dlpack` first wait for the
  /// writes to it that hostline has queued on streams. Inside a host function they never wait,
  /// and neither do those of a `Run`'s arrays on another thread.
  template <typename T = void>
  T* data() const {
    if constexpr (std::is_void_v<T>) {
      return address(dtype(), !std::is_const_v<T>);
    } else {
      return static_cast<T*>(address(wanted<T>(), !std::is_const_v<T>));
    }
  }
  /// Returns the elements of a dense view in host memory.
  template <typename T>
  Span<T> span() const {
    return {static_cast<T*>(map(wanted<T>(), alignof(T), !std::is_const_v<T>)), size()};
  }
  /// Returns a dense copy of the elements. It waits as `copy` does when it is given no stream.
  template <typename T>
  std::vector<T> to_vector() const {
    static_assert(!std::is_same_v<T, bool>, "std::vector<bool> packs bits; use std::byte");
    std::vector<T> elements(size());
    read_into(elements.data(), wanted<T>());
    return elements;
  }

  View as_readonly() const;
  /// Permutes the axes as `numpy.transpose` does. With no axes, it reverses them.
  View transposed(const Dims& axes = {}) const;
  /// Returns the same elements in another shape, in which one extent may be -1.
  View reshaped(const Dims& shape) const;
  /// Returns the same bytes as another dtype, as `numpy.ndarray.view` does. No value is converted.
  /// If the sizes differ, the last axis must be dense, and its extent changes.
  View view(DType dtype) const;
  /// Returns every `step`th position from `start` up to `stop`. A negative step begins at the last.
  View slice(std::int64_t axis, std::int64_t start, std::int64_t stop, std::int64_t step = 1) const;
  /// Returns one position of an axis, without that axis. Negative numbers count from the end.
  View select(std::int64_t axis, std::int64_t index) const;

 private:
  // The dtype that this view must have for its elements to be read as `T`.
  template <typename T>
  DType wanted() const {
    const bool is_byte = std::is_same_v<std::remove_cv_t<T>, std::byte> && dtype().size() == 1;
    return is_byte ? dtype() : DType::of<T>();
  }

  static View import_tensor(const DLTensor* tensor, Owner owner);
  static View import_tensor(const DLManagedTensorVersioned* tensor, Owner owner);
  void* export_tensor(bool versioned) const;
  void* address(DType as, bool for_writing) const;
  void* map(DType as, std::size_t alignment, bool for_writing) const;
  void read_into(void* elements, DType as) const;
};

/// Where new memory lies.
enum class Memory {
  /// The device's own memory.
  kDevice,
  /// Host memory that GPUs copy at full speed. It is ordinary memory where there is no GPU.
  kPinned,
};

/// Returns a new dense array whose contents are unspecified.
View empty(const Dims& shape, DType dtype, const Device& device = {},
           Memory memory = Memory::kDevice);
/// Returns a new dense array of zeros. The zeros are written before it returns.
View zeros(const Dims& shape, DType dtype, const Device& device = {},
           Memory memory = Memory::kDevice);

}  // namespace hostline
