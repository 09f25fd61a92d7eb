// Does without cuda.h, whose signatures and macros would clash with these definitions.
#include "entry_points.hpp"

#include <cstring>

#define ENTRY_POINT(name, since, symbol)                                 \
  extern "C" __attribute__((weak, visibility("default"))) int symbol() { \
    return standin::not_modelled(#symbol);                               \
  }
#include "entry_points.inc"
#undef ENTRY_POINT

void* standin::find_entry_point(const char* name, int version) {
  static const struct {
    const char* name;
    int since;
    int (*function)();
  } oldest_first[] = {
#define ENTRY_POINT(name, since, symbol) {#name, since, symbol},
#include "entry_points.inc"
  };
  void* found = nullptr;
  for (auto& entry : oldest_first) {
    if (entry.since > version || strcmp(entry.name, name) != 0) continue;
    found = reinterpret_cast<void*>(entry.function);
  }
  return found;
}
