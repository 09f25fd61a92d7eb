//! Worker threads. A job may block for long, so each gets a thread at once.
//!
//! The next job goes to the worker that went idle last. After a burst the others therefore stay
//! idle, and end after [`IDLE_TIME`].

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::Result;
use hostline_layout::cpu::DefaultFloatMode;

use crate::inherited::follow_main_thread;
use crate::process::PerProcess;
use crate::{lock, wait};
use hostline_layout::error::Kind;

/// With this many jobs running, the next waits for one of them to end.
const MAX_WORKERS: usize = 1024;
/// This many workers never end, so that work can go on even if no more threads can be started.
const MIN_WORKERS: usize = 2;
const IDLE_TIME: Duration = Duration::from_secs(10);
/// If a job has been refused a thread for this long, the program's waits fail with the reason.
const PATIENCE: Duration = Duration::from_millis(500);

pub type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    has_jobs: AtomicBool,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    workers: usize,
    busy: usize,
    parked: Vec<Thread>,
    /// Whether an idle worker is spinning for the next job.
    lingering: bool,
    /// When a thread was first refused to a job that still waits.
    refused: Option<Instant>,
}

static POOL: PerProcess<Pool> = PerProcess::new();
static ON_EXIT: OnceLock<fn()> = OnceLock::new();

thread_local! {
    pub(crate) static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub fn on_worker() -> bool {
    IS_WORKER.get()
}

/// Has each worker call `hook` before it ends, so that an interpreter can free its state.
pub fn set_exit_hook(hook: fn()) {
    _ = ON_EXIT.set(hook);
}

/// Whether no job is running or waiting.
pub fn is_idle() -> bool {
    POOL.existing().map(|pool| lock(&pool.state)).is_none_or(|it| it.busy + it.jobs.len() == 0)
}

/// Runs `job` on a worker. Any thread may call it, and it never waits for another job.
pub fn spawn(job: impl FnOnce() + Send + 'static) {
    let pool = POOL.get();
    let mut state = lock(&pool.state);
    state.jobs.push_back(Box::new(job));
    pool.has_jobs.store(true, Ordering::Relaxed);
    _ = pool.staff(state);
}

/// Fails if a job cannot get a thread. A long wait calls this, since it may be waiting for that job.
pub(crate) fn check_progress() -> Result<()> {
    let Some(pool) = POOL.existing() else { return Ok(()) };
    let state = lock(&pool.state);
    let Some(refused) = state.refused else { return Ok(()) };
    pool.staff(state)
        .or_else(|error| if refused.elapsed() < PATIENCE { Ok(()) } else { Err(error) })
}

/// Fails unless there is a worker, or one can be started. From then on there always is one. An event
/// loop's wait calls this first, since it cannot call [`check_progress`] later.
pub fn ensure_worker() -> Result<()> {
    let pool = POOL.get();
    let state = lock(&pool.state);
    if state.workers > 0 { Ok(()) } else { pool.add_worker(state) }
}

/// Starts a detached thread with a stack as large as a main thread's.
pub fn start_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let body = || {
        let _mode = DefaultFloatMode::enter();
        follow_main_thread();
        body();
    };
    let started = thread::Builder::new().name(name.into()).stack_size(8 << 20).spawn(body);
    started.map(drop).map_err(|error| {
        Kind::Runtime.error(format_args!(
            "hostline cannot start a thread ({error}), so its work cannot go on; raise the limits \
             on processes and address space (ulimit -u, ulimit -v)"
        ))
    })
}

impl Pool {
    /// Wakes or starts a worker, unless enough are about to look for a job.
    fn staff(&'static self, mut state: MutexGuard<State>) -> Result<()> {
        if state.busy + state.parked.len() + state.jobs.len() <= state.workers {
            return Ok(());
        }
        if let Some(worker) = state.parked.pop() {
            drop(state);
            worker.unpark();
        } else if state.workers < MAX_WORKERS {
            self.add_worker(state)?;
        }
        Ok(())
    }

    fn add_worker(&'static self, mut state: MutexGuard<State>) -> Result<()> {
        state.workers += 1;
        drop(state);
        start_thread("hostline-worker", || self.work()).inspect_err(|_| {
            let mut state = lock(&self.state);
            state.workers -= 1;
            state.refused.get_or_insert_with(Instant::now);
        })
    }

    fn work(&self) {
        IS_WORKER.set(true);
        let (me, mut state) = (thread::current(), lock(&self.state));
        loop {
            while let Some(job) = state.jobs.pop_front() {
                self.has_jobs.store(!state.jobs.is_empty(), Ordering::Relaxed);
                state.refused = state.refused.filter(|_| !state.jobs.is_empty());
                state.busy += 1;
                drop(state);
                // The panic is printed, and what the job held is released by unwinding.
                _ = catch_unwind(AssertUnwindSafe(job));
                state = lock(&self.state);
                state.busy -= 1;
            }
            if !std::mem::replace(&mut state.lingering, true) {
                drop(state);
                // One idle worker stays awake for a moment, which saves the next job a wake-up.
                wait::spin(2 * wait::SPIN, || self.has_jobs.load(Ordering::Relaxed));
                state = lock(&self.state);
                state.lingering = false;
            }
            if !state.jobs.is_empty() {
                continue;
            }
            state.parked.push(me.clone());
            let (may_end, since) = (state.workers > MIN_WORKERS, Instant::now());
            drop(state);
            follow_main_thread();
            if may_end {
                thread::park_timeout(IDLE_TIME)
            } else {
                thread::park()
            }
            state = lock(&self.state);
            let Some(place) = state.parked.iter().rposition(|it| it.id() == me.id()) else {
                continue;
            };
            state.parked.remove(place);
            if state.workers > MIN_WORKERS && state.jobs.is_empty() && since.elapsed() >= IDLE_TIME
            {
                state.workers -= 1;
                drop(state);
                return ON_EXIT.get().map_or((), |hook| hook());
            }
        }
    }
}
