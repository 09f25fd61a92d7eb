// Copies, conversions and fills, between any layouts and devices.
//
// If you name a stream, the work is queued or captured there, and keeps its views alive. If you
// name none, the work is done when the function returns. It then runs on the default stream of the
// arrays' GPU, or of the CPU if all arrays are in host memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "hostline/view.hpp"

namespace hostline {

namespace bridge {
struct Operand;
struct Transfer;
}  // namespace bridge

/// Some slices of a view, as `take` chooses them. A view converts to a selection of all of it.
class Selection : public detail::Handle<bridge::Operand> {
 public:
  using Handle::Handle;
  Selection(const View& whole);

  /// Returns the view's shape, but with the greatest number of slices along the selected axis. That
  /// is the count if it is fixed, and otherwise the length of the index.
  Dims shape() const;
  /// Returns the view that the slices are taken from.
  View array() const;
};

/// How many slices to take: all of them, a fixed number, or the number in a view of one integer.
using Count = std::variant<std::monostate, std::int64_t, View>;
/// A scale or a bias: none, a number, or a view of any real type that broadcasts to the arrays.
using Factor = std::variant<std::monostate, double, View>;

/// Selects slices of `array` along `axis`. `index` holds their positions as int32 or int64; with no
/// index, they are taken in order. Only the first `count` are used. In a copy, a side with no count
/// uses that of the other side.
///
/// The index and a count in a view are read each time that the work runs. If one is out of range,
/// no memory outside the array is touched. Work that is done on return then throws `IndexError`,
/// and queued work fails as a call does.
Selection take(const View& array, const std::optional<View>& index, const Count& count = {},
               std::int64_t axis = 0);

/// A copy, a conversion or a fill that has been checked. It can be run any number of times: on a
/// stream, by a `Queue`, or in a `CommandBuffer`.
class Transfer : public detail::Handle<bridge::Transfer> {
 public:
  using Handle::Handle;

  /// Copies each source to the destination at the same position, which has the same shape and
  /// dtype. A source may overlap its own destination. No pair may write what another pair reads or
  /// writes.
  static Transfer copy(const std::vector<Selection>& src, const std::vector<Selection>& dst);
  /// Computes `dst = src * scale + bias` for each pair, between any real types. Results round to
  /// the nearest, with ties to even. Integers and fp8 saturate.
  static Transfer convert(const std::vector<Selection>& src, const std::vector<Selection>& dst,
                          const Factor& scale = {}, const Factor& bias = {});
  /// Writes `value` to every element.
  static Transfer fill(const Selection& dst, const Scalar& value);

  /// Returns the same transfer with a name for traces and errors.
  Transfer named(std::string_view name) const;
  void run(const std::optional<Stream>& stream = {}) const;
};

/// Each of these makes the `Transfer` of the same name, and runs it.
void copy(const Selection& src, const Selection& dst, const std::optional<Stream>& stream = {});
void convert(const Selection& src, const Selection& dst, const Factor& scale = {},
             const Factor& bias = {}, const std::optional<Stream>& stream = {});
void fill(const Selection& dst, const Scalar& value, const std::optional<Stream>& stream = {});

/// Returns a dense copy on the same device.
View contiguous(const View& x, const std::optional<Stream>& stream = {});
/// Returns a dense copy of `x.transposed(axes)`.
View transpose(const View& x, const Dims& axes = {}, const std::optional<Stream>& stream = {});

}  // namespace hostline
