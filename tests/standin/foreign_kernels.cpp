#include "foreign_kernels.hpp"

#include <dlfcn.h>

#include "clock.hpp"
#include "memory.hpp"

namespace standin {
namespace {

auto& skipped = *new std::map<std::string, int64_t>;
thread_local bool counts_skips = true;
int python_kernels_running;
bool python_has_ended;

struct Range {
  uintptr_t address;
  size_t size;
};

void count_skip(const std::string& name) {
  if (!write_to_journal("skipped " + name)) ++skipped[name];
}

[[gnu::destructor]] void print_skips() {
  if (forked_after_init) return;
  std::lock_guard guard(driver_lock);
  for (auto& [name, count] : skipped) {
    fprintf(stderr, "stand-in libcuda: skipped %ld of %s\n", count, name.c_str());
  }
}

template <class Signature>
Signature* from_python(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

CUresult run_python_kernel(bool (*function)(size_t), size_t key) {
  std::unique_lock held(driver_lock);
  if (python_has_ended) return CUDA_SUCCESS;
  ++python_kernels_running;
  wake_waiters();
  held.unlock();
  bool succeeded = function(key);
  held.lock();
  --python_kernels_running;
  wake_waiters();
  return succeeded ? CUDA_SUCCESS : CUDA_ERROR_ASSERT;
}

}  // namespace

void skip_kernel(const std::string& name, const StreamPtr& stream) {
  bool counts_replays = counts_skips && stream->capture;
  if (counts_skips && !stream->capture) count_skip(name);
  end_launch(enqueue(stream, [name, counts_replays](Context&) {
    std::lock_guard guard(driver_lock);
    if (counts_replays) count_skip(name);
    return CUDA_SUCCESS;
  }));
}

bool lend_gil(std::unique_lock<std::mutex>& held, std::condition_variable& progress,
              const std::function<bool()>& done) {
  if (python_kernels_running == 0 || !from_python<int()>("PyGILState_Check")()) return false;
  void* thread_state = from_python<void*()>("PyEval_SaveThread")();
  progress.wait(held, [&] { return python_kernels_running == 0 || done(); });
  held.unlock();
  from_python<void(void*)>("PyEval_RestoreThread")(thread_state);
  held.lock();
  return true;
}

EXPORT CUresult standin_skip_kernel(const char* name, CUstream stream) {
  return api("cuLaunchKernel", [&] { skip_kernel(name, use_stream(stream)); });
}

// Off for the launches of a kernel whose work this thread is about to queue in Python.
EXPORT void standin_count_skips(bool counts) { counts_skips = counts; }

EXPORT CUresult standin_launch_sleep(uint64_t cycles, CUstream stream) {
  return api("cuLaunchKernel", [&] {
    end_launch(enqueue(use_stream(stream), [ns = cycles * 1000000 / kDefaultClockKhz](Context&) {
      if (!advance_virtual_time(ns)) std::this_thread::sleep_for(std::chrono::nanoseconds(ns));
      return CUDA_SUCCESS;
    }));
  });
}

// Queues `function(key)` as a kernel that uses the ranges. If it returns false, an assertion
// failed.
//
// The work of a kernel that was just skipped never waits for room in the launch queue. So it is the
// framework's own launcher that blocks on a full queue, with the GIL if it holds that.
EXPORT CUresult standin_launch_python(const char* name, bool (*function)(size_t), size_t key,
                                      const Range* first, size_t count, CUstream stream) {
  return api("cuLaunchKernel", [&] {
    std::vector<Range> ranges(first, first + count);
    Work work = [=, name = std::string(name)](Context& context) {
      Access access(context, Access::By::Kernel, name);
      for (auto [address, size] : ranges) {
        if (!access.open(address, size, false)) return CUDA_ERROR_ILLEGAL_ADDRESS;
      }
      return run_python_kernel(function, key);
    };
    StreamPtr target = use_stream(stream);
    bool has_room = !counts_skips && !target->capture;
    end_launch(has_room ? append(target, predecessors(*target), work) : enqueue(target, work));
  });
}

// For the interpreter's exit: waits for the Python kernels that are running, and skips later ones.
EXPORT void standin_end_python() {
  std::lock_guard guard(driver_lock);
  python_has_ended = true;
  wait_until([] { return python_kernels_running == 0; });
}

}  // namespace standin
