// CUDA 13.2's host function, which says how the driver's thread waits for it.
#include "streams.hpp"

using namespace standin;

// How the driver's thread waits for its next function changes only how soon that runs.
EXPORT CUresult cuLaunchHostFunc_v2(CUstream stream, CUhostFn function, void* user_data,
                                    unsigned sync_mode) {
  CUresult checked = api(__func__, [&] {
    require(setting("STANDIN_DRIVER_VERSION", 13000) >= 13020, CUDA_ERROR_NOT_SUPPORTED);
    require(sync_mode <= 1);
  });
  return checked == CUDA_SUCCESS ? cuLaunchHostFunc(stream, function, user_data) : checked;
}
