/* The C functions that hostline.Native runs. This header is plain C, and there is nothing to link.
 */
#ifndef HOSTLINE_NATIVE_H_
#define HOSTLINE_NATIVE_H_

#include <stdint.h>

/* DLTensor comes from the program's own dlpack.h if it has one, so that only one version is seen.
 */
#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif
#ifndef DLPACK_DLPACK_H_
#include "hostline/third_party/dlpack.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Reads `args`, writes `outs` and returns 0. Any other result fails the call, and so does a C++
 * exception. Every tensor is in host memory, dense and in C order, and is valid until the function
 * returns. The outputs start as zeros. */
typedef int (*HostlineFunction)(void* user_data, const DLTensor* args, int32_t n_args,
                                DLTensor* outs, int32_t n_outs);

/* Stands for a call that finishes later. hostline owns it, and keeps more fields after this one. */
typedef struct HostlineCompletion {
  /* Ends the call: with success if `error` is null, and else with that message, which is copied.
   * Any thread may call it, exactly once. `done` and the tensors are invalid afterwards. It is safe
   * to call after the call has timed out, and then only frees them. */
  void (*finish)(struct HostlineCompletion* done, const char* error);
} HostlineCompletion;

/* For hostline.Native(fn, deferred=True). If it returns 0, the tensors stay valid, and the call
 * goes on until `done->finish` is called. If it returns anything else or throws, the call fails and
 * `done` must not be used. */
typedef int (*HostlineDeferredFunction)(void* user_data, const DLTensor* args, int32_t n_args,
                                        DLTensor* outs, int32_t n_outs, HostlineCompletion* done);

#ifdef __cplusplus
}
#endif

#endif /* HOSTLINE_NATIVE_H_ */
