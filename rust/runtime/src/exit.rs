//! The end of the process, in two steps.
//!
//! 1. [`finish_work`] waits for the work that is queued. It drops nothing, so it may be repeated.
//! 2. [`shut_down`] fails what is left, names it on stderr, and lets go of all that it held.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;

use crate::backend::gpu;
use crate::settings::default_max_stall;
use crate::threads::process::PerProcess;
use crate::threads::streams::{add_exit_timeline, unfinished_at_exit, unfinished_in_background};
use crate::threads::timeline::{Timepoint, wait_for_all};
use crate::threads::wait::INTERRUPT_PERIOD;
use crate::threads::watchdog::{self, Subject};
use crate::threads::{lock, pool, process, queue, wait};
use crate::{Deadline, Kind, failure, ops, profile};

/// How long the exit waits while nothing runs, and how long an abrupt exit waits in all.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long each last step of the exit may take, such as letting go of failed work.
pub const STEP: Duration = Duration::from_millis(500);
/// A GPU shows no progress until all its work has ended, so it gets this many times `max_stall`.
const GPU_STALLS: u32 = 20;

/// How the program has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Its queued work runs to the end.
    Normal,
    /// By Ctrl-C or an uncaught exception. Its queued work gets [`PATIENCE`] in all.
    Abrupt,
}

#[derive(Default)]
struct Exit {
    /// Set by the first abrupt ending, and shared by all later waits.
    deadline: OnceLock<Deadline>,
    /// The work that an earlier wait has given up on.
    given_up: Mutex<Vec<Timepoint>>,
    is_interrupted: AtomicBool,
    outcome: OnceLock<Outcome>,
}

static EXIT: PerProcess<Exit> = PerProcess::new();

/// Waits for the work that is queued now, on every device, and for what follows from it. It gives
/// up after [`PATIENCE`] in which nothing runs. Only an interruption is returned as an error,
/// and no later call waits at all then. Call it holding no lock that a function needs.
///
/// Once `main` has returned, the driver may be gone already: call [`gpu::close`] first.
pub fn finish_work(ending: Ending) -> Result<()> {
    let exit = EXIT.get();
    if ending == Ending::Abrupt {
        exit.deadline.get_or_init(|| Deadline::after(PATIENCE));
    }
    if process::is_exiting() || exit.is_interrupted.load(Relaxed) {
        return Ok(());
    }
    // Work that an earlier wait has given up on gets no second wait, unless it runs by now.
    let (unfinished, given_up) = (unfinished_at_exit(), lock(&exit.given_up).clone());
    let is_given_up = |work: &Timepoint| given_up.iter().any(|old| old.includes(work));
    let is_hopeless = !unfinished.is_empty() && unfinished.iter().all(is_given_up);
    let patience = if is_hopeless { 3 * INTERRUPT_PERIOD } else { PATIENCE };
    watchdog::set_exit_waiting(true);
    let finished =
        wait_in_rounds(patience, exit.deadline.get().copied().unwrap_or(Deadline::NEVER));
    watchdog::set_exit_waiting(false);
    if !matches!(finished, Ok(true)) {
        *lock(&exit.given_up) = unfinished_at_exit();
    }
    match finished {
        Err(error) if Kind::of(&error) == Kind::Interrupted => {
            exit.is_interrupted.store(true, Relaxed);
            Err(error)
        }
        _ => Ok(()),
    }
}

/// Each round waits only for what is queued when it begins, so a thread that keeps queuing work
/// cannot hold up the exit for ever. Returns false if it gives up.
fn wait_in_rounds(patience: Duration, deadline: Deadline) -> Result<bool> {
    let wait_for_everything = |deadline| -> Result<bool> {
        let on_gpus = watch_gpus();
        Ok(wait_while_running(&unfinished_at_exit(), on_gpus.as_ref(), patience, deadline)?
            // The streams have now passed their notifications.
            && wait_while_running(&unfinished_in_background(), None, patience, deadline)?)
    };
    // The second time is for what functions and done callbacks have queued meanwhile.
    Ok(wait_for_everything(deadline)?
        && wait_for_everything(deadline.min(Deadline::after(PATIENCE)))?)
}

/// A timepoint that is reached once the GPUs on which hostline has work are idle.
fn watch_gpus() -> Option<Timepoint> {
    let ticket = gpu::has_work().then(|| add_exit_timeline().issue())?;
    let timepoint = ticket.timepoint();
    pool::spawn(move || {
        gpu::wait_for_work();
        drop(ticket);
    });
    Some(timepoint)
}

/// Waits for `work` for as long as something runs. Returns false after `patience` in which nothing
/// has run, or at the deadline.
fn wait_while_running(
    work: &[Timepoint],
    on_gpus: Option<&Timepoint>,
    patience: Duration,
    deadline: Deadline,
) -> Result<bool> {
    let distance = || work.iter().map(Timepoint::distance).sum::<u64>();
    // Periods are counted in place of reading a clock, so time spent stopped does not count.
    let (mut left, mut since_progress, mut since_running) =
        (distance(), Duration::ZERO, Duration::ZERO);
    let mut alarms = 0;
    while !wait_for_all(work, deadline.min(Deadline::after(INTERRUPT_PERIOD)))? {
        let has_progressed = std::mem::replace(&mut left, distance()) > left;
        since_progress =
            if has_progressed { Duration::ZERO } else { since_progress + INTERRUPT_PERIOD };
        since_running += INTERRUPT_PERIOD;
        if has_progressed || is_running(on_gpus, since_progress, &mut alarms) {
            since_running = Duration::ZERO;
        }
        if since_running >= patience || deadline.remaining().is_zero() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether any work is under way. A function has its own alarm. Work with none, such as a copy or
/// a done callback, counts as stuck after the default `max_stall` with no progress.
///
/// Only the watchdog's first `alarms` count, and that number stops rising once the awaited work is
/// stuck. A daemon thread that keeps making calls would otherwise hold up the exit for ever.
fn is_running(on_gpus: Option<&Timepoint>, since_progress: Duration, alarms: &mut u64) -> bool {
    let max_stall = Duration::from_secs_f64(default_max_stall());
    let has_gpu_work = on_gpus.is_some_and(|it| !it.is_reached());
    if has_gpu_work || since_progress < max_stall.max(PATIENCE) {
        *alarms = watchdog::alarms_set();
    }
    let is_host_busy = || queue::is_any_running() || !ops::are_all_idle();
    // The host cannot tell a GPU that computes from one that waits for a semaphore.
    let is_gpu_busy = || has_gpu_work && !watchdog::is_timing(Subject::WaitForSignal, *alarms);
    watchdog::is_timing(Subject::Function, *alarms)
        || since_progress < max_stall && is_host_busy()
        || since_progress < GPU_STALLS * max_stall && is_gpu_busy()
}

/// What [`shut_down`] has found.
#[derive(Clone, Copy)]
pub struct Outcome {
    /// Work has failed with no plan for that, and the program was never told; or the wait for the
    /// work was interrupted. Work that [`shut_down`] itself drops does not count.
    pub has_failed: bool,
    /// No function is still running, so none holds the embedder's objects.
    pub is_idle: bool,
}

/// Fails all unfinished work and every later call. No function starts afterwards, and the GPUs'
/// driver is called no more. Call it holding no lock that a function needs. It may be repeated.
pub fn shut_down() -> Outcome {
    *process::once(&EXIT.get().outcome, drop_the_rest)
}

fn drop_the_rest() -> Outcome {
    gpu::collect_failures();
    let has_failed = EXIT.get().is_interrupted.load(Relaxed) || failure::has_unplanned();
    process::begin_exit();
    watchdog::expire_all();
    // What these refer to, such as a script's globals, can now be finalised. Operations that wait
    // for a semaphore are failed here.
    process::let_go_of_all();
    _ = wait_in_rounds(STEP, Deadline::after(STEP));
    profile::flush_all();
    process::let_go_of_all();
    gpu::close(Deadline::after(STEP));
    failure::print_unseen();
    // A worker lets go of what it ran only just after the work shows as done.
    let is_idle = wait::poll(Deadline::after(STEP), || Ok(pool::is_idle())).unwrap_or(false);
    Outcome { has_failed, is_idle }
}
