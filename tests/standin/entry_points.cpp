// Does without cuda.h, whose signatures and macros would clash with these definitions.
#include "entry_points.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#define ENTRY_POINT(name, since, symbol)                                 \
  extern "C" __attribute__((weak, visibility("default"))) int symbol() { \
    return standin::not_modelled(#symbol);                               \
  }
#include "entry_points.inc"
#undef ENTRY_POINT

namespace {

const struct {
  const char* name;
  int since;
  int (*function)();
} oldest_first[] = {
#define ENTRY_POINT(name, since, symbol) {#name, since, symbol},
#include "entry_points.inc"
};

// The address of one of this library's tables, which the dynamic loader has already relocated.
template <class Entry>
Entry* dynamic_table(ElfW(Sxword) tag) {
  ElfW(Dyn)* entry = _DYNAMIC;
  while (entry->d_tag != tag) ++entry;
  return reinterpret_cast<Entry*>(entry->d_un.d_ptr);
}

}  // namespace

// Every symbol has a version, by the linker's --default-symver. `dlsym` passes over a symbol whose
// version is marked as hidden, while a reference that names the version still binds to it.
void standin::hide_entry_points_after(int version) {
  constexpr ElfW(Half) kHidden = 0x8000;
  for (auto& entry : oldest_first) {
    Dl_info info;
    void* symbol;
    auto function = reinterpret_cast<void*>(entry.function);
    if (entry.since <= version || !dladdr1(function, &info, &symbol, RTLD_DL_SYMENT)) continue;
    size_t index = static_cast<ElfW(Sym)*>(symbol) - dynamic_table<ElfW(Sym)>(DT_SYMTAB);
    ElfW(Half)* mark = dynamic_table<ElfW(Half)>(DT_VERSYM) + index;
    auto page = reinterpret_cast<uintptr_t>(mark) / getpagesize() * getpagesize();
    // Some linkers put code on the same page.
    mprotect(reinterpret_cast<void*>(page), 1, PROT_READ | PROT_WRITE | PROT_EXEC);
    *mark |= kHidden;
  }
}

void* standin::find_entry_point(const char* name, int version) {
  void* found = nullptr;
  for (auto& entry : oldest_first) {
    if (entry.since > version || strcmp(entry.name, name) != 0) continue;
    found = reinterpret_cast<void*>(entry.function);
  }
  return found;
}
