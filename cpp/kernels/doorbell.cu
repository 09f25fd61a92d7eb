// The GPU's side of a call: send the arguments, ring the host, wait, and take the results.
// rust/runtime/src/backend/gpu/doorbell mirrors these types, and describes the protocol.
//
// A run makes two dependent trips to memory before it rings: one for its turn, its flag and the
// board's backlog, and one for its ticket and its arguments. Every wait ends at the call's limit.
#include "kernel.cuh"

namespace {

constexpr uint32_t kThreads = 1024;
constexpr uint32_t kSlots = 1024;
constexpr uint32_t kMaxSegments = 16;
constexpr uint64_t kArrival = 1 << 16;

enum Phase : uint32_t {
  kReplayed = 1 << 0,
  kBegin = 1 << 1,
  kAwaitStaging = 1 << 2,
  kSend = 1 << 3,
  kAwaitSnapshot = 1 << 4,
  kJoin = 1 << 5,
  kAwaitAnswer = 1 << 6,
  kEnd = 1 << 7,
};

// The low two bits of a reply, above which stands the run's number. Numbers start at 1.
enum Status : uint64_t { kSnapshotTaken, kSucceeded, kFailed, kNeverJoined };

enum Ring : uint64_t { kArrived, kJoining };

// What has become of a run. It is lost if the GPU stops waiting for something.
enum Verdict : uint32_t { kRuns, kSkipped, kRefused, kLost };

// Pinned, one for each GPU.
struct Board {
  uint64_t slots[kSlots];
  alignas(128) uint64_t taken;
  alignas(128) uint64_t trouble;
};

// Device memory, one for each GPU.
struct Tickets {
  unsigned long long next;
  unsigned long long taken;  // a copy of the board's, which is slow to read
};

// Pinned, one for each call. The staged arrays follow it.
struct Mailbox {
  uint64_t reply;
  alignas(128) uint64_t request;  // the number of the last run that rang
  uint64_t silent;                // how many runs have not rung
  uint64_t lost;                  // the number of the last run that was lost
};

// Device memory, for a call that is replayed or takes several kernels. A replayed one's starts as
// zeros.
struct State {
  unsigned long long turn;  // arrivals so far, times kArrival, plus the runs that have not ended
  unsigned long long lost_up_to;
  unsigned long long silent;
  uint64_t last_rung;
  uint64_t number;
  uint64_t copy_status;
  Verdict verdict;
  uint32_t runs, succeeded, failed;  // the conditions of the copies between the kernels
};

// A dense array that is moved in units of `width` bytes, one for each thread.
struct Segment {
  uint8_t* data;
  uint32_t nbytes;
  uint32_t staged;    // from the mailbox
  uint32_t on_error;  // likewise, 16 bytes to repeat; 0 leaves the array as it is
  uint16_t width;
  uint16_t end;  // of its units, counting earlier segments'; a multiple of a warp
};

struct DoorbellParams {
  uint32_t phases;
  uint32_t key;
  State* state;
  Tickets* tickets;
  Board* board;
  Mailbox* mailbox;
  const uint8_t* flag;
  uint64_t limit_ns;
  uint32_t flag_bytes;
  uint16_t arg_units;
  uint16_t all_units;
  Segment segments[kMaxSegments];  // the arguments, then the outputs
};

static_assert(sizeof(DoorbellParams) == 448 && sizeof(Mailbox) == 256 && sizeof(State) == 64);

template <typename Unit, bool kInward>
__device__ inline void move_unit(uint8_t* data, uint8_t* staged) {
  auto *near = reinterpret_cast<Unit*>(data), *far = reinterpret_cast<Unit*>(staged);
  if (kInward) {
    *near = __ldcv(far);
  } else {
    *far = *near;
  }
}

template <bool kInward>
__device__ inline void move_arrays(const DoorbellParams& params, bool failed) {
  const uint32_t first = kInward ? params.arg_units : 0;
  const uint32_t last = kInward ? params.all_units : params.arg_units;
#pragma unroll 1
  for (uint32_t unit = first + threadIdx.x; unit < last; unit += blockDim.x) {
    uint32_t index = 0, begin = 0;
#pragma unroll 1
    while (unit >= params.segments[index].end) begin = params.segments[index++].end;
    const Segment& segment = params.segments[index];
    const uint32_t at = (unit - begin) * segment.width;
    if (at >= segment.nbytes || (failed && segment.on_error == 0)) continue;
    uint8_t* staged = reinterpret_cast<uint8_t*>(params.mailbox) +
                      (failed ? segment.on_error + at % 16 : segment.staged + at);
    if (segment.width == 16) {
      move_unit<uint4, kInward>(segment.data + at, staged);
    } else if (segment.width == 4) {
      move_unit<uint32_t, kInward>(segment.data + at, staged);
    } else {
      move_unit<uint8_t, kInward>(segment.data + at, staged);
    }
  }
}

// The steps that one thread takes for the block. With `kPhases`, the others are compiled out.
template <uint32_t kPhases>
struct Run {
  const DoorbellParams& params;
  uint64_t number = 1;
  Verdict verdict = kRuns;

  __device__ bool is(uint32_t phases) const { return (kPhases ? kPhases : params.phases) & phases; }

  __device__ uint64_t reply() const { return load_acquire(&params.mailbox->reply); }

  // Says whether `ready` came before the limit. If not, the run is lost.
  template <typename Ready>
  __device__ bool wait_until(Ready ready) {
    const uint64_t start = now_ns();
#pragma unroll 1
    while (!ready()) {
      if (now_ns() - start >= params.limit_ns) {
        verdict = kLost;
        return false;
      }
      relax();
    }
    return true;
  }

  // No more kernels than half of the slots run at once, so below that a ticket's slot is free.
  __device__ void await_room() {
    volatile Tickets* tickets = params.tickets;
    wait_until([&] {
      const unsigned long long taken = load_acquire(&params.board->taken);
      atomicMax(&params.tickets->taken, taken);
      return tickets->next - taken < kSlots / 2;
    });
  }

  // The first trip. Nothing that it loads is used until all of it has been asked for.
  __device__ void prepare() {
    const volatile Tickets* tickets = params.tickets;
    uint64_t next = tickets->next, taken = tickets->taken, turn = 0;
    uint32_t flag[8] = {!is(kBegin) || params.flag_bytes == 0};
    if (is(kBegin)) {
#pragma unroll
      for (uint32_t byte = 0; byte < 8; ++byte) {
        if (byte < params.flag_bytes) flag[byte] = __ldcv(params.flag + byte);
      }
      if (is(kReplayed)) turn = add_acquire(&params.state->turn, kArrival + 1);
      number = turn / kArrival + 1;
    } else {
      number = params.state->number;
      verdict = params.state->verdict;
      if (is(kReplayed)) check_not_lost();
    }
    if (__builtin_expect(turn % kArrival != 0, 0)) await_turn();
    if (verdict != kRuns) return;
    if ((flag[0] | flag[1] | flag[2] | flag[3] | flag[4] | flag[5] | flag[6] | flag[7]) == 0) {
      verdict = kSkipped;
      return;
    }
    // A notification's stream has not waited for the host to read the last run's arguments.
    if (is(kAwaitStaging)) {
      const uint64_t last = params.state->last_rung;
      wait_until([&] { return reply() / 4 >= last; });
    }
    if (__builtin_expect(is(kSend | kJoin) && next - taken >= kSlots / 2, 0)) await_room();
  }

  // Replays overlap only if one graph is instantiated twice. A run that gives up may spoil the
  // staging of those before it, so they are lost with it.
  __device__ void await_turn() {
    State* state = params.state;
    if (reply() % 4 == kNeverJoined) {
      // No kernel will end this run, nor the first, which keeps the turn.
      add_release(&state->turn, ~0ull);
      return;
    }
    const auto all_earlier_have_ended = [&] {
      const uint64_t turn = add_acquire(&state->turn, 0);
      return turn / kArrival - turn % kArrival >= number - 1;
    };
    if (!wait_until(all_earlier_have_ended))
      atomicMax(&state->lost_up_to, static_cast<unsigned long long>(number));
    check_not_lost();
  }

  __device__ void check_not_lost() {
    if (__ldcv(&params.state->lost_up_to) >= number) verdict = kLost;
  }

  __device__ uint64_t take_ticket() const { return atomicAdd(&params.tickets->next, 1ull); }

  __device__ void ring(uint64_t ticket, Ring kind) const {
    const uint64_t word = uint64_t{params.key} << 32 | number % (1 << 16) << 16 | kind << 15;
    store_release(&params.board->slots[ticket % kSlots], word | (ticket + 1) % (1 << 15));
  }

  __device__ void await_answer() {
    uint64_t answer = 0;
    const auto is_answered = [&] { return (answer = reply()) > number * 4; };
    if (!is(kJoin) || !is_answered()) {
      if (is(kJoin)) ring(take_ticket(), kJoining);
      if (!wait_until(is_answered)) return;
    }
    if (answer != number * 4 + kSucceeded) verdict = kRefused;
  }

  // Tells the host and the run's later kernels what they cannot see for themselves.
  __device__ void publish(bool rang) const {
    State* state = params.state;
    if (is(kSend) && !rang) {
      store_relaxed(&params.mailbox->silent,
                    is(kReplayed) ? atomicAdd(&state->silent, 1ull) + 1 : 1);
    }
    if (verdict == kLost && is(kSend | kAwaitAnswer)) {
      store_relaxed(&params.mailbox->lost, number);
      store_release(&params.board->trouble, now_ns());
    }
    if (rang && is(kReplayed)) state->last_rung = number;
    if (!is(kEnd)) {
      state->number = number;
      state->verdict = verdict;
      state->runs = state->succeeded = verdict == kRuns;
      state->failed = verdict >= kRefused;
    }
  }
};

template <uint32_t kPhases>
__device__ inline void run_phases(const DoorbellParams& params) {
  __shared__ Verdict before_ring, after_answer;
  Run<kPhases> run{params};
  const bool leads = threadIdx.x == 0;
  bool rang = false;

  if (leads) {
    run.prepare();
    before_ring = run.verdict;
  }
  __syncthreads();
  if (run.is(kSend) && before_ring == kRuns) {
    uint64_t ticket = 0;
    if (leads) {
      ticket = run.take_ticket();
      store_relaxed(&params.mailbox->request, run.number);
    }
    move_arrays<false>(params, false);
    // The barrier synchronises the block, and a release is cumulative, so the ring also publishes
    // what the other threads have written (PTX ISA 8.9.4 and 8.9.5).
    __syncthreads();
    if (leads) {
      run.ring(ticket, kArrived);
      rang = true;
      if (run.is(kAwaitSnapshot)) run.wait_until([&] { return run.reply() / 4 >= run.number; });
    }
  }
  if (run.is(kAwaitAnswer) && before_ring != kSkipped) {
    if (leads) {
      if (run.verdict == kRuns) run.await_answer();
      after_answer = run.verdict;
    }
    __syncthreads();
    move_arrays<true>(params, after_answer != kRuns);
    __syncthreads();
  }
  if (leads) {
    run.publish(rang);
    if (run.is(kEnd) && run.is(kReplayed)) add_release(&params.state->turn, ~0ull);
  }
}

}  // namespace

HOSTLINE_KERNEL(hostline_doorbell, DoorbellParams, kThreads) { run_phases<0>(params); }

// A whole replay in one launch, in less code.
HOSTLINE_KERNEL(hostline_doorbell_replay, DoorbellParams, kThreads) {
  run_phases<kReplayed | kBegin | kSend | kAwaitAnswer | kEnd>(params);
}
