// The C++ half of an engine. It queues work on Python's streams, and hands Python a C++ function.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <hostline/python.hpp>

namespace hl = hostline;
namespace nb = nanobind;
using namespace nb::literals;

// Queues a C++ function that writes the position of the highest score to `token`.
nb::object pick_token(nb::handle scores, nb::handle token, nb::handle stream) {
  hl::Device device = hl::python::to_view(scores.ptr()).device();
  hl::Stream queue_on = hl::python::to_stream(stream.ptr(), device);
  hl::View in = hl::python::to_view(scores.ptr(), queue_on);
  hl::View out = hl::python::to_view(token.ptr(), queue_on);

  hl::CallOptions options;
  options.name = "pick_token";
  auto pick = [](const hl::Run& run) {
    auto values = run.arg<float>(0);
    run.out<std::int64_t>(0).at(0) =
        std::max_element(values.begin(), values.end()) - values.begin();
  };
  return nb::steal(hl::python::to_python(hl::call(queue_on, {in}, {out}, pick, options)));
}

struct Bias {
  std::size_t token;
  float amount;
};

// Returns a C++ function for Python's `hl.call`. It copies the scores, and adds a bias to one of
// them if Python has fed one.
nb::object make_add_bias() {
  auto add = [](const hl::Run& run) {
    auto scores = run.arg<float>(0);
    auto biased = run.out<float>(0);
    for (std::size_t i = 0; i < scores.size(); ++i) biased.at(i) = scores[i];
    if (const Bias* bias = run.values<Bias>()) biased.at(bias->token) += bias->amount;
  };
  auto read_feed = [](nb::handle keywords) {
    return Bias{nb::cast<std::size_t>(keywords["token"]), nb::cast<float>(keywords["amount"])};
  };
  return nb::steal(hl::python::to_python(add, read_feed));
}

NB_MODULE(_sampler, module) {
  nb::register_exception_translator(
      [](const std::exception_ptr& error, void*) { hl::python::translate_exception(error); });
  module.def("pick_token", &pick_token, "scores"_a, "token"_a, "stream"_a = nb::none(),
             "Writes the position of the highest score to `token`, and returns a `hostline.Task`.");
  module.attr("add_bias") = make_add_bias();
}
