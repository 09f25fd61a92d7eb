//! Alarms for what must not wait for ever. Its thread takes no interpreter lock, makes no CUDA
//! call, and sleeps until the earliest alarm.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::PerProcess;
use crate::{lock, pool};

pub trait Expire: Send + Sync {
    /// Runs on the watchdog's thread, perhaps just after the alarm was dropped. It must not block.
    fn expire(&self);
}

type Key = (Instant, u64);

#[derive(Default)]
struct Watchdog {
    state: Mutex<State>,
    earlier: Condvar,
}

#[derive(Default)]
struct State {
    alarms: BTreeMap<Key, Weak<dyn Expire>>,
    serial: u64,
    /// When the thread next looks by itself. Later alarms, the common case, need not wake it.
    wakes_at: Option<Instant>,
    started: bool,
}

static WATCHDOG: PerProcess<Watchdog> = PerProcess::new();

/// Cancelled when dropped.
pub struct Alarm(Key);

impl Alarm {
    /// Has `target` expire at `time`, if it is still alive. Any thread may call it.
    pub fn set(time: Instant, target: Weak<dyn Expire>) -> Result<Alarm> {
        let watchdog = WATCHDOG.get();
        let mut state = lock(&watchdog.state);
        if !state.started {
            pool::start_thread("hostline-watch", || watchdog.run())?;
            state.started = true;
        }
        state.serial += 1;
        let key = (time, state.serial);
        state.alarms.insert(key, target);
        if state.wakes_at.is_none_or(|wake| time < wake) {
            state.wakes_at = Some(time);
            watchdog.earlier.notify_one();
        }
        Ok(Alarm(key))
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        lock(&WATCHDOG.get().state).alarms.remove(&self.0);
    }
}

/// Rings every alarm now, on this thread.
pub fn expire_all() {
    let alarms = std::mem::take(&mut lock(&WATCHDOG.get().state).alarms);
    alarms.values().filter_map(Weak::upgrade).for_each(|target| target.expire());
}

impl Watchdog {
    fn run(&self) {
        let mut state = lock(&self.state);
        loop {
            let now = Instant::now();
            if let Some(due) = state.alarms.first_entry().filter(|alarm| alarm.key().0 <= now) {
                let target = due.remove();
                drop(state);
                _ = catch_unwind(AssertUnwindSafe(|| target.upgrade().map(|live| live.expire())));
                state = lock(&self.state);
                continue;
            }
            let first = state.alarms.first_key_value().map(|(key, _)| key.0);
            state.wakes_at = first.into_iter().chain(state.wakes_at.filter(|at| *at > now)).min();
            let time = state.wakes_at.map_or(Duration::MAX, |wake| wake - now);
            state =
                self.earlier.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
