//! The threads that watch one GPU's board. Neither calls the driver.
//!
//! While calls are coming, one worker *leads*: it spins on the board, naps through the pauses that
//! the program has lately made, and runs a blocking call's function itself, which saves a
//! hand-over. A *standby* thread takes longer naps, takes the rings that come while nobody leads,
//! and parks when no call is queued or captured.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use smallvec::SmallVec;

use super::Mailbox;
use super::board::{Board, Directory, Ring};
use super::params::STATE_BYTES;
use crate::backend::gpu::memory::Memory;
use crate::backend::gpu::{Attribute, Context};
use crate::threads::pool::{self, Job};
use crate::threads::process::generation;
use crate::threads::{lock, wait};
use crate::{Buffer, Deadline, Device, Place, settings};

const SLOTS: usize = 1024;
/// The words after the slots, each on a cache line of its own.
const TAKEN: usize = SLOTS;
const TROUBLE: usize = SLOTS + 16;
const BOARD_WORDS: usize = SLOTS + 32;
/// Zeroing waits for the GPU, so it is done for many calls at once.
const STATES_A_SLAB: usize = 256;

const LEADER_NAP: Duration = Duration::from_micros(15);
const BUSY_NAP: Duration = Duration::from_micros(100);
const IDLE_NAP: Duration = Duration::from_millis(2);
/// How long after a ring the standby keeps its naps short.
const BUSY_FOR: Duration = Duration::from_millis(100);
/// The longest pause between rings that the leader expects again.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often the leader asks whether to go on, and so how long it outstays the last eager call.
const SLICE: Duration = Duration::from_millis(2);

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

    /// The GPU has gone on without the host's answer, or has died of `error`. The run may not have
    /// rung, or may have been answered too late.
    fn lost(&mut self, run: u64, error: Option<anyhow::Error>);
}

struct Entry {
    handler: Box<dyn Handler>,
    mailbox: Mailbox,
    is_captured: bool,
    last_lost: Option<u64>,
}

impl Entry {
    fn check_lost(&mut self) {
        if let Some(run) = self.mailbox.last_lost()
            && self.last_lost.replace(run) != Some(run)
        {
            self.handler.lost(run, None);
        }
    }

    /// Whether a stream waits for it, or is sure to.
    fn is_awaited(&self) -> bool {
        self.mailbox.is_unanswered().unwrap_or(!self.is_captured)
    }
}

pub(in crate::backend::gpu) struct Poller {
    /// Whether a display's watchdog kills a kernel that runs for a few seconds.
    pub(super) has_display_watchdog: bool,
    pub(super) board: Memory,
    pub(super) tickets: Memory,
    /// Zeroed device memory, and how many calls have their state in it.
    states: Mutex<(Arc<Memory>, usize)>,
    spin: Duration,
    shared: Mutex<Shared>,
    has_entries: Condvar,
    has_leader: AtomicBool,
    trouble_seen: AtomicU64,
    generation: u32,
}

struct Shared {
    directory: Directory<Entry>,
    last_ring: Option<Instant>,
    /// The last ring or new call.
    last_activity: Instant,
    /// The last time between two rings that outlasted the spinning.
    pause: Duration,
    has_standby: bool,
}

type Jobs = SmallVec<[Job; 2]>;

/// A call's place in the directory. Keep it until no kernel with its key can run.
pub(super) struct Registration {
    poller: &'static Poller,
    pub key: u32,
}

impl Poller {
    pub fn new(context: &'static Context) -> Result<Poller> {
        Ok(Poller {
            has_display_watchdog: context.attribute(Attribute::HasDisplayWatchdog)? != 0,
            board: Memory::zeroed(context, BOARD_WORDS * 8, true)?,
            tickets: Memory::zeroed(context, 16, false)?,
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
            has_leader: AtomicBool::new(false),
            trouble_seen: AtomicU64::new(0),
            generation: generation(),
        })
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
    ) -> Result<Registration> {
        let mut shared = lock(&self.shared);
        if !shared.has_standby {
            pool::start_thread("hostline-poll", || self.stand_by())?;
            shared.has_standby = true;
        }
        let entry = Entry { handler, mailbox, is_captured, last_lost: None };
        let key = shared.directory.add(entry, &self.has_entries);
        shared.last_activity = Instant::now();
        drop(shared);
        if !is_captured {
            self.find_leader();
        }
        Ok(Registration { poller: self, key })
    }

    /// Acts on what is on the board, and returns the jobs that the caller must see run.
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

    fn find_leader(&'static self) {
        if !self.spin.is_zero() && !self.has_leader.swap(true, Ordering::AcqRel) {
            pool::spawn(|| self.lead());
        }
    }

    fn lead(&self) {
        while self.await_ring() {
            let mut jobs = self.serve(lock(&self.shared));
            let Some(own) = jobs.pop() else { continue };
            jobs.into_iter().for_each(pool::spawn);
            self.has_leader.store(false, Ordering::Release);
            own();
            if self.has_leader.swap(true, Ordering::AcqRel) {
                return;
            }
        }
        self.has_leader.store(false, Ordering::Release);
    }

    /// Returns false once no ring is expected.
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

    /// Whether a stream waits for the host, or may soon.
    pub fn is_busy(&self) -> bool {
        let mut shared = lock(&self.shared);
        let is_recent = shared.last_activity.elapsed() < BUSY_FOR.max(2 * shared.pause);
        shared.directory.entries().any(|entry| is_recent && entry.is_captured || entry.is_awaited())
    }

    pub(super) fn has_waiting_call(&self) -> bool {
        lock(&self.shared).directory.entries().any(|entry| entry.is_awaited())
    }

    /// For when the driver cannot be asked: waits for the calls that are sure to ring. Returns false
    /// at the deadline.
    pub fn wait_until_quiet(&self, deadline: Deadline) -> bool {
        wait::poll(deadline, || Ok(!self.has_waiting_call())).unwrap_or(false)
    }
}

impl Registration {
    /// Once an eager call's kernels have ended, or its context has died.
    pub fn complete(&self, outcome: Result<()>) {
        if self.poller.needs_attention() {
            self.poller.serve_on_workers(lock(&self.poller.shared));
        }
        let mut shared = lock(&self.poller.shared);
        let entry = shared.directory.get(self.key).expect("it stays until `self` is dropped");
        entry.check_lost();
        match outcome {
            Err(error) => entry.handler.lost(0, Some(error)),
            Ok(()) if entry.last_lost.is_none() && entry.mailbox.silent_runs() > 0 => {
                entry.handler.skipped()
            }
            Ok(()) => {}
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.poller.generation == generation() {
            let mut shared = lock(&self.poller.shared);
            shared.directory.retire(self.poller.board(), self.key);
            self.poller.serve_on_workers(shared);
        }
    }
}
