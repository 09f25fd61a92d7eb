//! Fences, and the host's wait for several semaphores.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use smallvec::SmallVec;

use super::countdown::Countdown;
use super::propagation::Propagation;
use super::{Semaphore, Subscription};
use crate::Deadline;
use crate::threads::callback::in_callback;
use crate::threads::wait::{self, Notifier};

/// A semaphore and one of its values, which the public API calls a timepoint.
pub(crate) type SemaphoreValue = (Semaphore, u64);
pub(crate) type SemaphoreValues = SmallVec<[SemaphoreValue; 1]>;

/// Up to this many semaphores are searched one by one.
const UNINDEXED: usize = 8;
/// Short work ends within this, and then its waiter never has to subscribe.
const SPIN: Duration = Duration::from_micros(20);

/// The highest value for each of some semaphores, which it keeps alive.
#[derive(Clone, Default)]
pub struct Fence {
    timepoints: SemaphoreValues,
    /// Each semaphore's position by its id. It is built once there are many.
    index: Option<HashMap<u64, usize>>,
}

impl Fence {
    pub fn at(semaphore: &Semaphore, value: u64) -> Fence {
        let mut fence = Fence::default();
        fence.insert(semaphore, value);
        fence
    }

    pub fn insert(&mut self, semaphore: &Semaphore, value: u64) {
        if let Some(position) = self.position(semaphore) {
            let highest = &mut self.timepoints[position].1;
            *highest = value.max(*highest);
            return;
        }
        self.timepoints.push((semaphore.clone(), value));
        if self.timepoints.len() > UNINDEXED {
            let index = self.index.get_or_insert_default();
            let unindexed = self.timepoints.iter().enumerate().skip(index.len());
            index.extend(unindexed.map(|(position, (semaphore, _))| (semaphore.id(), position)));
        }
    }

    pub fn extend(&mut self, other: &Fence) {
        other.timepoints.iter().for_each(|(semaphore, value)| self.insert(semaphore, *value));
    }

    pub fn timepoints(&self) -> &[(Semaphore, u64)] {
        &self.timepoints
    }

    pub fn value_of(&self, semaphore: &Semaphore) -> Option<u64> {
        self.position(semaphore).map(|position| self.timepoints[position].1)
    }

    fn position(&self, semaphore: &Semaphore) -> Option<usize> {
        match &self.index {
            Some(index) => index.get(&semaphore.id()).copied(),
            None => self.timepoints.iter().position(|(own, _)| own.id() == semaphore.id()),
        }
    }

    pub(crate) fn into_timepoints(self) -> SemaphoreValues {
        self.timepoints
    }

    /// Signals every member, or none if one has failed or would not rise.
    pub fn signal(&self) -> Result<()> {
        for (semaphore, value) in &self.timepoints {
            semaphore.refresh()?;
            semaphore.check_not_failed()?;
            semaphore.check_rises("signal", *value)?;
        }
        self.timepoints.iter().for_each(|(semaphore, value)| semaphore.trace_signal(*value));
        Propagation::run(|next| next.signal(&self.timepoints, &Ok(())));
        Ok(())
    }

    pub fn fail(&self, message: &str) -> Result<()> {
        self.timepoints.iter().try_for_each(|(semaphore, _)| semaphore.fail(message))
    }

    /// As [`Semaphore::is_reached`], for all members.
    pub fn is_reached(&self) -> Result<bool> {
        are_reached(&self.timepoints)
    }

    /// Returns false at the deadline, and the failure of any member as soon as there is one.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        Ok(self.is_reached()? || wait_for_all(&self.timepoints, deadline)?)
    }

    /// Calls `wake` once all members are reached or one has failed. It runs on whichever thread ends
    /// the wait, and must not block. Dropping the result cancels it.
    pub fn when_reached(&self, wake: impl FnOnce() + Send + 'static) -> Result<Vec<Subscription>> {
        self.timepoints.iter().try_for_each(|(semaphore, _)| semaphore.refresh())?;
        Ok(subscribe(&self.timepoints, wake))
    }
}

/// As [`Semaphore::subscribe`], for all timepoints or the first failure.
fn subscribe(
    timepoints: &[SemaphoreValue],
    wake: impl FnOnce() + Send + 'static,
) -> Vec<Subscription> {
    // This function passes one extra wait itself, so that an empty fence is reached too.
    let countdown = Arc::new(Countdown::new(wake, timepoints.len() + 1));
    let pass = move |failed| countdown.pass(failed, |_| {}).into_iter().for_each(|wake| wake());
    let subscribe = |(semaphore, value): &SemaphoreValue| {
        let pass = pass.clone();
        semaphore.subscribe(*value, move |outcome| pass(outcome.is_err()))
    };
    let subscriptions = timepoints.iter().map(subscribe).collect();
    pass(false);
    subscriptions
}

fn are_reached(timepoints: &[SemaphoreValue]) -> Result<bool> {
    let both = |all, (semaphore, value): &SemaphoreValue| Ok(semaphore.is_reached(*value)? && all);
    timepoints.iter().try_fold(true, both)
}

/// Blocks until all are reached. Returns false at the deadline, and the first failure at once.
pub(super) fn wait_for_all(timepoints: &[SemaphoreValue], deadline: Deadline) -> Result<bool> {
    let catch_up = || timepoints.iter().try_for_each(|(semaphore, _)| semaphore.catch_up());
    if !deadline.remaining().is_zero() {
        // A host function may be refused a wait, so it first learns whether it needs one.
        if in_callback() {
            catch_up()?;
        }
        for (semaphore, value) in timepoints {
            if !semaphore.is_reached(*value)? {
                semaphore.device().check_may_wait("waiting for a semaphore")?;
            }
        }
        sleep_until_settled(timepoints, deadline)?;
    }
    Ok(are_reached(timepoints)? || catch_up().and_then(|()| are_reached(timepoints))?)
}

/// Returns when all are reached, when one has failed, or at the deadline.
fn sleep_until_settled(timepoints: &[SemaphoreValue], deadline: Deadline) -> Result<()> {
    let is_settled = || are_reached(timepoints).unwrap_or(true);
    if let [(semaphore, value)] = timepoints
        && let Some(share) = semaphore.share()
    {
        semaphore.poll_gpu(*value, deadline)?;
        return share.wait(*value, deadline, is_settled);
    }
    if wait::spin(SPIN.min(deadline.remaining()), is_settled) {
        return Ok(());
    }
    if let [(semaphore, value)] = timepoints {
        semaphore.poll_gpu(*value, deadline)?;
    }
    let settled = Arc::new((AtomicBool::new(false), Notifier::default()));
    let told = settled.clone();
    let _subscriptions = subscribe(timepoints, move || {
        told.0.store(true, Ordering::Release);
        told.1.notify();
    });
    settled.1.wait(deadline, || settled.0.load(Ordering::Acquire)).map(drop)
}

/// The semaphores' ids with their values, for a trace.
pub(crate) fn points(timepoints: &[SemaphoreValue]) -> impl Iterator<Item = (u64, u64)> {
    timepoints.iter().map(|(semaphore, value)| (semaphore.id(), *value))
}
