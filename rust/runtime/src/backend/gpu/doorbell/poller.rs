//! The two threads that watch one GPU's board. Neither calls the driver.
//!
//! | Thread | Watches | Waits by | With a ring |
//! |---|---|---|---|
//! | The *leader*, a worker | While calls are coming | Spinning, then short naps | Runs the function itself, which saves a hand-over |
//! | The *standby* | While a call is queued or captured, and nobody leads | Longer naps | Gives the function to a worker, and asks for a leader |
//!
//! The leader stops leading while it runs a function, so a slow function holds up no other ring.
//! The lock `Poller::shared` makes its holder the board's only reader. Handlers run under it, so it
//! comes before any lock that they take.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use smallvec::SmallVec;

use super::board::{Board, Directory, Ring};
use super::params::STATE_BYTES;
use super::{GaveUp, Mailbox};
use crate::backend::gpu::memory::Memory;
use crate::backend::gpu::{Attribute, Context};
use crate::threads::pool::{self, Job};
use crate::threads::process::generation;
use crate::threads::{lock, wait};
use crate::{Buffer, Deadline, Device, Place, settings};

const SLOTS: usize = 1024;
// The indices of the board's other words. Each has a cache line of its own.
const TAKEN: usize = SLOTS;
const TROUBLE: usize = SLOTS + 16;
const BOARD_WORDS: usize = SLOTS + 32;
/// A captured call's state must start as zeros. Zeroing waits for the GPU, so it is done for this
/// many states at once.
const STATES_A_SLAB: usize = 256;

const LEADER_NAP: Duration = Duration::from_micros(15);
const BUSY_NAP: Duration = Duration::from_micros(100);
const IDLE_NAP: Duration = Duration::from_millis(2);
/// How long after a ring the standby keeps its naps short.
const BUSY_FOR: Duration = Duration::from_millis(100);
/// After a pause between rings of up to this long, the leader stays for the next such pause.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often the leader checks whether it is still needed.
const SLICE: Duration = Duration::from_millis(2);

/// Why the GPU is done with a run that the host has not answered, or has answered too late.
pub(crate) enum Loss {
    GaveUp(GaveUp),
    ContextDied(anyhow::Error),
}

/// What the host does about one call. Its methods run under the poller's lock, in the order of the
/// rings, and must not block.
pub(crate) trait Handler: Send {
    /// The stream has reached `run`, and its arguments are staged. A job is run on a worker.
    fn arrived(&mut self, run: u64) -> Option<Job>;

    /// The stream has reached the join of the last run, and found no answer.
    fn joining(&mut self) -> Option<Job> {
        None
    }

    /// The one run of an eager call was skipped.
    fn skipped(&mut self) {}

    /// Returns whether a failure of this call would fail the signals that are queued behind it.
    fn is_fallible(&self) -> bool {
        false
    }

    /// Reports that the GPU will not use the host's answer to `run`. The run may never have rung.
    fn lost(&mut self, run: u64, loss: Loss);
}

/// One call in the directory.
struct Entry {
    handler: Box<dyn Handler>,
    mailbox: Mailbox,
    is_captured: bool,
    last_lost: Option<u64>,
}

impl Entry {
    fn check_lost(&mut self) {
        if let Some((run, why)) = self.mailbox.last_lost()
            && self.last_lost.replace(run) != Some(run)
        {
            self.handler.lost(run, Loss::GaveUp(why));
        }
    }

    /// Whether a stream waits for this call, or is sure to. An eager call that has not rung will.
    fn is_awaited(&self) -> bool {
        self.mailbox.is_unanswered().unwrap_or(!self.is_captured)
    }
}

pub(in crate::backend::gpu) struct Poller {
    /// Whether a display's watchdog kills a kernel that runs for a few seconds.
    pub(super) has_display_watchdog: bool,
    /// Whether the driver has stream memory operations, which a wait at a mailbox's gate needs.
    has_memory_operations: bool,
    pub(super) board: Memory,
    pub(super) serials: Memory,
    /// Zeroed device memory, and how many calls have their state in it.
    states: Mutex<(Arc<Memory>, usize)>,
    spin: Duration,
    shared: Mutex<Shared>,
    has_entries: Condvar,
    /// Whether a worker has been asked to lead, and has not started yet.
    is_leader_coming: AtomicBool,
    /// Whether a worker is watching the board right now.
    has_leader: AtomicBool,
    /// The board's `trouble` word when the mailboxes were last searched for lost runs.
    trouble_seen: AtomicU64,
    generation: u32,
}

struct Shared {
    directory: Directory<Entry>,
    last_ring: Option<Instant>,
    /// When the last ring came, or the last call was added.
    last_activity: Instant,
    /// The latest gap between two rings that was longer than the leader spins.
    pause: Duration,
    has_standby: bool,
}

type Jobs = SmallVec<[Job; 2]>;

/// Keeps a call in the directory. Hold it for as long as a kernel can ring with its number.
pub(super) struct DirectoryKey {
    poller: &'static Poller,
    pub number: u32,
}

impl Poller {
    pub fn new(context: &'static Context) -> Result<Poller> {
        let board = Memory::zeroed(context, BOARD_WORDS * 8, true)?;
        // No device attribute says whether stream memory operations work, and a refusal inside a
        // capture could spoil that capture. So one is tried now, on a word that stays zero.
        let (driver, padding) = (context.driver(), board.address + (BOARD_WORDS - 1) * 8);
        // SAFETY: the word is pinned, and the board is never freed before all work has ended.
        let tried = unsafe { driver.wait_until_zero(&context.memory_stream, padding) };
        Ok(Poller {
            has_memory_operations: tried.is_ok(),
            has_display_watchdog: context.attribute(Attribute::HasDisplayWatchdog)? != 0,
            board,
            serials: Memory::zeroed(context, 16, false)?,
            states: Mutex::new((Poller::slab_of_states(context)?, 0)),
            spin: settings()?.spin,
            shared: Mutex::new(Shared {
                directory: Directory::new(),
                last_ring: None,
                last_activity: Instant::now(),
                pause: Duration::ZERO,
                has_standby: false,
            }),
            has_entries: Condvar::new(),
            is_leader_coming: AtomicBool::new(false),
            has_leader: AtomicBool::new(false),
            trouble_seen: AtomicU64::new(0),
            generation: generation(),
        })
    }

    /// Returns whether a call with this `spin` waits at its mailbox's gate. Without stream memory
    /// operations, even a `spin=False` call spins.
    pub(super) fn uses_gate(&self, spin: bool) -> bool {
        !spin && self.has_memory_operations
    }

    fn slab_of_states(context: &'static Context) -> Result<Arc<Memory>> {
        Memory::zeroed(context, STATES_A_SLAB * STATE_BYTES, false).map(Arc::new)
    }

    pub(super) fn zeroed_state(&self, context: &'static Context) -> Result<Buffer> {
        let (device, (slab, used)) = (Device::gpu(context.index())?, &mut *lock(&self.states));
        if *used == STATES_A_SLAB {
            (*slab, *used) = (Poller::slab_of_states(context)?, 0);
        }
        let address = slab.address + *used * STATE_BYTES;
        *used += 1;
        // SAFETY: the slab holds these bytes, and gives them out once.
        Ok(unsafe {
            Buffer::owned(address, STATE_BYTES, device, Place::Device, Box::new(slab.clone()))
        })
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: this is aligned pinned memory of that size, which only atomics touch.
        unsafe { std::slice::from_raw_parts(self.board.address as *const _, BOARD_WORDS) }
    }

    fn board(&self) -> Board<'_> {
        Board { slots: &self.words()[..SLOTS], taken: &self.words()[TAKEN] }
    }

    fn needs_attention(&self) -> bool {
        self.board().is_rung()
            || self.words()[TROUBLE].load(Ordering::Relaxed)
                != self.trouble_seen.load(Ordering::Relaxed)
    }

    pub(super) fn register(
        &'static self,
        mailbox: Mailbox,
        handler: Box<dyn Handler>,
        is_captured: bool,
    ) -> Result<DirectoryKey> {
        let mut shared = lock(&self.shared);
        if !shared.has_standby {
            pool::start_thread("hostline-poll", || self.stand_by())?;
            shared.has_standby = true;
        }
        let entry = Entry { handler, mailbox, is_captured, last_lost: None };
        let number = shared.directory.add(entry, &self.has_entries);
        shared.last_activity = Instant::now();
        drop(shared);
        if !is_captured {
            self.find_leader();
        }
        Ok(DirectoryKey { poller: self, number })
    }

    /// Tells the handlers of the new rings and losses. The caller must run the returned jobs.
    fn serve(&self, mut shared: MutexGuard<Shared>) -> Jobs {
        let (board, mut jobs, mut has_rung) = (self.board(), Jobs::new(), false);
        let trouble = self.words()[TROUBLE].load(Ordering::Acquire);
        shared.directory.take_rings(board, |Entry { handler, mailbox, .. }, ring| {
            has_rung = true;
            match ring {
                Ring::Arrived(low_bits) => jobs.extend(handler.arrived(mailbox.run_of(low_bits))),
                Ring::Joining => jobs.extend(handler.joining()),
            }
        });
        if has_rung {
            let now = Instant::now();
            let pause = shared.last_ring.replace(now).map(|last| now - last);
            if let Some(pause) = pause.filter(|pause| *pause > self.spin) {
                shared.pause = if pause <= LONGEST_PAUSE { pause } else { Duration::ZERO };
            }
            shared.last_activity = now;
        }
        if self.trouble_seen.swap(trouble, Ordering::Relaxed) != trouble {
            shared.directory.entries().for_each(Entry::check_lost);
        }
        let retired: SmallVec<[Entry; 1]> =
            std::iter::from_fn(|| shared.directory.remove_retired(board)).collect();
        drop((shared, retired));
        jobs
    }

    fn serve_on_workers(&self, shared: MutexGuard<Shared>) {
        self.serve(shared).into_iter().for_each(pool::spawn);
    }

    /// Asks a worker to lead. The standby watches until one does, since all may be busy for long.
    fn find_leader(&'static self) {
        let is_needed = !self.spin.is_zero() && !self.has_leader.load(Ordering::Acquire);
        if is_needed && !self.is_leader_coming.swap(true, Ordering::AcqRel) {
            pool::spawn(|| {
                self.is_leader_coming.store(false, Ordering::Release);
                self.lead();
            });
        }
    }

    /// Leads until no ring is expected, or until another worker has taken over.
    fn lead(&self) {
        while !self.has_leader.swap(true, Ordering::AcqRel) {
            let job = self.await_job();
            self.has_leader.store(false, Ordering::Release);
            let Some(job) = job else { return };
            job();
        }
    }

    /// Serves rings until one gives a job. Other jobs that come with it go to other workers.
    fn await_job(&self) -> Option<Job> {
        while self.await_ring() {
            let mut jobs = self.serve(lock(&self.shared));
            if let Some(own) = jobs.pop() {
                jobs.into_iter().for_each(pool::spawn);
                return Some(own);
            }
        }
        None
    }

    /// Waits for a ring or a loss. Returns false once none is expected.
    fn await_ring(&self) -> bool {
        let mut quiet = Duration::ZERO;
        loop {
            let has_rung = match quiet < self.spin {
                true => wait::spin(SLICE.min(self.spin), || self.needs_attention()),
                false => wait::nap(SLICE, LEADER_NAP, || self.needs_attention()),
            };
            if has_rung {
                return true;
            }
            let shared = lock(&self.shared);
            quiet = shared.last_activity.elapsed();
            if shared.directory.is_empty() || quiet >= self.spin.max(2 * shared.pause) {
                return false;
            }
        }
    }

    fn stand_by(&'static self) {
        loop {
            let shared =
                Directory::park(lock(&self.shared), |it| &mut it.directory, &self.has_entries);
            let mut is_busy = shared.last_activity.elapsed() < BUSY_FOR;
            if !self.has_leader.load(Ordering::Acquire) && self.needs_attention() {
                self.serve_on_workers(shared);
                self.find_leader();
                is_busy = true;
            } else {
                drop(shared);
            }
            std::thread::sleep(if is_busy { BUSY_NAP } else { IDLE_NAP });
        }
    }

    /// Waits until every ring so far has been acted on. Returns false at the deadline.
    pub fn catch_up(&self, deadline: Deadline) -> Result<bool> {
        let horizon = self.board().horizon();
        wait::poll(deadline, || {
            self.serve_on_workers(lock(&self.shared));
            Ok(self.board().taken() >= horizon)
        })
    }

    /// Whether any call is queued or captured.
    pub fn has_calls(&self) -> bool {
        self.generation == generation() && !lock(&self.shared).directory.is_empty()
    }

    pub(super) fn has_captured_call(&self) -> bool {
        lock(&self.shared).directory.entries().any(|entry| entry.is_captured)
    }

    pub(super) fn has_fallible_call(&self) -> bool {
        lock(&self.shared).directory.entries().any(|entry| entry.handler.is_fallible())
    }

    /// Whether a stream waits for the host, or may soon.
    pub fn is_busy(&self) -> bool {
        let mut shared = lock(&self.shared);
        let is_recent = shared.last_activity.elapsed() < BUSY_FOR.max(2 * shared.pause);
        shared.directory.entries().any(|entry| is_recent && entry.is_captured || entry.is_awaited())
    }

    pub(super) fn has_waiting_call(&self) -> bool {
        lock(&self.shared).directory.entries().any(|entry| entry.is_awaited())
    }

    /// Waits until no stream waits for the host, without asking the driver. Returns false at the
    /// deadline.
    pub fn wait_until_quiet(&self, deadline: Deadline) -> bool {
        wait::poll(deadline, || Ok(!self.has_waiting_call())).unwrap_or(false)
    }
}

impl DirectoryKey {
    /// Tells the handler of a run that never rang or was lost. Call it once an eager call's kernels
    /// have ended, or its context has died.
    pub fn complete(&self, outcome: Result<()>) {
        if self.poller.needs_attention() {
            self.poller.serve_on_workers(lock(&self.poller.shared));
        }
        let mut shared = lock(&self.poller.shared);
        let entry = shared.directory.get(self.number).expect("it stays until `self` is dropped");
        entry.check_lost();
        match outcome {
            Err(error) => entry.handler.lost(0, Loss::ContextDied(error)),
            Ok(()) if entry.last_lost.is_none() && entry.mailbox.silent_runs() > 0 => {
                entry.handler.skipped()
            }
            Ok(()) => {}
        }
    }
}

impl Drop for DirectoryKey {
    fn drop(&mut self) {
        if self.poller.generation == generation() {
            let mut shared = lock(&self.poller.shared);
            shared.directory.retire(self.poller.board(), self.number);
            self.poller.serve_on_workers(shared);
        }
    }
}
