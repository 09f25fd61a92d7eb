#include "strictness.hpp"

#include <dlfcn.h>
#include <execinfo.h>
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
                          setting("STANDIN_MAPPING_WAITS", 1) != 0,
                          setting("STANDIN_DEVICE_FREE_WAITS", 1) != 0};
  return chosen[int(choice)];
}

// These read or change only the calling thread's own state.
bool is_thread_local(std::string_view function) {
  return function == "cuCtxGetCurrent" || function == "cuCtxSetCurrent" ||
         function == "cuCtxPushCurrent" || function == "cuCtxPopCurrent" ||
         function == "cuCtxGetDevice" || function == "cuThreadExchangeStreamCaptureMode";
}

// Looking an address up is slow in a large library.
const std::string& file_of(void* address) {
  static auto& files = *new std::map<void*, std::string>;
  auto [entry, is_new] = files.try_emplace(address);
  if (Dl_info info; is_new && dladdr(address, &info)) entry->second = info.dli_fname;
  return entry->second;
}

// A call that is held up would then keep the GIL from the function that ends the wait.
bool is_hostline_with_gil() {
  static auto has_gil = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
  if (!has_gil || !has_gil()) return false;
  void* frames[8];
  void** end = frames + backtrace(frames, std::size(frames));
  auto is_outside = [&](void* frame) { return file_of(frame) != file_of(frames[0]); };
  void** caller = std::find_if(frames, end, is_outside);
  return caller != end && file_of(*caller).find("/libhostline.so") != std::string::npos;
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
  if (choice != Choice::DeviceFreeWaits) write_to_journal("choice");
  if (is_chosen(choice)) drain_exclusively(context);
}

void admit(std::string_view function) {
  watch_for_exit();
  if (!is_thread_local(function)) {
    if (is_hostline_with_gil()) write_to_journal("gil " + std::string(function));
    wait_until([] { return exclusive_waits == 0; });
  }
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
