#include "strictness.hpp"

#include <unistd.h>

#include "scheduler.hpp"

namespace standin {
namespace {

int exclusive_waits;
std::atomic<bool> exit_has_begun;

struct ExitWatch {
  ~ExitWatch() { exit_has_begun = true; }
};

// `exit` destroys its own thread's objects before it runs any handler. The static one is for an
// exit from another thread.
void watch_for_exit() {
  static ExitWatch among_handlers;
  thread_local bool is_main = gettid() == getpid();
  if (is_main) {
    thread_local ExitWatch before_handlers;
  }
}

const bool watching_since_load = (watch_for_exit(), true);

bool& is_chosen(Choice choice) {
  static bool chosen[] = {setting("STANDIN_FREE_WAITS", 1) != 0,
                          setting("STANDIN_MAPPING_WAITS", 1) != 0};
  return chosen[int(choice)];
}

// These read or change only the calling thread's own state.
bool is_thread_local(std::string_view function) {
  return function == "cuCtxGetCurrent" || function == "cuCtxSetCurrent" ||
         function == "cuCtxPushCurrent" || function == "cuCtxPopCurrent" ||
         function == "cuCtxGetDevice" || function == "cuThreadExchangeStreamCaptureMode";
}

}  // namespace

void drain_exclusively(Context& context) {
  ++exclusive_waits;
  std::shared_ptr<void> on_return(nullptr, [](void*) {
    --exclusive_waits;
    wake_waiters();
  });
  drain(context);
}

void perhaps_drain(Choice choice, Context& context) {
  if (context.unfinished.empty()) return;
  write_to_journal("choice");
  if (is_chosen(choice)) drain_exclusively(context);
}

void admit(std::string_view function) {
  watch_for_exit();
  if (!is_thread_local(function)) wait_until([] { return exclusive_waits == 0; });
  if (exit_has_begun) {
    report("called after exit had begun");
    throw CUDA_ERROR_DEINITIALIZED;
  }
}

// Returns the value before.
EXPORT bool standin_choose(Choice choice, bool value) {
  std::lock_guard guard(driver_lock);
  std::swap(is_chosen(choice), value);
  return value;
}

}  // namespace standin
