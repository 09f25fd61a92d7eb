// Every call of the driver API exists, so that any program links. Those that no other file defines
// fail, and are recorded as violations.
#pragma once

namespace standin {

// The newest version of a call that CUDA `version` has, or null.
void* find_entry_point(const char* name, int version);

int not_modelled(const char* function);

}  // namespace standin
