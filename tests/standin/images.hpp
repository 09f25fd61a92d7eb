// Which compiled images a driver of the stated version can load.
#pragma once

namespace standin {

// Throws what a real driver returns for PTX, or for a fatbin, that is too new for it.
void require_loadable(const void* image);

}  // namespace standin
