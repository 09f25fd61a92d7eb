//! Alarms for what must not wait for ever.
//!
//! Setting an alarm reads no clock and usually wakes nobody, since nearly all are cancelled within
//! microseconds. The watchdog's thread wakes once a *tick* while alarms are in use, and takes the
//! time that it has slept off each alarm that was already set when it fell asleep. So an alarm never
//! rings early, and rings at most one tick late. Time in which the process was stopped, by Ctrl-Z
//! or a debugger, is not taken off.
//!
//! The thread takes no interpreter lock and makes no CUDA call, so nothing can hold it up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::{PerProcess, generation};
use crate::wait::{INTERRUPT_PERIOD, was_stopped};
use crate::{lock, pool};

/// A tick is at most this share of the shortest limit in use, and at most [`INTERRUPT_PERIOD`].
const TICKS_A_LIMIT: u32 = 8;

/// What an alarm is set for.
pub trait Expire: Send + Sync {
    /// Runs on the watchdog's thread, perhaps just after the alarm was dropped. It must not block.
    fn expire(&self);

    /// What the alarm limits, if the exit needs to know that.
    fn subject(&self) -> Option<Subject> {
        None
    }
}

/// The exit waits for a function until its alarm rings, but gives up on a wait for a signal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Function,
    WaitForSignal,
}

/// Cancelled when dropped. Any thread may set and drop one.
pub struct Alarm {
    slot: usize,
    generation: u32,
}

#[derive(Default)]
struct Watchdog {
    state: Mutex<State>,
    needs_shorter_tick: Condvar,
}

#[derive(Default)]
struct State {
    /// A slot is empty once its alarm has rung or been dropped, and is free once it is dropped.
    slots: Vec<Option<Countdown>>,
    free_slots: Vec<usize>,
    /// The shortest limit that has been set since the thread last woke.
    shortest_new: Option<Duration>,
    /// How long the thread is sleeping for. `None` if it sleeps until it is woken.
    tick: Option<Duration>,
    /// How many alarms have ever been set.
    alarms_set: u64,
    is_exit_waiting: bool,
    has_thread: bool,
}

struct Countdown {
    target: Weak<dyn Expire>,
    /// How many alarms were set before this one.
    number: u64,
    left: Duration,
    /// It was set during the current tick, which therefore does not count.
    is_new: bool,
    counts_only_at_exit: bool,
}

static WATCHDOG: PerProcess<Watchdog> = PerProcess::new();

impl Alarm {
    /// Has `target` expire after `limit`, if it is still alive then.
    pub fn after(limit: Duration, target: Weak<dyn Expire>) -> Result<Alarm> {
        Alarm::new(limit, target, false)
    }

    /// As [`Alarm::after`], for work that may take any time until the exit waits for it.
    pub fn at_exit(limit: Duration, target: Weak<dyn Expire>) -> Result<Alarm> {
        Alarm::new(limit, target, true)
    }

    pub fn has_rung(&self) -> bool {
        self.generation == generation() && lock(&WATCHDOG.get().state).slots[self.slot].is_none()
    }

    fn new(limit: Duration, target: Weak<dyn Expire>, counts_only_at_exit: bool) -> Result<Alarm> {
        let watchdog = WATCHDOG.get();
        let mut state = lock(&watchdog.state);
        if !state.has_thread {
            pool::start_thread("hostline-watch", || watchdog.run())?;
            state.has_thread = true;
        }
        let number = state.alarms_set;
        state.alarms_set += 1;
        let countdown =
            Countdown { target, number, left: limit, is_new: true, counts_only_at_exit };
        if state.counts(&countdown) && state.shortest_new.is_none_or(|other| limit < other) {
            state.shortest_new = Some(limit);
            if state.tick.is_none_or(|tick| tick_for(limit) < tick) {
                watchdog.needs_shorter_tick.notify_one();
            }
        }
        let slot = state.free_slots.pop().unwrap_or_else(|| {
            state.slots.push(None);
            state.slots.len() - 1
        });
        state.slots[slot] = Some(countdown);
        Ok(Alarm { slot, generation: generation() })
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if self.generation == generation() {
            let mut state = lock(&WATCHDOG.get().state);
            state.slots[self.slot] = None;
            state.free_slots.push(self.slot);
        }
    }
}

/// Starts or stops the counting of the alarms of [`Alarm::at_exit`].
pub fn set_exit_waiting(is_waiting: bool) {
    let watchdog = WATCHDOG.get();
    lock(&watchdog.state).is_exit_waiting = is_waiting;
    watchdog.needs_shorter_tick.notify_one();
}

/// How many alarms this process has set so far.
pub fn alarms_set() -> u64 {
    lock(&WATCHDOG.get().state).alarms_set
}

/// Whether any of the first `count` alarms is still set, and is for `subject`.
pub fn is_timing(subject: Subject, count: u64) -> bool {
    let state = lock(&WATCHDOG.get().state);
    let countdowns = state.slots.iter().flatten().filter(|it| it.number < count);
    let targets: Vec<_> = countdowns.map(|it| it.target.clone()).collect();
    drop(state);
    targets.iter().filter_map(Weak::upgrade).any(|target| target.subject() == Some(subject))
}

/// Rings every alarm now, on this thread.
pub fn expire_all() {
    let all = lock(&WATCHDOG.get().state).slots.iter_mut().filter_map(Option::take).collect();
    ring(all);
}

fn ring(due: Vec<Countdown>) {
    for target in due.iter().filter_map(|countdown| countdown.target.upgrade()) {
        // The panic is printed, and the other alarms still ring.
        _ = catch_unwind(AssertUnwindSafe(|| target.expire()));
    }
}

fn tick_for(limit: Duration) -> Duration {
    (limit / TICKS_A_LIMIT).min(INTERRUPT_PERIOD)
}

impl State {
    fn counts(&self, countdown: &Countdown) -> bool {
        !countdown.counts_only_at_exit || self.is_exit_waiting
    }

    /// Takes `slept` off the alarms, chooses the next tick, and returns the alarms that are due.
    fn count_down(&mut self, slept: Duration) -> Vec<Countdown> {
        let (mut due, mut slots) = (Vec::new(), std::mem::take(&mut self.slots));
        self.tick = self.shortest_new.take().map(tick_for);
        for slot in &mut slots {
            let Some(countdown) = slot else { continue };
            if !self.counts(countdown) {
                countdown.is_new = true;
                continue;
            }
            if !std::mem::take(&mut countdown.is_new) {
                countdown.left = countdown.left.saturating_sub(slept);
            }
            match countdown.left {
                Duration::ZERO => due.extend(slot.take()),
                left => self.tick = Some(left.min(self.tick.unwrap_or(INTERRUPT_PERIOD))),
            }
        }
        // A burst of alarms must not make every later tick slow.
        if self.free_slots.len() == slots.len() {
            self.free_slots.clear();
            slots.clear();
        }
        self.slots = slots;
        due
    }
}

impl Watchdog {
    fn run(&self) {
        let (mut state, mut last_woken) = (lock(&self.state), Instant::now());
        loop {
            let (now, planned) = (Instant::now(), state.tick.unwrap_or_default());
            let slept = now - std::mem::replace(&mut last_woken, now);
            let counted = if was_stopped(slept, planned) { Duration::ZERO } else { slept };
            let due = state.count_down(counted);
            if due.is_empty() {
                let tick = state.tick.unwrap_or(Duration::MAX);
                let woken = self.needs_shorter_tick.wait_timeout(state, tick);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            } else {
                drop(state);
                ring(due);
                state = lock(&self.state);
            }
        }
    }
}
