//! Threads that help with large copies. They start on first need, and end after a while without.
//!
//! A caller works on its own job from the start, and waits only for parts that a helper has begun.
//! Helpers take one part at a time from each job in turn, so callers share them evenly.
//!
//! A job's parts are divided into one *share* for each thread. A thread does its own share first,
//! and then what is left of the others. So when the same arrays are copied again, each thread finds
//! its bytes in its own core's cache.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};
use std::{hint, mem, process, ptr};

use anyhow::Result;

use super::plan::SCRATCH_BYTES;
use super::{DefaultFloatMode, HostMemory, Interrupt};

/// How long a caller spins for the last parts, and a helper for the next job, before it sleeps.
pub const SPIN: Duration = Duration::from_micros(50);
/// How long a helper sleeps before it ends.
const IDLE: Duration = Duration::from_secs(2);

/// Takes the number of a part, and the thread's scratch memory.
type Work<'a> = dyn Fn(usize, *mut u8) + Sync + 'a;

struct Job {
    /// The work is borrowed from the caller, so it may be called only for a part that is not yet
    /// finished.
    work: *const Work<'static>,
    parts: usize,
    shares: Vec<Share>,
    most_helpers: usize,
    started: AtomicUsize,
    finished: AtomicUsize,
    /// How many helpers are working on the job. It changes only under the pool's lock.
    helpers: AtomicUsize,
    /// Set before the caller sleeps. Only then does a helper make the system call that wakes it.
    caller_sleeps: AtomicBool,
    caller: (Mutex<()>, Condvar),
}

/// The parts from `next` up to `end` have not been begun.
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl Share {
    fn take_part(&self) -> Option<usize> {
        self.next.fetch_update(Relaxed, Relaxed, |next| (next < self.end).then_some(next + 1)).ok()
    }
}

// SAFETY: `work` is `Sync`, and `run` outlives every call of it.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// Does a part, and returns false if none was left. `thread` is 0 for the caller, and another
    /// number for each helper.
    fn do_part(&self, thread: usize, scratch: *mut u8) -> bool {
        if self.started.fetch_add(1, Relaxed) >= self.parts {
            return false;
        }
        let (earlier, from_own) = self.shares.split_at(thread % self.shares.len());
        let part = from_own.iter().chain(earlier).find_map(Share::take_part);
        // SAFETY: this part is unfinished, so `run` has not returned.
        unsafe { (*self.work)(part.expect("`started` admits one taker for each part"), scratch) };
        if self.finished.fetch_add(1, SeqCst) + 1 == self.parts && self.caller_sleeps.load(SeqCst) {
            let _asleep_or_yet_to_look = lock(&self.caller.0);
            self.caller.1.notify_one();
        }
        true
    }

    /// Lets no more parts begin, and waits for those that have.
    fn close(&self) {
        let never_begun = self.parts.saturating_sub(self.started.swap(self.parts, Relaxed));
        self.finished.fetch_add(never_begun, SeqCst);
        let is_running = || self.finished.load(SeqCst) < self.parts;
        spin_while(is_running);
        if is_running() {
            // Either the last part's thread sees this flag, or this thread sees that part finished.
            self.caller_sleeps.store(true, SeqCst);
            drop(self.caller.1.wait_while(lock(&self.caller.0), |()| is_running()));
        }
    }
}

/// Closes a job when its caller leaves, also by an error or a panic.
struct Closing<'a>(&'a Job);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Spins for at most [`SPIN`]. It soon starts to yield, since the system may have put the thread
/// that it waits for on the same core.
fn spin_while(condition: impl Fn() -> bool) {
    const WITHOUT_YIELDING: Duration = Duration::from_micros(5);
    let mut start = None;
    while condition() {
        match start.get_or_insert_with(Instant::now).elapsed() {
            time if time < WITHOUT_YIELDING => hint::spin_loop(),
            time if time < SPIN => thread::yield_now(),
            _ => return,
        }
    }
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Arc<Job>>,
    /// The numbers of the helpers that are running. They start from 1.
    helpers: BTreeSet<usize>,
    /// How many helpers are asleep. Waking is a system call, which is skipped if none is.
    sleepers: usize,
}

#[derive(Default)]
struct Pool {
    process: u32,
    state: Mutex<State>,
    has_jobs: Condvar,
    /// How many jobs have ever been offered. It changes only under the lock.
    offers: AtomicUsize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// The child of a `fork` has none of the helpers, and perhaps a held lock, so it gets a new pool.
    /// A fork handler would not do, since a fork that is already under way skips a new one.
    fn of(process: u32) -> &'static Pool {
        static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());
        let known = POOL.load(Acquire);
        // SAFETY: pools are never freed.
        if let Some(pool) = unsafe { known.as_ref() }.filter(|pool| pool.process == process) {
            return pool;
        }
        let fresh = Box::new(Pool { process, ..Pool::default() });
        // A thread that loses this race leaks a few bytes, and takes the winner's pool.
        _ = POOL.compare_exchange(known, Box::into_raw(fresh), AcqRel, Acquire);
        Pool::of(process)
    }

    fn offer(&'static self, job: Arc<Job>) {
        let mut state = lock(&self.state);
        let wanted = job.most_helpers;
        state.jobs.push_back(job);
        // Without memory or a thread to spare, the job is done by fewer.
        for number in 1..=wanted {
            if !state.helpers.contains(&number) && self.start_helper(number).is_ok() {
                state.helpers.insert(number);
            }
        }
        let to_wake = wanted.min(state.sleepers);
        // Spinning helpers ask for the lock as soon as this count changes, so it changes last.
        self.offers.fetch_add(1, Relaxed);
        drop(state);
        (0..to_wake).for_each(|_| self.has_jobs.notify_one());
    }

    fn start_helper(&'static self, number: usize) -> Result<()> {
        let scratch = HostMemory::new(SCRATCH_BYTES, true)?;
        thread::Builder::new()
            .name("hostline-copy".into())
            .spawn(move || self.help(number, &scratch))?;
        Ok(())
    }

    /// Waits for the next job, and also returns whether one came before the helper's idle time ran
    /// out.
    fn wait_for_offer<'a>(&'a self, state: MutexGuard<'a, State>) -> (MutexGuard<'a, State>, bool) {
        let seen = self.offers.load(Relaxed);
        let is_idle = || self.offers.load(Relaxed) == seen;
        drop(state);
        spin_while(is_idle);
        let mut state = lock(&self.state);
        state.sleepers += 1;
        let woken = self.has_jobs.wait_timeout_while(state, IDLE, |_| is_idle());
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;
        (state, !is_idle())
    }

    fn help(&self, number: usize, scratch: &HostMemory) {
        let _mode = DefaultFloatMode::enter();
        let mut state = lock(&self.state);
        loop {
            state.jobs.retain(|job| job.started.load(Relaxed) < job.parts);
            let open =
                state.jobs.iter().position(|job| job.helpers.load(Relaxed) < job.most_helpers);
            let Some(job) = open.and_then(|index| state.jobs.remove(index)) else {
                let was_offered;
                (state, was_offered) = self.wait_for_offer(state);
                if !was_offered {
                    state.helpers.remove(&number);
                    return;
                }
                continue;
            };
            state.jobs.push_back(job.clone());
            job.helpers.fetch_add(1, Relaxed);
            let (is_only_job, offers) = (state.jobs.len() == 1, self.offers.load(Relaxed));
            drop(state);
            // While no other job wants a turn, the next part needs no lock.
            while job.do_part(number, scratch.as_ptr())
                && is_only_job
                && self.offers.load(Relaxed) == offers
            {}
            state = lock(&self.state);
            job.helpers.fetch_sub(1, Relaxed);
        }
    }
}

/// How many CPUs this thread may run on, which can be fewer than when the settings were read. Asking
/// the system would slow a burst of small copies, so each thread keeps its answer for a moment.
fn allowed_cpus() -> usize {
    const KEPT: Duration = Duration::from_millis(1);
    thread_local!(static LAST: Cell<Option<(Instant, usize)>> = const { Cell::new(None) });
    let recent = LAST.get().filter(|(asked, _)| asked.elapsed() < KEPT);
    let answer = recent.unwrap_or_else(|| (Instant::now(), read_affinity()));
    LAST.set(Some(answer));
    answer.1
}

fn read_affinity() -> usize {
    // SAFETY: an empty set is all zeros, and the call writes no more than its size.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        match libc::sched_getaffinity(0, size_of_val(&set), &mut set) {
            0 => libc::CPU_COUNT(&set) as usize,
            _ => usize::MAX,
        }
    }
}

/// Calls `work` once for each part, and returns when all are done, or when interrupted. `work` must
/// not panic, and a part may be done twice.
///
/// Share `n` has the parts from `bounds[n]` up to `bounds[n + 1]`, and the first bound is 0. There
/// is at most one thread for each share, this one included.
pub fn run(
    bounds: &[usize],
    scratch: *mut u8,
    work: &Work<'_>,
    interrupt: &mut Interrupt,
) -> Result<()> {
    let share = |bounds: &[usize]| Share { next: bounds[0].into(), end: bounds[1] };
    let threads = bounds.len() - 1;
    let job = Arc::new(Job {
        // SAFETY: only the lifetime changes, and `closing` below keeps every use within it.
        work: unsafe { mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
        parts: bounds[threads],
        shares: bounds.windows(2).map(share).collect(),
        most_helpers: threads.min(allowed_cpus()) - 1,
        started: AtomicUsize::new(0),
        finished: AtomicUsize::new(0),
        helpers: AtomicUsize::new(0),
        caller_sleeps: AtomicBool::new(false),
        caller: Default::default(),
    });
    let (closing, process) = (Closing(&job), process::id());
    if job.most_helpers > 0 {
        Pool::of(process).offer(job.clone());
    }
    while job.do_part(0, scratch) {
        let was_asked = interrupt.poll();
        // The caller's check runs signal handlers. If one forks, the child has no helpers to wait
        // for, and lacks their parts.
        if !matches!(was_asked, Ok(false)) && process::id() != process {
            mem::forget(closing);
            return was_asked.and_then(|_| run(bounds, scratch, work, interrupt));
        }
        was_asked?;
    }
    Ok(())
}
