// The checks on entry, and the controls that inject errors and read counts.
#include "driver.hpp"

#include <pthread.h>
#include <signal.h>

#include <fstream>

#include "entry_points.hpp"
#include "foreign_kernels.hpp"
#include "strictness.hpp"

namespace standin {
namespace {

struct Injection {
  int64_t calls_to_spare;
  int64_t failures_left;
  CUresult error;
};

auto& progress = *new std::condition_variable;
auto& gauges = *new std::map<std::string, int64_t>;
auto& call_counts = *new std::map<std::string, int64_t, std::less<>>;
auto& injections = *new std::map<std::string, Injection, std::less<>>;
auto& violations = *new std::string;
const auto& journal = *new std::string(getenv("STANDIN_JOURNAL") ?: "");
thread_local std::string_view current_function;

const bool has_hidden_newer_calls = (hide_entry_points_after(driver_version()), true);

void inject_error(std::string_view function) {
  auto found = injections.find(function);
  if (found == injections.end() || found->second.calls_to_spare-- > 0) return;
  CUresult error = found->second.error;
  if (--found->second.failures_left == 0) injections.erase(found);
  throw error;
}

}  // namespace

void enter(std::string_view function) {
  current_function = function = function.substr(0, function.find("_v"));
  ++call_counts[std::string(function)];
  if (inside_callback) {
    report(std::string(function) + " was called from " + inside_callback);
    throw CUDA_ERROR_NOT_PERMITTED;
  }
  if (!function.starts_with("standin_")) admit(function);
  inject_error(function);
  bool works_before_init = function == "cuInit" || function == "cuDriverGetVersion";
  require(works_before_init || !contexts.empty(), CUDA_ERROR_NOT_INITIALIZED);
}

void report(const std::string& violation) {
  std::string line = violation + "\n";
  if (!current_function.empty() && !inside_callback) {
    line = std::string(current_function) + ": " + line;
  }
  if (setting("STANDIN_LOG", 0)) fprintf(stderr, "stand-in libcuda: %s", line.c_str());
  if (violations.size() < 1 << 20) violations += line;
}

bool write_to_journal(const std::string& line) {
  if (journal.empty()) return false;
  std::ofstream(journal, std::ios::app) << line + "\n";
  return true;
}

void wait_until(const std::function<bool()>& done) {
  if (done()) return;
  std::unique_lock held(driver_lock, std::adopt_lock);
  ++gauge("blocked_calls");
  while (!done()) {
    if (!lend_gil(held, progress, done)) progress.wait(held);
  }
  --gauge("blocked_calls");
  held.release();
}

void wake_waiters() { progress.notify_all(); }

void spawn(std::function<void()> body) {
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([body = std::move(body)] {
    pthread_setname_np(pthread_self(), "standin");
    body();
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

int64_t setting(const char* variable, int64_t otherwise) {
  const char* text = getenv(variable);
  return text ? atoll(text) : otherwise;
}

uint64_t thread_id() {
  thread_local uint64_t id = next_id();
  return id;
}

int64_t& gauge(const std::string& name) { return gauges[name]; }

}  // namespace standin

using namespace standin;

CUresult cuGetErrorName(CUresult error, const char** name) {
  static constexpr std::pair<CUresult, const char*> names[] = {
#include "error_names.inc"
  };
  *name = nullptr;
  for (auto [code, text] : names) {
    if (code == error) *name = text;
  }
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_NOT_SUPPORTED;
  *function = find_entry_point(name, std::min(version, driver_version()));
  set_optional(status,
               *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  return CUDA_SUCCESS;
}

// NVIDIA's own libraries start with this. Its tables are not documented, so they find no device.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NO_DEVICE; }

// The stand-in writes no log.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle* handle) {
  set_optional(handle, nullptr);
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

int standin::not_modelled(const char* function) {
  return api(function, [] {
    report("the stand-in does not model this call");
    throw CUDA_ERROR_NOT_SUPPORTED;
  });
}

EXPORT void standin_fail(const char* function, int64_t nth, int64_t times, CUresult error) {
  std::lock_guard guard(driver_lock);
  injections[function] = {nth - 1, times, error};
}

EXPORT void standin_clear_failures() {
  std::lock_guard guard(driver_lock);
  injections.clear();
}

EXPORT int64_t standin_gauge(const char* name) {
  std::lock_guard guard(driver_lock);
  return gauge(name);
}

// The calls of one function, or of all if `function` is null.
EXPORT int64_t standin_calls(const char* function) {
  std::lock_guard guard(driver_lock);
  int64_t total = 0;
  for (auto& [name, count] : call_counts) {
    if (!function || name == function) total += count;
  }
  return total;
}

// The text stays valid until this thread asks again.
EXPORT const char* standin_take_violations() {
  thread_local std::string taken;
  std::lock_guard guard(driver_lock);
  taken = std::move(violations);
  violations.clear();
  return taken.c_str();
}
