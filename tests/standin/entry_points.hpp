// Every call of the driver API exists, so that any program links. Those that no other file defines
// fail, and are recorded as violations.
#pragma once

namespace standin {

// The newest version of a call that CUDA `version` has, or null.
void* find_entry_point(const char* name, int version);

// Keeps `dlsym` from finding the calls that CUDA `version` does not have. Libraries that were
// linked against the stand-in, such as its CUDA runtime, still reach them.
void hide_entry_points_after(int version);

int not_modelled(const char* function);

}  // namespace standin
