#include "scheduler.hpp"

#include "clock.hpp"

namespace standin {
namespace {

auto& ready = *new std::deque<OpPtr>;
auto& work_arrived = *new std::condition_variable;
size_t free_workers;  // Those that will look at `ready` before they run anything.

void work_loop();

// Any op may wait for any other, so each ready op gets a thread.
void make_ready(OpPtr op) {
  ready.push_back(std::move(op));
  if (ready.size() > free_workers) {
    ++free_workers;
    spawn(work_loop);
  }
}

void finish(OpPtr first) {
  std::vector<OpPtr> finished{std::move(first)};
  while (!finished.empty()) {
    OpPtr op = std::move(finished.back());
    finished.pop_back();
    op->done = true;
    op->finished_ns = device_time_ns();
    op->context->unfinished.erase(op->id);
    if (op->on_finish) op->on_finish();
    op->on_finish = nullptr;
    op->work = nullptr;
    for (OpPtr& next : op->successors) {
      if (--next->waiting_for > 0) continue;
      next->work ? make_ready(next) : finished.push_back(next);
    }
    op->successors.clear();
  }
  wake_waiters();
}

void work_loop() {
  std::unique_lock held(driver_lock);
  while (work_arrived.wait_for(held, std::chrono::seconds(1), [] { return !ready.empty(); })) {
    OpPtr op = std::move(ready.front());
    ready.pop_front();
    --free_workers;
    if (!ready.empty()) work_arrived.notify_one();
    Context& context = *op->context;
    if (context.sticky_error == CUDA_SUCCESS) {
      held.unlock();
      CUresult result = op->work(context);
      held.lock();
      if (context.sticky_error == CUDA_SUCCESS) context.sticky_error = result;
    }
    ++free_workers;
    finish(std::move(op));
  }
  --free_workers;
}

}  // namespace

OpPtr submit(Context& context, const std::vector<OpPtr>& after, Work work,
             std::function<void()> on_finish) {
  auto op = std::make_shared<Op>(Op{&context, std::move(work), std::move(on_finish)});
  context.unfinished.emplace(op->id, op);
  for (const OpPtr& earlier : after) {
    if (!earlier || earlier->done) continue;
    earlier->successors.push_back(op);
    ++op->waiting_for;
  }
  if (op->waiting_for == 0) {
    op->work ? make_ready(op) : finish(op);
    if (!ready.empty()) work_arrived.notify_one();
  }
  return op;
}

void wait_for(OpPtr op) {
  if (!op) return;
  wait_until([&] { return op->done || op->context->sticky_error != CUDA_SUCCESS; });
  require_alive(*op->context);
}

void drain(Context& context) {
  uint64_t now = next_id();
  wait_until([&] {
    return context.unfinished.empty() || context.unfinished.begin()->first > now ||
           context.sticky_error != CUDA_SUCCESS;
  });
  require_alive(context);
}

}  // namespace standin
