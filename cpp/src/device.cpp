#include "hostline/device.hpp"

#include "glue.hpp"
#include "hostline/bridge/device.rs.h"

namespace hostline {

using namespace detail;

Device::Device() : Handle(made(bridge::default_device)) {}

Device::Device(std::string_view uri)
    : Handle(made([&] { return bridge::open_device(text(uri)); })) {}

Device Device::cpu() { return Device("cpu"); }
std::string Device::uri() const { return to_std(raw().uri()); }
std::string Device::name() const { return to_std(raw().name()); }
bool Device::is_cuda() const { return raw().is_cuda(); }
int Device::index() const { return static_cast<int>(raw().index()); }
Stream Device::stream() const { return Stream(share(raw().stream())); }
bool Device::operator==(const Device& other) const { return raw().id() == other.raw().id(); }

Stream Device::create_stream() const {
  return Stream(made([&] { return raw().create_stream(); }));
}

void Device::synchronize(Seconds timeout) const {
  checked([&] { raw().synchronize(timeout.count); });
}

void Device::trim() const {
  checked([&] { raw().trim(); });
}

MemoryStatistics Device::statistics() const {
  const auto [host, device] = raw().statistics();
  return {{host.peak, host.allocated, host.freed}, {device.peak, device.allocated, device.freed}};
}

Stream::Stream(CUstream_st* handle)
    : Handle(made([&] { return bridge::wrap_stream(reinterpret_cast<std::size_t>(handle)); })) {}

Device Stream::device() const { return Device(share(raw().device())); }
bool Stream::operator==(const Stream& other) const { return raw().id() == other.raw().id(); }

CUstream_st* Stream::handle() const {
  return reinterpret_cast<CUstream_st*>(checked([&] { return raw().handle(); }));
}

bool Stream::is_capturing() const {
  return checked([&] { return raw().is_capturing(); });
}

bool Stream::query() const {
  return checked([&] { return raw().query(); });
}

void Stream::synchronize(Seconds timeout) const {
  checked([&] { raw().synchronize(timeout.count); });
}

}  // namespace hostline
