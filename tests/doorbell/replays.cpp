// Runs the doorbell kernel's own source for three replays of one call that overlap, and for a
// fourth after them, in many orders and with waits that run out. The argument is how many orders.
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "doorbell.cu"

namespace {

using model::check;

constexpr int kOverlapped = 3, kReplays = 4;
constexpr uint64_t kUntouched = 1, kOnError = 2;
// In a list of launches, this stands for the stream's wait at the gate.
constexpr uint32_t kWaitAtGate = ~0u;

// The launches of one run, as launches.rs queues them. Zeros follow the last.
struct Kind {
  const char* name;
  uint32_t launches[4];
};

constexpr uint32_t kFirst = kBegin | kSend, kLast = kAwaitAnswer | kEnd;
constexpr Kind kKinds[] = {
    {"plain", {kFirst | kLast}},
    {"with copies", {kBegin, kSend | kAwaitAnswer, kEnd}},
    {"join=False", {kFirst | kAwaitSnapshot, kJoin | kLast}},
    {"notify", {kFirst | kAwaitStaging | kEnd}},
    {"spin=False", {kFirst | kGated, kWaitAtGate, kLast | kGated}},
    {"spin=False, join=False",
     {kFirst | kAwaitSnapshot | kGated, kJoin | kGated, kWaitAtGate, kLast | kGated}},
};

struct Staging {
  Mailbox mailbox;
  uint4 argument, result, on_error;
};

// All that one order of the actors works on.
struct World {
  Board board;
  Serials serials;
  State state;
  Staging staging;
  // A real graph has one of each. One for each replay shows whose result a replay gets.
  uint4 arguments[kReplays], outputs[kReplays];
  uint8_t flags[kReplays];
  unsigned long long ended;  // How many replays have ended.
  uint64_t rings, last_number;
  uint64_t arguments_seen;  // The sum of those that the host has read.
} world;

const Kind* kind;
model::Schedule schedule;

bool has_phase(uint32_t phase) {
  for (uint32_t phases : kind->launches) {
    if (phases != kWaitAtGate && phases & phase) return true;
  }
  return false;
}

uint64_t argument_of(int replay) { return 16 << replay; }

void launch(int replay, uint32_t phases) {
  DoorbellParams params{.phases = phases | kReplayed,
                        .key = 7,
                        .state = &world.state,
                        .serials = &world.serials,
                        .board = &world.board,
                        .mailbox = &world.staging.mailbox,
                        .flag = &world.flags[replay],
                        .limit_ns = model::kLimitNs,
                        .flag_bytes = 1,
                        .has_one_limit = schedule.wait_ns > 0,
                        .arg_units = 1,
                        .all_units = 2};
  const auto bytes = [](uint4& unit) { return reinterpret_cast<uint8_t*>(&unit); };
  params.segments[0] = {bytes(world.arguments[replay]), 16, offsetof(Staging, argument), 0, 16, 1};
  params.segments[1] = {bytes(world.outputs[replay]), 16, offsetof(Staging, result),
                        offsetof(Staging, on_error),  16, 2};
  model::step();
  const uint64_t start = model::now();
  phases == (kFirst | kLast) ? hostline_doorbell_replay(params) : hostline_doorbell(params);
  check(!params.has_one_limit || model::now() - start < model::kLimitNs + schedule.wait_ns,
        "a launch's waits added up past its one limit");
}

void run_replay(int replay) {
  while (replay >= kOverlapped && load(&world.ended, model::kAcquire) < kOverlapped) {
    model::wait_for_change(false);
  }
  for (uint32_t phases : kind->launches) {
    if (phases == kWaitAtGate) {
      while (load_relaxed(&world.staging.mailbox.gate) != 0) model::wait_for_change(false);
    } else if (phases != 0) {
      launch(replay, phases);
    }
  }
  add_release(&world.ended, 1);
}

void reply(uint64_t number, Status status) {
  raise_to(&world.staging.mailbox.reply, number * 4 + status, model::kRelease);
  if (status != kSnapshotTaken) store_release(&world.staging.mailbox.gate, 0);
}

// The host's side, as on_gpu.rs has it. Like a call with host outputs, one with a join is answered
// only there.
void run_host() {
  for (uint64_t argument = 0;;) {
    const bool is_over = load(&world.ended, model::kRelaxed) == kReplays;
    const uint64_t serial = world.board.taken,
                   word = load_acquire(&world.board.slots[serial % kSlots]);
    if (word % (1 << 15) != serial + 1) {
      if (is_over) return;
      model::wait_for_change(false);
      continue;
    }
    const uint64_t number = word >> 16 & 0xffff;
    const bool is_joining = word >> 15 & kJoining;
    if (!is_joining) {
      check(number > world.last_number, "the runs' numbers did not rise");
      world.last_number = number, ++world.rings;
      world.arguments_seen += argument = world.staging.argument.read();
    }
    if (has_phase(kJoin) && !is_joining) {
      reply(number, kSnapshotTaken);
    } else {
      if (has_phase(kAwaitAnswer)) world.staging.result.write(argument + 1);
      reply(world.last_number, kSucceeded);
    }
    store_release(&world.board.taken, serial + 1);
  }
}

void check_outcome(bool may_lose) {
  const Mailbox& mailbox = world.staging.mailbox;
  const bool was_told_of_a_loss = mailbox.lost != 0 && world.board.trouble != 0;
  check(may_lose || !was_told_of_a_loss, "a run was lost though no wait ran out");
  check(world.rings + mailbox.skipped + mailbox.lost_unrung == kReplays, "a run was not counted");
  check(world.state.turn == kReplays * kArrival, "a run kept its turn");
  uint64_t sent = 0;
  for (int replay = 0; replay < kReplays; ++replay) {
    const bool has_result = world.flags[replay] && has_phase(kAwaitAnswer);
    const uint64_t found = world.outputs[replay].value;
    check(found == (has_result ? argument_of(replay) + 1 : kUntouched) ||
              (found == kOnError && was_told_of_a_loss),
          "a replay got a wrong result, or failed in silence");
    sent += world.flags[replay] * argument_of(replay);
  }
  check(was_told_of_a_loss || world.arguments_seen == sent, "the host read wrong arguments");
}

void try_order(uint64_t seed) {
  // Every fifth order has slow waits and one limit for each launch, as under a display's watchdog.
  schedule = {seed, static_cast<int>(seed % 5 % 4), seed % 5 == 4 ? model::kLimitNs * 3 / 5 : 0};
  memset(static_cast<void*>(&world), 0, sizeof world);
  // The board wraps round, and the GPU's copy of `taken` is stale enough to need a new reading.
  world.board.taken = world.serials.next = kSlots - 2;
  world.staging.on_error.value = kOnError;
  for (int replay = 0; replay < kReplays; ++replay) {
    world.arguments[replay].value = argument_of(replay);
    world.outputs[replay].value = kUntouched;
    world.flags[replay] = seed / 5 % 8 != static_cast<uint64_t>(replay);
  }
  static bool may_lose;
  may_lose = schedule.timeouts > 0 || schedule.wait_ns > 0;
  model::run_actors(schedule, 1 + kReplays, [](int actor) {
    // The host may still be reading or writing for a run that the GPU has given up on.
    if (may_lose) model::excuse_host();
    actor == model::kHost ? run_host() : run_replay(actor - 1);
  });
  check_outcome(may_lose);
}

}  // namespace

int main(int, char** arguments) {
  for (const Kind& each : kKinds) {
    kind = &each;
    printf("%s\n", kind->name);
    for (int seed = 0; seed < atoi(arguments[1]); ++seed) try_order(seed);
  }
}
