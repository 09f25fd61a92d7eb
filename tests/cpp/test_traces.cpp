#include <fstream>
#include <iterator>

#include "harness.hpp"

static bool file_has(const std::string& path, const char* text) {
  std::ifstream file(path);
  return std::string(std::istreambuf_iterator<char>(file), {}).find(text) != std::string::npos;
}

TEST(a_profile_writes_calls_and_spans) {
  const std::string path = "trace.json";
  Latch gate;
  {
    hl::Profile profile(device, path);
    THROWS(hl::ValueError, "already", hl::Profile(device, path));
    {
      hl::TraceSpan span("decode");
      hl::CallOptions options;
      options.name = "sample";
      hl::call(stream, [gate] { gate.wait(); }, options);
    }
    THROWS(hl::TimeoutError, "still busy", profile.end(0.01));
    profile.flush();
    CHECK(file_has(path, "decode") && !file_has(path, "sample"));
    gate.open();
  }
  CHECK(file_has(path, "sample"));
  THROWS(hl::ValueError, "no such folder", hl::Profile(device, "no such folder/trace"));
}

TEST_ON("cpu", the_version_macros_agree) {
  static_assert(HOSTLINE_VERSION_MAJOR > 0 || HOSTLINE_VERSION_MINOR >= 2);
  CHECK(HOSTLINE_VERSION == std::to_string(HOSTLINE_VERSION_MAJOR) + '.' +
                                std::to_string(HOSTLINE_VERSION_MINOR) + '.' +
                                std::to_string(HOSTLINE_VERSION_PATCH));
}
