// The GPU's side of a call: send the arguments, ring the host, wait, and take the results.
//
// rust/runtime/src/backend/gpu/doorbell/mod.rs describes the protocol in tables; read it first.
// The structs here are mirrored in that folder's params.rs, mailbox.rs and poller.rs.
//
// One block runs the kernel. Its thread 0 talks to the host, and all threads move the arrays. Each
// load from memory costs about a microsecond of the stream's stall, so a run makes only two
// dependent trips before it rings: one for its turn, its flag and the board's backlog, and one for
// its serial and its arguments. Every loop that waits has a time limit.
#include "kernel.cuh"

namespace {

constexpr uint32_t kThreads = 1024;
constexpr uint32_t kSlots = 1024;
constexpr uint32_t kMaxSegments = 16;
// What one arrival adds to the upper part of `State::turn`.
constexpr uint64_t kArrival = 1 << 16;

// A run may be split over several launches, with copies or other work between them. These bits
// tell each launch which steps are its own.
enum Phase : uint32_t {
  kReplayed = 1 << 0,       // The call is in a graph, so its runs need numbers and turns.
  kBegin = 1 << 1,          // Take a number, wait for the turn, and read the `when` flag.
  kAwaitStaging = 1 << 2,   // Wait until the host has read the previous run's arguments.
  kSend = 1 << 3,           // Write the arguments, and ring.
  kAwaitSnapshot = 1 << 4,  // Wait until the host has copied the call's host arrays.
  kJoin = 1 << 5,           // Ring again, unless the answer is already there.
  kAwaitAnswer = 1 << 6,    // Wait for the answer, and write the results or `on_error`.
  kEnd = 1 << 7,            // Pass the turn to the next run.
  kGated = 1 << 8,          // The stream waits at the mailbox's gate before `kAwaitAnswer`.
  kPatient = 1 << 9,        // Only the host can write some outputs, so wait longer for it.
};

// How much longer a `kPatient` kernel waits: an hour.
constexpr uint64_t kPatienceNs = 3'600'000'000'000;

// The host's reply is the run's number times 4, plus one of these. Numbers start at 1.
enum Status : uint64_t { kSnapshotTaken, kSucceeded, kFailed, kNeverJoined };

enum Ring : uint64_t { kArrived, kJoining };

// What has become of a run so far. With either of the last two, the run is "lost": the GPU has
// stopped waiting, and goes on without the host.
enum Verdict : uint32_t {
  kRuns,
  kSkipped,      // Its `when` flag is zero.
  kRefused,      // The host says that it failed.
  kHostSilent,   // The host did not reply within the time limit.
  kOverlapping,  // It, or a later run, did not get its turn within the time limit.
};

// The queue of rings that the host watches. It is in pinned memory, one for each GPU.
struct Board {
  uint64_t slots[kSlots];
  alignas(128) uint64_t taken;    // How many rings the host has taken.
  alignas(128) uint64_t trouble;  // The time of the last loss. A change alerts the host.
};

// Gives each ring its serial number, which picks its slot on the board. Each GPU has one of these,
// in device memory.
struct Serials {
  unsigned long long next;
  unsigned long long taken;  // A copy of `Board::taken`, which is slow to read.
};

// The start of a call's pinned memory. The staged arrays follow it.
struct Mailbox {
  uint64_t reply;
  alignas(64) uint64_t gate;       // 1 from a gated run's ring until its answer, and else 0.
  alignas(128) uint64_t request;   // The number of the last run that rang.
  uint64_t skipped;                // How many runs `when` has skipped.
  uint64_t lost;                   // The last lost run's number times 2, plus 1 if `kOverlapping`.
  unsigned long long lost_unrung;  // How many runs were lost before they could ring.
};

// What a call remembers between launches, in device memory. A replayed call's starts as zeros, and
// an eager call that takes one launch has none.
struct State {
  unsigned long long turn;        // The arrivals times kArrival, plus the runs that have not ended.
  unsigned long long lost_up_to;  // Every unfinished run up to this number is `kOverlapping`.
  unsigned long long skipped;     // A copy of `Mailbox::skipped`, which is slow to read.
  uint64_t last_rung;             // The number of the last run that rang.
  uint64_t number;                // That of the run which is between two launches.
  Verdict verdict;
  uint32_t runs, succeeded, failed;  // The copies between the launches run if theirs is 1.
};

// A dense array that this kernel moves. Each thread takes one unit of `width` bytes at a time.
struct Segment {
  uint8_t* data;
  uint32_t nbytes;
  uint32_t staged;    // Where its copy lies, in bytes from the mailbox.
  uint32_t on_error;  // Likewise for 16 bytes that a failed run repeats. With 0, it writes nothing.
  uint16_t width;
  uint16_t end;  // The units of this and all earlier segments, each rounded up to a warp.
};

struct DoorbellParams {
  uint32_t phases;
  uint32_t key;  // Tells the host which call rings.
  State* state;
  Serials* serials;
  Board* board;
  Mailbox* mailbox;
  const uint8_t* flag;  // The call's `when`, of `flag_bytes` bytes.
  uint64_t limit_ns;
  uint16_t flag_bytes;
  // Whether `limit_ns` is for all of a launch's waits together, instead of for each. A display's
  // watchdog times the whole launch.
  uint16_t has_one_limit;
  uint16_t arg_units;
  uint16_t all_units;
  Segment segments[kMaxSegments];  // The arguments, then the outputs.
};

static_assert(sizeof(DoorbellParams) == 448 && sizeof(Mailbox) == 256 && sizeof(State) == 56);

template <typename Unit, bool kInward>
__device__ inline void move_unit(uint8_t* data, uint8_t* staged) {
  auto *near = reinterpret_cast<Unit*>(data), *far = reinterpret_cast<Unit*>(staged);
  if (kInward) {
    *near = __ldcv(far);
  } else {
    *far = *near;
  }
}

// Copies the arguments to their staging or, if `kInward`, the staged results to the outputs.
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

// The steps that thread 0 takes for the block. If `kPhases` is not 0, it stands for
// `params.phases`, so that the other phases are compiled out.
template <uint32_t kPhases>
struct Run {
  const DoorbellParams& params;
  uint64_t number = 1;
  Verdict verdict = kRuns;
  uint64_t last_reply = 0;
  uint64_t waiting_since = 0;

  __device__ bool is(uint32_t phases) const { return (kPhases ? kPhases : params.phases) & phases; }

  __device__ uint64_t reply() const { return load_acquire(&params.mailbox->reply); }

  __device__ bool is_answered() {
    return last_reply > number * 4 || (last_reply = reply()) > number * 4;
  }

  // Returns whether `ready` came true within the time limit. If it did not, the run is lost.
  template <typename Ready>
  __device__ bool wait_until(Ready ready, bool is_for_host = true) {
    const uint64_t extra_ns = is_for_host && params.phases & kPatient ? kPatienceNs : 0;
    if (waiting_since == 0 || !params.has_one_limit) waiting_since = now_ns();
#pragma unroll 1
    while (!ready()) {
      if (now_ns() - waiting_since >= params.limit_ns + extra_ns) {
        verdict = kHostSilent;
        return false;
      }
      relax();
    }
    return true;
  }

  // Waits until the board is less than half full. A GPU runs fewer kernels at once than the other
  // half has slots, so every serial that is taken after this check finds its slot free.
  __device__ void await_room() {
    volatile Serials* serials = params.serials;
    wait_until([&] {
      const unsigned long long taken = load_acquire(&params.board->taken);
      atomicMax(&params.serials->taken, taken);
      return serials->next - taken < kSlots / 2;
    });
  }

  // Finds the run's number and verdict. All loads are issued before any is used, so that together
  // they cost one trip to memory.
  __device__ void prepare() {
    const volatile Serials* serials = params.serials;
    uint64_t next = serials->next, taken = serials->taken, turn = 0;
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
    // The previous replay of a notification did not wait for the host to read its arguments.
    if (is(kAwaitStaging)) {
      const uint64_t last = params.state->last_rung;
      wait_until([&] { return reply() / 4 >= last; });
    }
    if (__builtin_expect(is(kSend | kJoin) && next - taken >= kSlots / 2, 0)) await_room();
  }

  // Waits for the earlier runs to end. Runs overlap only if one graph is instantiated twice. A run
  // that gives up goes on to write `State`, which the earlier ones still use, so they are lost too.
  __device__ void await_turn() {
    State* state = params.state;
    if (reply() % 4 == kNeverJoined) {
      // The graph lacks the launch that ends a run, so the first run keeps the turn for ever. The
      // host fails every run. Counting this one as ended keeps the count from overflowing.
      add_release(&state->turn, ~0ull);
      return;
    }
    const auto all_earlier_have_ended = [&] {
      const uint64_t turn = add_acquire(&state->turn, 0);
      return turn / kArrival - turn % kArrival >= number - 1;
    };
    if (!wait_until(all_earlier_have_ended, false))
      atomicMax(&state->lost_up_to, static_cast<unsigned long long>(number));
    check_not_lost();
  }

  __device__ void check_not_lost() {
    if (__ldcv(&params.state->lost_up_to) >= number) verdict = kOverlapping;
  }

  __device__ uint64_t take_serial() const { return atomicAdd(&params.serials->next, 1ull); }

  // The low bits of the serial let the host tell this ring from the slot's previous one.
  __device__ void ring(uint64_t serial, Ring kind) const {
    const uint64_t word = uint64_t{params.key} << 32 | number % (1 << 16) << 16 | kind << 15;
    store_release(&params.board->slots[serial % kSlots], word | (serial + 1) % (1 << 15));
  }

  __device__ void await_answer() {
    if (wait_until([&] { return is_answered(); }) && last_reply != number * 4 + kSucceeded) {
      verdict = kRefused;
    }
  }

  // Tells the host, and the run's later launches, what they cannot see for themselves.
  __device__ void publish(bool rang) const {
    State* state = params.state;
    Mailbox* mailbox = params.mailbox;
    if (is(kSend) && verdict == kSkipped) {
      store_relaxed(&mailbox->skipped, is(kReplayed) ? atomicAdd(&state->skipped, 1ull) + 1 : 1);
    }
    if (verdict >= kHostSilent) {
      // Lost runs hold no turn, so several may count themselves at once. An atomic on pinned memory
      // is atomic among a GPU's own threads, and the host only reads this word.
      if (is(kSend) && !rang) atomicAdd(&mailbox->lost_unrung, 1ull);
      // The host may never answer a lost run, so its stream must not wait at the gate.
      if (is(kGated)) store_relaxed(&mailbox->gate, 0);
      if (is(kSend | kAwaitAnswer)) {
        store_relaxed(&mailbox->lost, number * 2 + (verdict == kOverlapping));
        store_release(&params.board->trouble, now_ns());
      }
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
    uint64_t serial = 0;
    if (leads) {
      serial = run.take_serial();
      store_relaxed(&params.mailbox->request, run.number);
      // The gate closes before the ring, so that the host's opening of it cannot come first.
      if (run.is(kGated)) store_relaxed(&params.mailbox->gate, 1);
    }
    move_arrays<false>(params, false);
    // The barrier synchronises the block, and a release is cumulative, so the ring also publishes
    // what the other threads have written (PTX ISA 8.9.4 and 8.9.5).
    __syncthreads();
    if (leads) {
      run.ring(serial, kArrived);
      rang = true;
      if (run.is(kAwaitSnapshot)) run.wait_until([&] { return run.reply() / 4 >= run.number; });
    }
  }
  if (run.is(kJoin) && leads && run.verdict == kRuns && !run.is_answered()) {
    run.ring(run.take_serial(), kJoining);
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

// The commonest launch, a whole replay, has a kernel of its own: less code is fetched sooner.
HOSTLINE_KERNEL(hostline_doorbell_replay, DoorbellParams, kThreads) {
  run_phases<kReplayed | kBegin | kSend | kAwaitAnswer | kEnd>(params);
}
