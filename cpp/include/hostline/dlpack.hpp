// DLPack's types. The program's own dlpack.h is preferred, so that the compiler sees one version.
#pragma once

#ifndef DLPACK_DLPACK_H_
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#else
#include "hostline/third_party/dlpack.h"
#endif
#endif

// Headers older than DLPack 1.0 lack it.
struct DLManagedTensorVersioned;
