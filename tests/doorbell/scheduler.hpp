// Runs a few actors (streams and the host) one step at a time, in a seeded random order, and tracks
// which of their memory accesses are ordered by releases and acquires.
#pragma once

#include <cstdint>

namespace model {

constexpr int kHost = 0, kMaxActors = 5;
// The time limit of a kernel's wait, on the actors' clocks.
constexpr uint64_t kLimitNs = 1000;

enum Order { kRelaxed = 0, kAcquire = 1, kRelease = 2 };

struct Schedule {
  uint64_t seed;
  int timeouts;      // How many of the kernels' waits may run out.
  uint64_t wait_ns;  // What each turn of a waiting loop adds to its actor's clock.
};

// Runs `body(0)` to `body(count - 1)` to their ends. It fails if they all wait for each other.
void run_actors(const Schedule& schedule, int count, void (*body)(int actor));

// Ends the program with status 1 unless `condition` holds.
void check(bool condition, const char* complaint);

// The rest is for the actors.
unsigned random_below(unsigned bound);
uint64_t now();
// Lets other actors run, or not. Each access to a shared word starts with this.
void step();
// Waits until another actor has written a word or ended, or with `has_limit` until a time-out.
void wait_for_change(bool has_limit);

void note_load(const void* word, Order order);
void note_store(const void* word, Order order);
// A read-modify-write, which unlike a store passes on the word's earlier releases.
void note_update(const void* word, Order order);
// An access to staged data. It fails if it races with an earlier one.
void note_data(const void* data, bool writes);
// From now on, the host's accesses to data need not be ordered with the GPU's.
void excuse_host();

}  // namespace model
