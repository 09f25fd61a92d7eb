// Where CUDA's documents leave the driver a choice, and what the stand-in makes of it.
#pragma once

#include "driver.hpp"

namespace standin {

// `FreeWaits` is for host memory. hostline relies on `DeviceFreeWaits`, which is turned off only to
// see the self-test notice.
enum class Choice { FreeWaits, MappingWaits, DeviceFreeWaits };

// Waits for the context's work, and meanwhile holds up other threads' calls.
void drain_exclusively(Context& context);

// Does so, or returns at once, by the setting. Notes in the journal when that mattered.
void perhaps_drain(Choice choice, Context& context);

// Each call begins with this. It waits for `drain_exclusively`, and throws once exit has begun. It
// notes in the journal if hostline would have waited here with the GIL.
void admit(std::string_view function);

}  // namespace standin
