// Copies, conversions and fills, between any layouts and devices.
//
// With a stream, the work is queued or captured there, and keeps its views alive. With none, it
// runs on the default stream of the arrays' GPU, else of the CPU, and is done on return.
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

/// Some slices of a view, from `take`; or all of a view, which converts to one.
class Selection : public detail::Handle<bridge::Operand> {
 public:
  using Handle::Handle;
  Selection(const View& whole);

  /// The view's, with the limit along the selected axis: a fixed count, else the index's length.
  Dims shape() const;
  /// The view that it takes slices of.
  View array() const;
};

/// None, a fixed one, or a view of one integer.
using Count = std::variant<std::monostate, std::int64_t, View>;
/// None, a number, or a view of any real type that broadcasts to the shape.
using Factor = std::variant<std::monostate, double, View>;

/// The slices of `array` along `axis` that `index` (int32 or int64) names, or all in order; of
/// those, the first `count`. Views are read each time that the work runs. In a copy, a side with no
/// count follows the other. An index or a count that is out of range touches nothing out of bounds.
/// It throws `IndexError` if the work is done on return, and is otherwise a failure as a call's is.
Selection take(const View& array, const std::optional<View>& index, const Count& count = {},
               std::int64_t axis = 0);

/// A copy, a conversion or a fill that has been checked. It can be run any number of times: on a
/// stream, by a `Queue`, or in a `CommandBuffer`.
class Transfer : public detail::Handle<bridge::Transfer> {
 public:
  using Handle::Handle;

  /// Between pairs of equal shape and dtype. Overlap within a pair gives the result of copying
  /// through a temporary. No pair may write what another reads or writes.
  static Transfer copy(const std::vector<Selection>& src, const std::vector<Selection>& dst);
  /// `dst = src * scale + bias` for each pair, between any real types. It rounds to nearest even,
  /// and integers and fp8 saturate.
  static Transfer convert(const std::vector<Selection>& src, const std::vector<Selection>& dst,
                          const Factor& scale = {}, const Factor& bias = {});
  /// Writes `value` to every element.
  static Transfer fill(const Selection& dst, const Scalar& value);

  /// The same with a name for traces and errors.
  Transfer named(std::string_view name) const;
  void run(const std::optional<Stream>& stream = {}) const;
};

/// Each of these runs the `Transfer` of its name.
void copy(const Selection& src, const Selection& dst, const std::optional<Stream>& stream = {});
void convert(const Selection& src, const Selection& dst, const Factor& scale = {},
             const Factor& bias = {}, const std::optional<Stream>& stream = {});
void fill(const Selection& dst, const Scalar& value, const std::optional<Stream>& stream = {});

/// A dense copy on the same device.
View contiguous(const View& x, const std::optional<Stream>& stream = {});
/// A dense copy of `x.transposed(axes)`.
View transpose(const View& x, const Dims& axes = {}, const std::optional<Stream>& stream = {});

}  // namespace hostline
