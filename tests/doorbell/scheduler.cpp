#include "scheduler.hpp"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <vector>

namespace model {
namespace {

// A vector clock: for each actor, how many of its accesses are known to have happened.
using Clock = std::array<uint64_t, kMaxActors>;

enum class State { Ready, Waiting, WaitingWithLimit, Done };

struct Actor {
  ucontext_t context;
  State state;
  Clock known;
  uint64_t time_ns;
  bool has_missed_a_change;  // Whether a word was written since it last began to wait.
};

// Each actor's latest read and write of one piece of data.
struct Accesses {
  Clock reads, writes;
};

std::array<Actor, kMaxActors> actors;
char stacks[kMaxActors][1 << 16];
ucontext_t scheduler;
int current;
void (*actor_body)(int);
Schedule schedule;
std::mt19937_64 generator;
unsigned steps_between_switches;
bool is_host_excused;
std::map<const void*, Clock> released;
std::map<const void*, Accesses> accesses;

void join(Clock& into, const Clock& other) {
  std::ranges::transform(into, other, into.begin(), std::ranges::max);
}

void wake_others() {
  for (Actor& actor : actors) {
    if (&actor == &actors[current] || actor.state == State::Done) continue;
    actor.state = State::Ready;
    actor.has_missed_a_change = true;
  }
}

void switch_out() { swapcontext(&actors[current].context, &scheduler); }

void start_actor() {
  actor_body(current);
  actors[current].state = State::Done;
  wake_others();
}

std::vector<int> actors_in(State state) {
  std::vector<int> found;
  for (int index = 0; index < kMaxActors; ++index) {
    if (actors[index].state == state) found.push_back(index);
  }
  return found;
}

int any_of(const std::vector<int>& indices) { return indices[random_below(indices.size())]; }

}  // namespace

void run_actors(const Schedule& chosen, int count, void (*body)(int)) {
  schedule = chosen, actor_body = body, is_host_excused = false;
  generator.seed(schedule.seed);
  // Some faults need many switches, and others a long stretch with none.
  steps_between_switches = 1 << random_below(5);
  released.clear();
  accesses.clear();
  for (int index = 0; index < kMaxActors; ++index) {
    Actor& actor = actors[index] = {.state = index < count ? State::Ready : State::Done};
    actor.time_ns = 1;
    getcontext(&actor.context);
    actor.context.uc_stack = {.ss_sp = stacks[index], .ss_size = sizeof stacks[index]};
    actor.context.uc_link = &scheduler;
    makecontext(&actor.context, start_actor, 0);
  }
  while (actors_in(State::Done).size() < kMaxActors) {
    const auto ready = actors_in(State::Ready), timed = actors_in(State::WaitingWithLimit);
    check(!ready.empty(), "a stream waits for something that will never come");
    if (schedule.timeouts > 0 && !timed.empty() && random_below(4) == 0) {
      --schedule.timeouts;
      current = any_of(timed);
      actors[current].state = State::Ready;
      actors[current].time_ns += kLimitNs;
    } else {
      current = any_of(ready);
    }
    swapcontext(&scheduler, &actors[current].context);
  }
}

void check(bool condition, const char* complaint) {
  if (condition) return;
  printf("seed %llu: %s\n", static_cast<unsigned long long>(schedule.seed), complaint);
  exit(1);
}

unsigned random_below(unsigned bound) { return generator() % bound; }

uint64_t now() { return actors[current].time_ns; }

void step() {
  if (random_below(steps_between_switches) == 0) switch_out();
}

void wait_for_change(bool has_limit) {
  Actor& actor = actors[current];
  if (!actor.has_missed_a_change) {
    actor.state = has_limit ? State::WaitingWithLimit : State::Waiting;
    switch_out();
  }
  actor.has_missed_a_change = false;
  if (has_limit) actor.time_ns += schedule.wait_ns;
}

void note_load(const void* word, Order order) {
  if (order == kAcquire) join(actors[current].known, released[word]);
}

void note_store(const void* word, Order order) {
  released[word] = order == kRelease ? actors[current].known : Clock{};
  wake_others();
}

void note_update(const void* word, Order order) {
  note_load(word, order);
  if (order == kRelease) join(released[word], actors[current].known);
  wake_others();
}

void note_data(const void* data, bool writes) {
  Clock& known = actors[current].known;
  Accesses& earlier = accesses[data];
  for (int other = 0; other < kMaxActors; ++other) {
    if (is_host_excused && (other == kHost || current == kHost)) continue;
    const uint64_t conflict = std::max(earlier.writes[other], writes ? earlier.reads[other] : 0);
    check(known[other] >= conflict, "two accesses to the staging race");
  }
  (writes ? earlier.writes : earlier.reads)[current] = ++known[current];
}

void excuse_host() { is_host_excused = true; }

}  // namespace model
