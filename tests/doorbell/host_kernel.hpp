// The names that kernel.cuh expects, for a block of one thread that is an actor of scheduler.hpp.
#pragma once

#include "scheduler.hpp"

#define HOSTLINE_KERNEL(name, Params, threads) void name(const Params& params)
#define __device__
#define __shared__

constexpr struct {
  unsigned x;
} threadIdx{0}, blockDim{1};

inline void __syncthreads() {}
inline uint64_t now_ns() { return model::now(); }
inline void relax() { model::wait_for_change(true); }

// The kernel moves arrays in units of this type, which tells the scheduler of each access.
struct alignas(16) uint4 {
  uint64_t value;

  uint64_t read() const {
    model::step();
    model::note_data(this, false);
    return value;
  }

  void write(uint64_t written) {
    model::step();
    model::note_data(this, true);
    value = written;
  }

  void operator=(const uint4& other) { write(other.read()); }
};

template <class Word>
Word load(const Word* word, model::Order order) {
  model::step();
  model::note_load(word, order);
  return *word;
}

inline void store(uint64_t* word, uint64_t value, model::Order order) {
  model::step();
  model::note_store(word, order);
  *word = value;
}

// Replaces the word by `change(word)`, and returns what it was.
template <class Word, class Change>
Word update(Word* word, model::Order order, Change change) {
  model::step();
  const Word old = *word;
  *word = change(old);
  *word == old ? model::note_load(word, order) : model::note_update(word, order);
  return old;
}

inline uint64_t add(unsigned long long* word, uint64_t value, model::Order order) {
  return update(word, order, [=](auto old) { return old + value; });
}

template <class Word>
Word raise_to(Word* word, Word value, model::Order order) {
  return update(word, order, [=](auto old) { return old < value ? value : old; });
}

inline uint64_t load_relaxed(const uint64_t* word) { return load(word, model::kRelaxed); }
inline uint64_t load_acquire(const uint64_t* word) { return load(word, model::kAcquire); }
inline void store_relaxed(uint64_t* word, uint64_t value) { store(word, value, model::kRelaxed); }
inline void store_release(uint64_t* word, uint64_t value) { store(word, value, model::kRelease); }
inline auto add_acquire(unsigned long long* word, uint64_t n) {
  return add(word, n, model::kAcquire);
}
inline void add_release(unsigned long long* word, uint64_t n) { add(word, n, model::kRelease); }
inline auto atomicAdd(unsigned long long* word, uint64_t n) {
  return add(word, n, model::kRelaxed);
}
inline void atomicMax(unsigned long long* word, unsigned long long value) {
  raise_to(word, value, model::kRelaxed);
}

template <class Word>
Word __ldcv(const Word* word) {
  return load(word, model::kRelaxed);
}
inline const uint4& __ldcv(const uint4* unit) { return *unit; }
