// Buffers: ranges of bytes, which other processes can share.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "hostline/view.hpp"

namespace hostline {

namespace bridge {
struct Buffer;
}

/// Memory that lives while a handle, a view or queued work refers to it.
class Buffer : public detail::Handle<bridge::Buffer> {
 public:
  using Handle::Handle;
  /// Allocates zeroed bytes.
  explicit Buffer(std::size_t nbytes, const Device& device = {}, Memory memory = Memory::kDevice);
  /// Allocates zeroed bytes that other processes of the same user can open without a copy.
  static Buffer shareable(std::size_t nbytes, const Device& device = {},
                          Memory memory = Memory::kDevice);

  /// Returns bytes that `open` accepts, in C++ or Python, for as long as any process holds this
  /// buffer. The buffer must be shareable.
  std::string export_handle() const;
  static Buffer open(std::string_view handle);
  /// Opens a buffer for a GPU to use: host memory is pinned, and another GPU's memory is mapped.
  static Buffer open(std::string_view handle, const Device& device);

  std::size_t nbytes() const;
  /// Returns the size after rounding. Views can reach only the first `nbytes`.
  std::size_t capacity() const;
  Device device() const;

  /// Returns an array that lies inside the buffer. With no strides, it is dense. Strides and
  /// `offset` count bytes, and throw `ValueError` if they would misalign the elements.
  View view(const Dims& shape, DType dtype, const Dims& strides = {}, std::size_t offset = 0) const;
  /// Returns the whole buffer as uint8.
  View bytes() const { return view({nbytes()}, DType::of<std::uint8_t>()); }
};

}  // namespace hostline
