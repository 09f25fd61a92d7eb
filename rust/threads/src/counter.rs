//! The state of a timeline or a semaphore: a rising value, those who wait for it, and its first
//! failure. It wakes nobody itself and depends on nothing else, so the model checker can drive it.

use std::collections::BTreeMap;

use crate::sync::{AtomicU64, Mutex, Ordering, lock};

/// A signal that has been issued, and that hardware can wait for before the host sees it.
pub trait Promise: Clone {
    /// Whether it needs nothing more from the program. If not, it may depend on a waiter for a
    /// lower value, and so stands for its own value alone.
    fn is_unconditional(&self) -> bool;
}

/// The promise or the failure of a counter that has none.
#[derive(Clone, Debug, PartialEq)]
pub enum Never {}

impl Promise for Never {
    fn is_unconditional(&self) -> bool {
        match *self {}
    }
}

#[derive(Debug, PartialEq)]
pub enum WaitEnd<P, F> {
    Reached,
    Promised(P),
    Failed(F),
}

#[derive(Debug, PartialEq)]
pub enum AdvanceError<F> {
    /// Holds the current value.
    DoesNotRise(u64),
    Failed(F),
}

/// What ends a wait, besides failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Reached,
    Promised,
}

/// Names one waiter.
#[derive(Clone, Copy)]
pub struct WaiterId(Until, Key);

/// A value, and a serial number that keeps its waiters in order.
type Key = (u64, u64);

/// Each waiter is handed back exactly once: by `advance`, `finish`, `promise`, `fail` or `cancel`.
pub struct Counter<W, P, F> {
    /// Both are written under the lock.
    value: AtomicU64,
    failed: AtomicU64,
    state: Mutex<State<W, P, F>>,
}

struct State<W, P, F> {
    /// Indexed by [`Until`].
    waiters: [BTreeMap<Key, W>; 2],
    promises: BTreeMap<u64, P>,
    /// The runs of numbers that [`Counter::finish`] was given ahead of an earlier one, first to last.
    finished_early: BTreeMap<u64, u64>,
    failure: Option<F>,
    serial: u64,
}

impl<W, P: Promise, F: Clone> Counter<W, P, F> {
    pub fn new(value: u64) -> Self {
        let (waiters, promises, finished_early) = Default::default();
        let state =
            Mutex::new(State { waiters, promises, finished_early, failure: None, serial: 0 });
        Counter { value: AtomicU64::new(value), failed: AtomicU64::new(0), state }
    }

    /// Whoever sees a value also sees what was written before its signal. A failure freezes it.
    pub fn value(&self) -> u64 {
        self.value.load(Ordering::Acquire)
    }

    pub fn failure(&self) -> Option<F> {
        let failed = self.failed.load(Ordering::Acquire) != 0;
        failed.then(|| lock(&self.state).failure.clone()).flatten()
    }

    /// Adds a waiter, or says why none is needed.
    pub fn watch(
        &self,
        value: u64,
        until: Until,
        waiter: impl FnOnce() -> W,
    ) -> Result<WaiterId, WaitEnd<P, F>> {
        let mut state = lock(&self.state);
        if let Some(failure) = &state.failure {
            return Err(WaitEnd::Failed(failure.clone()));
        }
        if self.value() >= value {
            return Err(WaitEnd::Reached);
        }
        if until == Until::Promised
            && let Some((&promised, promise)) = state.promises.range(value..).next()
            && (promised == value || promise.is_unconditional())
        {
            return Err(WaitEnd::Promised(promise.clone()));
        }
        state.serial += 1;
        let key = (value, state.serial);
        state.waiters[until as usize].insert(key, waiter());
        Ok(WaiterId(until, key))
    }

    pub fn lowest_awaited(&self) -> Option<u64> {
        lock(&self.state).waiters.iter().filter_map(|it| Some(it.first_key_value()?.0.0)).min()
    }

    pub fn cancel(&self, WaiterId(until, key): WaiterId) -> Option<W> {
        lock(&self.state).waiters[until as usize].remove(&key)
    }

    /// Raises the value, and adds the waiters that it satisfies to `woken`.
    pub fn advance(&self, value: u64, woken: &mut impl Extend<W>) -> Result<(), AdvanceError<F>> {
        let mut state = lock(&self.state);
        if let Some(failure) = &state.failure {
            return Err(AdvanceError::Failed(failure.clone()));
        }
        if value <= self.value() {
            return Err(AdvanceError::DoesNotRise(self.value()));
        }
        self.raise(&mut state, value, woken);
        Ok(())
    }

    /// For a counter of numbered work, which is never advanced: notes that `number` is finished. The
    /// value rises to the highest number that has no unfinished one before it.
    pub fn finish(&self, number: u64, woken: &mut impl Extend<W>) {
        let mut state = lock(&self.state);
        let last = state.finished_early.remove(&(number + 1)).unwrap_or(number);
        if number == self.value() + 1 {
            return self.raise(&mut state, last, woken);
        }
        match state.finished_early.range_mut(..number).next_back() {
            Some((_, end)) if *end + 1 == number => *end = last,
            _ => _ = state.finished_early.insert(number, last),
        }
    }

    /// How many of the numbers up to `last` have not been given to [`Counter::finish`].
    pub fn unfinished_up_to(&self, last: u64) -> u64 {
        let state = lock(&self.state);
        let runs = state.finished_early.range(..=last);
        let finished_early: u64 = runs.map(|(first, end)| last.min(*end) - first + 1).sum();
        last.saturating_sub(self.value()) - finished_early
    }

    fn raise(&self, state: &mut State<W, P, F>, value: u64, woken: &mut impl Extend<W>) {
        self.value.store(value, Ordering::Release);
        while let Some(kept) = state.promises.first_entry().filter(|first| *first.key() <= value) {
            kept.remove();
        }
        for waiters in &mut state.waiters {
            while let Some(due) = waiters.first_entry().filter(|first| first.key().0 <= value) {
                woken.extend([due.remove()]);
            }
        }
    }

    /// Notes an issued signal, and adds the waiters that make do with it to `woken`.
    pub fn promise(&self, value: u64, promise: P, woken: &mut impl Extend<W>) {
        let mut state = lock(&self.state);
        if state.failure.is_none() && value > self.value() {
            let lowest = if promise.is_unconditional() { 0 } else { value };
            state.promises.entry(value).or_insert(promise);
            woken.extend(take_between(&mut state.waiters[Until::Promised as usize], lowest, value));
        }
    }

    /// The first issued signal that will bring the counter to `value`, with its own value.
    pub fn promise_for(&self, value: u64) -> Option<(u64, P)> {
        let state = lock(&self.state);
        state.promises.range(value..).next().map(|(&value, promise)| (value, promise.clone()))
    }

    /// Adds every waiter to `woken`. Only the first failure is kept.
    pub fn fail(&self, failure: F, woken: &mut impl Extend<W>) {
        let mut state = lock(&self.state);
        state.failure.get_or_insert(failure);
        self.failed.store(1, Ordering::Release);
        state.promises.clear();
        for waiters in &mut state.waiters {
            woken.extend(std::mem::take(waiters).into_values());
        }
    }
}

fn take_between<W>(waiters: &mut BTreeMap<Key, W>, low: u64, high: u64) -> impl Iterator<Item = W> {
    waiters.extract_if((low, 0)..=(high, u64::MAX), |_, _| true).map(|(_, waiter)| waiter)
}
