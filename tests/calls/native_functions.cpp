// The functions that test_native.py gives to hostline.Native.
#include <stdexcept>
#include <thread>

#include "hostline/native.h"

namespace {

HostlineCompletion* waiting;
const DLTensor* waiting_args;
DLTensor* waiting_outs;

void add_one(const DLTensor* args, DLTensor* outs) {
  for (int64_t index = 0; index < args[0].shape[0]; ++index) {
    static_cast<float*>(outs[0].data)[index] = static_cast<const float*>(args[0].data)[index] + 1;
  }
}

}  // namespace

extern "C" {

int throw_error(void*, const DLTensor*, int32_t, DLTensor*, int32_t) {
  throw std::runtime_error("the grammar is stuck");
}

int throw_number(void*, const DLTensor*, int32_t, DLTensor*, int32_t) { throw 7; }

int add_one_on_a_thread(void*, const DLTensor* args, int32_t, DLTensor* outs, int32_t,
                        HostlineCompletion* done) {
  std::thread([=] {
    add_one(args, outs);
    done->finish(done, nullptr);
  }).detach();
  return 0;
}

int add_one_at_once(void*, const DLTensor* args, int32_t, DLTensor* outs, int32_t,
                    HostlineCompletion* done) {
  add_one(args, outs);
  done->finish(done, nullptr);
  return 0;
}

int refuse(void*, const DLTensor*, int32_t, DLTensor*, int32_t, HostlineCompletion*) { return 3; }

// Leaves the call for `finish_waiting`, and sets the int at `user_data`.
int leave_waiting(void* user_data, const DLTensor* args, int32_t, DLTensor* outs, int32_t,
                  HostlineCompletion* done) {
  waiting = done;
  waiting_args = args;
  waiting_outs = outs;
  __atomic_store_n(static_cast<int*>(user_data), 1, __ATOMIC_RELEASE);
  return 0;
}

void finish_waiting(const char* error) {
  add_one(waiting_args, waiting_outs);
  waiting->finish(waiting, error);
}
}
