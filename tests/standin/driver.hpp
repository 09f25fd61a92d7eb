// What every entry point shares: the lock, the checks on entry, contexts and handles.
//
// One lock guards all state. Entry points hold it throughout, except inside `wait_until`, and
// objects are destroyed under it. Global state is leaked on purpose, since work may still be
// running while the process exits.

// It is precompiled, and a compiler cache may supply another checkout's: `#pragma once` would fail.
#ifndef STANDIN_DRIVER_HPP
#define STANDIN_DRIVER_HPP

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

// For what cuda.h does not declare: older versions of a call, and the controls.
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace standin {

struct Op;
struct Stream;

// A device and its primary context, or a green context on that device.
struct Context {
  int device;
  int retained = 0;
  std::atomic<CUresult> sticky_error = CUDA_SUCCESS;
  uint32_t peers = 0;  // A bit for each other device that kernels here may reach.
  std::map<uint64_t, std::shared_ptr<Op>> unfinished;           // By id.
  std::map<uint64_t, std::shared_ptr<Stream>> default_streams;  // By thread id; 0 is legacy.
  std::vector<std::shared_ptr<Op>> since_legacy_op;  // What blocking streams have queued.
  std::vector<std::shared_ptr<Op>> hardware_queues;  // The last op of each.

  CUcontext handle() { return reinterpret_cast<CUcontext>(this); }
};

inline std::mutex driver_lock;
inline auto& contexts = *new std::deque<Context>;  // The primary ones, by device.
inline auto& green_contexts = *new std::deque<Context>;
inline std::atomic<bool> forked_after_init;

// Set on a thread while it runs a host function or a destructor, which must not call CUDA.
inline thread_local const char* inside_callback;

// Ends the entry point with `error` unless `condition` holds.
inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw error;
}

inline void require_alive(const Context& context) {
  require(context.sticky_error == CUDA_SUCCESS, context.sticky_error);
}

// Counts the call, and throws if it is not allowed now or a test has asked for it to fail.
void enter(std::string_view function);

// The frame of every entry point: `return api(__func__, [&] { ... });`.
template <class Body>
CUresult api(std::string_view function, Body body) {
  if (forked_after_init) return CUDA_ERROR_NOT_INITIALIZED;
  std::lock_guard guard(driver_lock);
  try {
    enter(function);
    body();
    return CUDA_SUCCESS;
  } catch (CUresult error) {
    return error;
  }
}

// Notes what a real driver would punish with a crash, or with no explanation.
void report(const std::string& violation);

// Adds a line to the file $STANDIN_JOURNAL, which a test shares with its child processes. Returns
// whether there is one.
bool write_to_journal(const std::string& line);

// Lets go of the lock until `done`, which is tried again after each `wake_waiters`.
void wait_until(const std::function<bool()>& done);
void wake_waiters();

// Starts a thread that takes no signals and is never joined.
void spawn(std::function<void()> body);

Context& current_context();
Context* current_context_if_any();
Context& context_of(CUdevice device);
Context& context_of(CUcontext handle);
int device_attribute(CUdevice_attribute attribute);
int64_t setting(const char* variable, int64_t otherwise);
uint64_t thread_id();

// The CUDA version that the stand-in claims to be, such as 12000 for 12.0.
inline int driver_version() { return setting("STANDIN_DRIVER_VERSION", 13000); }

inline uint64_t next_id() {
  static std::atomic<uint64_t> last;
  return ++last;
}

// The numbers that tests read by name, such as "streams" or "pinned_bytes".
int64_t& gauge(const std::string& name);

// Live objects of one kind. A handle is not used twice, so a stale one is always noticed.
template <class Handle, class Object>
class Table {
 public:
  explicit Table(const char* kind) : kind_(kind) {}

  Handle add(std::shared_ptr<Object> object, Handle handle = (Handle)(next_id() << 12)) {
    objects_[handle] = std::move(object);
    ++gauge(kind_);
    return handle;
  }

  std::shared_ptr<Object> get(Handle handle) const {
    auto found = objects_.find(handle);
    if (found != objects_.end()) return found->second;
    report(std::string("a handle is not one of the live ") + kind_);
    throw CUDA_ERROR_INVALID_HANDLE;
  }

  std::shared_ptr<Object> take(Handle handle) {
    auto object = get(handle);
    objects_.erase(handle);
    --gauge(kind_);
    return object;
  }

  const auto& all() const { return objects_; }

 private:
  const char* kind_;
  std::map<Handle, std::shared_ptr<Object>>& objects_ =
      *new std::map<Handle, std::shared_ptr<Object>>;
};

// Fills an output that the caller may have left null.
template <class T, class Value>
void set_optional(T* output, Value value) {
  if (output) *output = value;
}

}  // namespace standin

#endif
