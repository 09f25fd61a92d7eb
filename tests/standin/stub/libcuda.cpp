// Imitates the stub libcuda.so of the CUDA toolkit, which is meant only for linking. It has the
// real driver's SONAME, so once it is loaded, it is what every library gets for libcuda.so.1.
#define STUB(function) \
  extern "C" __attribute__((visibility("default"))) int function() { return 34; }

STUB(cuInit)
STUB(cuDriverGetVersion)
STUB(cuDeviceGetCount)
STUB(cuCtxGetCurrent)
