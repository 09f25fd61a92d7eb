#include "hostline/trace.hpp"

#include "glue.hpp"
#include "hostline/bridge/span.rs.h"

namespace hostline {

TraceSpan::TraceSpan(std::string_view name)
    : span_(detail::share(bridge::begin_span(detail::text(name)))) {}

}  // namespace hostline
