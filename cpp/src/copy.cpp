#include "hostline/copy.hpp"

#include "glue.hpp"
#include "hostline/bridge/copy.rs.h"
#include "submit.hpp"

namespace hostline {

using namespace detail;

namespace {

std::vector<rust::Box<bridge::Operand>> operands(const std::vector<Selection>& list) {
  std::vector<rust::Box<bridge::Operand>> boxes;
  for (const Selection& selection : list) boxes.push_back(selection.raw().share());
  return boxes;
}

const bridge::View* raw_or_null(const View* view) { return view ? &view->raw() : nullptr; }

bridge::Factor factor_of(const Factor& factor) {
  const double* number = std::get_if<double>(&factor);
  return {raw_or_null(std::get_if<View>(&factor)), number != nullptr, number ? *number : 0};
}

}  // namespace

Selection::Selection(const View& whole) : Handle(share(bridge::whole(whole.raw()))) {}

Dims Selection::shape() const {
  const rust::Vec<std::size_t> shape = raw().shape();
  return std::vector<std::size_t>(shape.begin(), shape.end());
}

View Selection::array() const { return View(share(raw().array())); }

Selection take(const View& array, const std::optional<View>& index, const Count& count,
               std::int64_t axis) {
  return Selection(made([&] {
    return bridge::take(array.raw(), raw_or_null(index ? &*index : nullptr),
                        raw_or_null(std::get_if<View>(&count)), std::get_if<std::int64_t>(&count),
                        axis);
  }));
}

Transfer Transfer::copy(const std::vector<Selection>& src, const std::vector<Selection>& dst) {
  return Transfer(
      made([&] { return bridge::copy(borrowed(operands(src)), borrowed(operands(dst))); }));
}

Transfer Transfer::convert(const std::vector<Selection>& src, const std::vector<Selection>& dst,
                           const Factor& scale, const Factor& bias) {
  return Transfer(made([&] {
    return bridge::convert(borrowed(operands(src)), borrowed(operands(dst)), factor_of(scale),
                           factor_of(bias));
  }));
}

Transfer Transfer::fill(const Selection& dst, const Scalar& value) {
  return Transfer(made([&] { return bridge::fill(dst.raw(), to_bridge(value)); }));
}

Transfer Transfer::named(std::string_view name) const {
  return Transfer(share(raw().named(text(name))));
}

void Transfer::run(const std::optional<Stream>& stream) const {
  if (stream) {
    submit_op(bridge::transfer_op(raw()), to(stream->raw()));
  } else {
    submit_op(bridge::transfer_op(raw()), to(*raw().default_stream(), /*done_on_return=*/true));
  }
}

void copy(const Selection& src, const Selection& dst, const std::optional<Stream>& stream) {
  Transfer::copy({src}, {dst}).run(stream);
}

void convert(const Selection& src, const Selection& dst, const Factor& scale, const Factor& bias,
             const std::optional<Stream>& stream) {
  Transfer::convert({src}, {dst}, scale, bias).run(stream);
}

void fill(const Selection& dst, const Scalar& value, const std::optional<Stream>& stream) {
  Transfer::fill(dst, value).run(stream);
}

View contiguous(const View& x, const std::optional<Stream>& stream) {
  View dense(made([&] { return bridge::empty_like(x.raw()); }));
  hostline::copy(x, dense, stream);
  return dense;
}

View transpose(const View& x, const Dims& axes, const std::optional<Stream>& stream) {
  return contiguous(x.transposed(axes), stream);
}

}  // namespace hostline
