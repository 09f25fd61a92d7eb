//! Waits that end at a deadline and that the embedder can interrupt.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering, fence};
use std::sync::{Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{lock, pool};
use hostline_layout::{fail, require};

/// The longest that a wait goes without asking whether it is interrupted.
pub const INTERRUPT_PERIOD: Duration = Duration::from_millis(40);
/// How long a wait spins before it sleeps. Sleeping and being woken costs about as much, so spinning
/// first at most doubles the cost.
pub const SPIN: Duration = Duration::from_micros(60);
/// No wait spins for longer than this, even while what it waits for makes progress.
pub const LONGEST_SPIN: Duration = Duration::from_millis(1);

/// How long hostline waits for its own work to give back memory before it goes on without it.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// How many times a spin checks its condition between two yields.
const FEWEST_LOOKS: u32 = 8;
const MOST_LOOKS: u32 = 1024;
/// A yield that takes longer than this has let another thread run.
const IDLE_YIELD: Duration = Duration::from_micros(2);

/// A thread that oversleeps by this much has been stopped, or has had no CPU at all.
const STOP: Duration = Duration::from_millis(250);

/// Whether a sleep that took `slept` in place of `planned` shows that the process was stopped, as
/// by Ctrl-Z or a debugger. No time limit counts such a sleep.
pub(crate) fn was_stopped(slept: Duration, planned: Duration) -> bool {
    slept > planned + STOP
}

static INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// Has every long wait call `interrupted` now and then, on the waiting thread and under no lock.
/// When it returns true, the wait fails with `Kind::Interrupted`.
pub fn set_interrupt_check(interrupted: fn() -> bool) {
    _ = INTERRUPTED.set(interrupted);
}

pub fn check_interrupt() -> Result<()> {
    require!(
        !INTERRUPTED.get().is_some_and(|check| check()),
        Interrupted,
        "a wait was interrupted"
    );
    Ok(())
}

thread_local! {
    /// How long this thread has waited since it last checked for an interruption. It is kept across
    /// waits, so that Ctrl-C also ends a long run of short ones.
    static WAITED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Fails if the wait is interrupted or can never end. It checks once in each [`INTERRUPT_PERIOD`].
fn check_may_go_on() -> Result<()> {
    if WAITED.get() < INTERRUPT_PERIOD {
        return Ok(());
    }
    WAITED.set(Duration::ZERO);
    check_interrupt()?;
    // A shortage of threads is raised in the program's own wait, not inside the work that it awaits.
    if pool::on_worker() { Ok(()) } else { pool::check_progress() }
}

/// When a wait gives up.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Deadline = Deadline(None);

    pub fn after(time: Duration) -> Deadline {
        Deadline(Instant::now().checked_add(time))
    }

    /// From a user's `timeout`; `None` and infinity never expire.
    pub fn from_timeout(seconds: Option<f64>) -> Result<Deadline> {
        match seconds {
            None => Ok(Deadline::NEVER),
            Some(seconds @ 0.0..) => {
                Ok(Duration::try_from_secs_f64(seconds).map_or(Deadline::NEVER, Deadline::after))
            }
            Some(seconds) => {
                fail!(Value, "timeout is {seconds}; give seconds from 0 up, or None for no limit")
            }
        }
    }

    pub fn remaining(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    /// The earlier of the two.
    pub fn min(self, other: Deadline) -> Deadline {
        Deadline(self.0.into_iter().chain(other.0).min())
    }

    /// Runs `sleep`, which is meant to take at most `time`. If the process is stopped meanwhile, the
    /// deadline moves back by as long as the sleep took.
    fn sleep(&mut self, time: Duration, sleep: impl FnOnce(Duration)) {
        let (time, start) = (time.min(self.remaining()), Instant::now());
        sleep(time);
        let slept = start.elapsed();
        WAITED.set(WAITED.get() + slept);
        if was_stopped(slept, time) {
            self.0 = self.0.and_then(|end| end.checked_add(slept));
        }
    }
}

/// Spins for at most `time` until `ready`. It yields, since what it waits for may need this core.
pub fn spin(time: Duration, mut ready: impl FnMut() -> bool) -> bool {
    thread_local!(static LOOKS: Cell<u32> = const { Cell::new(FEWEST_LOOKS) });
    let mut start = None;
    loop {
        for _ in 0..if time.is_zero() { 1 } else { LOOKS.get() } {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        let now = Instant::now();
        if now - *start.get_or_insert(now) >= time {
            return false;
        }
        std::thread::yield_now();
        // A yield delays the next look, so it grows rare while no other thread wants this core.
        let is_alone = now.elapsed() < IDLE_YIELD;
        LOOKS.set(if is_alone { (2 * LOOKS.get()).min(MOST_LOOKS) } else { FEWEST_LOOKS });
    }
}

/// As [`spin`], but sleeps for `nap` between looks.
pub fn nap(time: Duration, nap: Duration, mut ready: impl FnMut() -> bool) -> bool {
    // SAFETY: it changes only how late this thread's timers may fire, which is 50 µs by default.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1) };
    let end = Deadline::after(time);
    while !ready() {
        if end.remaining().is_zero() {
            return false;
        }
        std::thread::sleep(nap);
    }
    true
}

/// Waits for something that wakes nobody, such as a GPU, by asking `ready` again and again. Returns
/// false at the deadline. Each nap is a small share of the time waited so far.
pub fn poll(mut deadline: Deadline, mut ready: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !ready()? {
        if deadline.remaining().is_zero() {
            return Ok(false);
        }
        check_may_go_on()?;
        match start.elapsed() {
            waited if waited < LONGEST_SPIN => deadline.sleep(waited, |_| std::thread::yield_now()),
            waited => deadline.sleep((waited / 64).min(LONGEST_SPIN), std::thread::sleep),
        }
    }
    Ok(true)
}

/// Wakes the threads that wait for a condition kept elsewhere. It costs a fence if none waits.
#[derive(Default)]
pub struct Notifier {
    sleepers: AtomicUsize,
    notices: Mutex<u64>,
    noticed: Condvar,
}

impl Notifier {
    /// Call it after changing the condition.
    pub fn notify(&self) {
        fence(Ordering::SeqCst);
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            *lock(&self.notices) += 1;
            self.noticed.notify_all();
        }
    }

    /// Returns false at the deadline. `ready` runs under no lock.
    pub fn wait(&self, deadline: Deadline, mut ready: impl FnMut() -> bool) -> Result<bool> {
        if ready() || spin(SPIN.min(deadline.remaining()), &mut ready) {
            return Ok(true);
        }
        self.sleep(deadline, ready)
    }

    /// As [`Notifier::wait`], for a caller that has already spun.
    pub fn sleep(&self, deadline: Deadline, ready: impl FnMut() -> bool) -> Result<bool> {
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        let outcome = self.sleep_counted(deadline, ready);
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    fn sleep_counted(
        &self,
        mut deadline: Deadline,
        mut ready: impl FnMut() -> bool,
    ) -> Result<bool> {
        loop {
            fence(Ordering::SeqCst);
            let seen = *lock(&self.notices);
            if ready() {
                return Ok(true);
            }
            if deadline.remaining().is_zero() {
                return Ok(false);
            }
            check_may_go_on()?;
            deadline.sleep(INTERRUPT_PERIOD.saturating_sub(WAITED.get()), |time| {
                drop(
                    self.noticed.wait_timeout_while(lock(&self.notices), time, |now| *now == seen),
                );
            });
        }
    }
}
