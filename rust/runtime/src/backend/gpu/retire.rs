//! Giving memory, streams, events and graphs back to the driver.
//!
//! Queued work keeps what it uses until its timepoint is reached, so hostline's own work is done
//! with whatever is dropped. But a drop can run where no driver call is allowed. So it only adds
//! an entry to its GPU's [`RetireList`], and one thread, the reaper, empties the lists of all GPUs.
//!
//! | Entry | Example | When the reaper gives it back |
//! |---|---|---|
//! | prompt | An event, or memory of the pool | At once, since that waits for nothing |
//! | blocking | Pinned or mapped memory | At a quiet moment |
//! | lent | Memory that another library has seen | After a [wait for every GPU](super::whole_gpu) |
//!
//! A blocking free waits for every stream, and may hold up other threads' driver calls meanwhile.
//! If a stream is waiting for a function that calls the driver, that is a deadlock until
//! `max_stall`. So the reaper looks for a *quiet* moment, in which no call is queued or expected,
//! and no [`FreePause`] exists.
//!
//! A wait for every GPU is a blocking free too, so the reaper makes one only once [`LENT_CAP`] is
//! passed. Past [`HELD_CAP`], or when a thread asks through [`flush`], the work is *urgent*: any
//! moment in which no stream waits for the host will do, and after [`wait::PATIENCE`] any moment at all.
//!
//! Locks: `RECLAIMING` is taken before a list's lock. No entry runs under a list's lock.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

use anyhow::Result;

use super::whole_gpu::{self, Moment};
use super::{Context, Driver, system};
use crate::Deadline;
use crate::threads::process::PerProcess;
use crate::threads::reaper::Reaper;
use crate::threads::{lock, wait};

/// With more lent memory held than this, the reaper waits for the GPUs at the next quiet moment.
const LENT_CAP: usize = 256 << 20;
/// With more memory than this in lent and blocking entries, allocations wait for the reaper.
const HELD_CAP: usize = 2 << 30;
/// An entry counts as at least this many bytes, so that the caps also bound the number of entries.
const SMALLEST_ENTRY: usize = 16 << 10;

/// The bytes in the lent and in the blocking entries of all GPUs.
static LENT_BYTES: AtomicUsize = AtomicUsize::new(0);
static BLOCKING_BYTES: AtomicUsize = AtomicUsize::new(0);

/// How many [`FreePause`]s exist.
static PAUSES: AtomicUsize = AtomicUsize::new(0);

/// While this exists, no moment is quiet. Hold one round a kernel that waits for the host and is
/// not a call's, since the reaper cannot see such a kernel.
pub struct FreePause(());

impl FreePause {
    pub fn begin() -> FreePause {
        PAUSES.fetch_add(1, SeqCst);
        FreePause(())
    }
}

impl Drop for FreePause {
    fn drop(&mut self) {
        PAUSES.fetch_sub(1, SeqCst);
    }
}

/// Asks the reaper to empty the lists, and is set once it has. Dropping it withdraws the request.
type FlushRequest = Arc<AtomicBool>;

/// The reaper's items are flush requests. An empty or withdrawn one only wakes the reaper.
static REAPER: Reaper<Weak<AtomicBool>> = Reaper::new(reap);

type Release = Box<dyn FnOnce(&dyn Driver) + Send>;
type Then = Box<dyn FnOnce() + Send>;

/// What one GPU has yet to give back. Once the driver is closed, by a fork or by the exit, entries
/// stay here for good, because the GPU may still be using what they own.
#[derive(Default)]
pub(super) struct RetireList(PerProcess<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    prompt: Vec<Release>,
    /// Addresses that go back to the pool. They are prompt too.
    pooled: Vec<usize>,
    /// Frees that may wait for every stream. Each entry has the number of bytes that it frees.
    blocking: Vec<(usize, Release)>,
    /// Lent memory, oldest first. Each entry has the moment of its drop and its number of bytes.
    lent: VecDeque<(Moment, usize, Then)>,
}

/// Any thread may call these, the driver's own threads included. None of them blocks.
impl Context {
    /// Has the reaper run `release` with this context current. It must not wait for a GPU.
    pub(super) fn release(&self, release: impl FnOnce(&dyn Driver) + Send + 'static) {
        self.entries().prompt.push(Box::new(release));
        wake_reaper();
    }

    /// Has the reaper return memory to the pool.
    ///
    /// # Safety
    /// The address is from [`Driver::allocate_pooled`], and no work uses it any more.
    pub(super) unsafe fn release_to_pool(&self, address: usize) {
        self.entries().pooled.push(address);
        wake_reaper();
    }

    /// Like [`Context::release`], for a free of `nbytes` that may wait for every stream.
    pub(super) fn release_when_quiet(
        &self,
        nbytes: usize,
        release: impl FnOnce(&dyn Driver) + Send + 'static,
    ) {
        let nbytes = nbytes.max(SMALLEST_ENTRY);
        BLOCKING_BYTES.fetch_add(nbytes, SeqCst);
        self.entries().blocking.push((nbytes, Box::new(release)));
        wake_reaper();
    }

    /// Runs `then` once all the work that is now on any GPU has ended, whoever queued it. `then`
    /// owns `nbytes` of memory that was lent. It runs on any thread, and must not block.
    pub(super) fn hold_lent(&self, nbytes: usize, then: Then) {
        let nbytes = nbytes.max(SMALLEST_ENTRY);
        LENT_BYTES.fetch_add(nbytes, SeqCst);
        let mut entries = self.entries();
        entries.lent.push_back((Moment::now(), nbytes, then));
        drop(entries);
        if LENT_BYTES.load(SeqCst) > LENT_CAP || is_over_held_cap() {
            wake_reaper();
        }
    }

    /// Like [`Context::hold_lent`], but the wait for the GPUs is urgent. This is the last resort
    /// for learning that work has ended, when no event can be recorded after it.
    pub(super) fn after_gpu_wait(&self, then: Then) {
        let request = FlushRequest::default();
        let pending = Arc::downgrade(&request);
        let then = move || {
            then();
            drop(request);
        };
        self.hold_lent(0, Box::new(then));
        REAPER.defer(pending);
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        lock(self.retired.0.get())
    }
}

fn wake_reaper() {
    if system::is_open() {
        REAPER.defer(Weak::new());
    }
}

/// Whether so much memory is held that an allocation must [`flush`] first.
pub(super) fn is_over_held_cap() -> bool {
    LENT_BYTES.load(SeqCst) + BLOCKING_BYTES.load(SeqCst) > HELD_CAP
}

/// Waits until the reaper has given back all that was dropped before this call. That can wait for
/// every GPU, so no host function may call it. It is legal during a capture, and Ctrl-C ends it.
pub(super) fn flush() -> Result<()> {
    let request = FlushRequest::default();
    REAPER.defer(Arc::downgrade(&request));
    let is_done = || REAPER.start().map(|()| request.load(SeqCst) || !system::is_open());
    wait::poll(Deadline::NEVER, is_done).map(drop)
}

/// Runs the lent entries that the finished waits for whole GPUs have made safe.
pub(super) fn reclaim_lent() {
    // Without this lock, a flush could return while another thread still runs an older entry.
    static RECLAIMING: Mutex<()> = Mutex::new(());
    if LENT_BYTES.load(SeqCst) == 0 {
        return;
    }
    let (_reclaiming, finished) = (lock(&RECLAIMING), whole_gpu::all_finished_before());
    for context in Context::all_open() {
        let mut entries = context.entries();
        let count = entries.lent.partition_point(|(dropped, ..)| *dropped < finished);
        let safe = Vec::from_iter(entries.lent.drain(..count));
        drop(entries);
        for (_, nbytes, then) in safe {
            then();
            LENT_BYTES.fetch_sub(nbytes, SeqCst);
        }
    }
}

/// One round of the reaper.
fn reap(mut requests: Vec<Weak<AtomicBool>>) {
    static URGENT_SINCE: Mutex<Option<Instant>> = Mutex::new(None);
    requests.retain(|request| request.strong_count() > 0);
    let mut urgent_since = lock(&URGENT_SINCE);
    let is_urgent = !requests.is_empty() || is_over_held_cap();
    *urgent_since = is_urgent.then(|| urgent_since.unwrap_or_else(Instant::now));
    if empty_lists(*urgent_since) {
        *urgent_since = None;
        requests.iter().filter_map(Weak::upgrade).for_each(|done| done.store(true, SeqCst));
    } else if system::is_open() {
        requests.into_iter().for_each(|request| REAPER.defer(request));
        wake_reaper();
    }
}

/// Gives back all that is due. Returns false if some of it has to wait for a better moment.
fn empty_lists(urgent_since: Option<Instant>) -> bool {
    let may_block = || match urgent_since {
        None => PAUSES.load(SeqCst) == 0 && !Context::all_open().any(|it| it.poller().is_busy()),
        Some(since) if since.elapsed() >= wait::PATIENCE => true,
        Some(_) => !Context::all_open().any(|gpu| gpu.has_waiting_call()),
    };
    let lent_cap = if urgent_since.is_some() { 0 } else { LENT_CAP };
    Context::all_open().for_each(Context::run_prompt);
    if LENT_BYTES.load(SeqCst) > lent_cap {
        if !may_block() {
            return false;
        }
        whole_gpu::wait_for_all();
        reclaim_lent();
    }
    // The lent entries have now dropped their memory, which has made entries of the other kinds.
    Context::all_open().for_each(Context::run_prompt);
    Context::all_open().all(|gpu| gpu.run_blocking(&may_block))
}

impl Context {
    fn run_prompt(&self) {
        let Ok(_entered) = self.enter_relaxed() else { return };
        let mut entries = self.entries();
        let (prompt, pooled) =
            (std::mem::take(&mut entries.prompt), std::mem::take(&mut entries.pooled));
        drop(entries);
        let driver = self.driver();
        prompt.into_iter().for_each(|release| release(driver));
        for &address in &pooled {
            // SAFETY: the caller of `release_to_pool` has vouched for the address.
            unsafe { driver.free_pooled(&self.memory_stream, address) };
        }
        if !pooled.is_empty() {
            _ = driver.trim_pool(self.index(), &self.memory_stream);
        }
    }

    /// Runs the blocking frees, and returns false if it stopped early. A call can arrive during any
    /// of the frees, so `may_block` is asked before each.
    fn run_blocking(&self, may_block: &dyn Fn() -> bool) -> bool {
        let Ok(_entered) = self.enter_relaxed() else { return true };
        while !self.entries().blocking.is_empty() {
            if !may_block() || !system::is_open() {
                return false;
            }
            let (nbytes, release) = self.entries().blocking.pop().expect("only the reaper pops");
            release(self.driver());
            BLOCKING_BYTES.fetch_sub(nbytes, SeqCst);
        }
        true
    }
}
