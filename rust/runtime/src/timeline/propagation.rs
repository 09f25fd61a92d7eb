//! How signals and failures travel from semaphores to operations and on to further semaphores.
//!
//! It is a loop over a work list, so a chain of any length needs no stack. Nothing here blocks,
//! calls the driver or runs the user's code, so any thread may drive it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Semaphore;
use super::counter::{AdvanceError, Until, WaitEnd};
use super::events::SignalEvent;
use super::failure::SemaphoreFailure;
use super::fence::{Timepoint, Timepoints};
use super::operation::Operation;

pub(super) type Outcome = Result<(), SemaphoreFailure>;
pub(super) type Woken = SmallVec<[Waiter; 2]>;

pub(super) enum Waiter {
    /// With the value that it waits for.
    Operation(Arc<Countdown>, u64),
    Host(Box<dyn FnOnce() + Send>),
}

type Countdown = super::countdown::Countdown<Box<Operation>>;

/// The operations that have been let go, each with the outcome of its waits.
#[derive(Default)]
pub(super) struct Propagation(SmallVec<[(Box<Operation>, Outcome); 2]>);

impl Propagation {
    /// Runs `start`, and then all that follows from it.
    pub fn run<T>(start: impl FnOnce(&mut Propagation) -> T) -> T {
        let mut next = Propagation::default();
        let result = start(&mut next);
        while !next.0.is_empty() {
            for (op, outcome) in std::mem::take(&mut next.0) {
                match outcome {
                    Ok(()) if op.work.is_some() => op.dispatch(),
                    _ => next.finish(op, &outcome),
                }
            }
        }
        result
    }

    /// Lets `op` go once all `waits` are over, or as soon as one fails.
    pub fn hold(&mut self, mut op: Box<Operation>, waits: &[Timepoint], until: Until) {
        if waits.is_empty() {
            return self.release(op, Ok(()));
        }
        op.shareable_waits
            .extend(waits.iter().map(|it| &it.0).filter(|it| it.is_shareable()).cloned());
        let countdown = Arc::new(Countdown::new(op, waits.len()));
        for (semaphore, value) in waits {
            semaphore.expect_work();
            let waiter = || Waiter::Operation(countdown.clone(), *value);
            if let Err(end) = semaphore.counter().watch(*value, until, waiter) {
                self.tell(&countdown, Some(semaphore), *value, &end);
            } else if let Some(share) = semaphore.share() {
                share.expect(semaphore, *value);
            }
        }
    }

    /// Holds `op` until the host has seen the signals that it was promised. An operation that has
    /// run does so too, so that no signal shows before its causes, or in spite of their failure.
    pub fn hold_for_promised(&mut self, mut op: Box<Operation>) {
        let promised = op.promised.drain(..).map(|(timepoint, _)| timepoint);
        let waits: Timepoints = promised.filter(|(it, at)| it.counter().value() < *at).collect();
        self.hold(op, &waits, Until::Reached);
    }

    /// Takes back the operation that was just let go to run, for the caller to run.
    pub fn take_ready(&mut self) -> Option<Box<Operation>> {
        let is_ready = self.0.last().is_some_and(|(_, outcome)| outcome.is_ok());
        is_ready.then(|| self.0.pop()).flatten().map(|(op, _)| op)
    }

    pub fn finish(&mut self, mut op: Box<Operation>, outcome: &Outcome) {
        op.work = None;
        self.signal(&op.signals, outcome);
    }

    /// A signal that has been overtaken by a higher one, or by a failure, changes nothing.
    pub fn signal(&mut self, timepoints: &[Timepoint], outcome: &Outcome) {
        for (semaphore, value) in timepoints {
            match outcome {
                Ok(()) => _ = self.advance(semaphore, *value),
                Err(failure) => self.fail(semaphore, failure),
            }
        }
    }

    pub fn advance(
        &mut self,
        semaphore: &Semaphore,
        value: u64,
    ) -> Result<(), AdvanceError<SemaphoreFailure>> {
        let Some(share) = semaphore.share() else { return self.advance_here(semaphore, value) };
        let advanced = share.advance(value);
        share.pull(semaphore, self);
        advanced.map_err(|error| semaphore.counter().failure().map_or(error, AdvanceError::Failed))
    }

    /// For this process alone.
    pub fn advance_here(
        &mut self,
        semaphore: &Semaphore,
        value: u64,
    ) -> Result<(), AdvanceError<SemaphoreFailure>> {
        let mut woken = Woken::new();
        semaphore.counter().advance(value, &mut woken)?;
        self.wake(woken, None, &WaitEnd::Reached);
        Ok(())
    }

    pub fn promise(&mut self, (semaphore, value): &Timepoint, signal: &SignalEvent) {
        let mut woken = Woken::new();
        semaphore.counter().promise(*value, signal.clone(), &mut woken);
        self.wake(woken, Some(semaphore), &WaitEnd::Promised(signal.clone()));
    }

    pub fn fail(&mut self, semaphore: &Semaphore, failure: &SemaphoreFailure) {
        match semaphore.share() {
            Some(share) => share.fail(semaphore, failure, self),
            None => self.fail_here(semaphore, failure),
        }
    }

    /// For this process alone.
    pub fn fail_here(&mut self, semaphore: &Semaphore, failure: &SemaphoreFailure) {
        let mut woken = Woken::new();
        semaphore.counter().fail(failure.clone(), &mut woken);
        self.wake(woken, None, &WaitEnd::Failed(failure.clone()));
    }

    /// A promise needs the `semaphore` that it is for.
    pub fn wake(
        &mut self,
        woken: Woken,
        semaphore: Option<&Semaphore>,
        end: &WaitEnd<SignalEvent, SemaphoreFailure>,
    ) {
        for waiter in woken {
            match waiter {
                Waiter::Operation(countdown, value) => self.tell(&countdown, semaphore, value, end),
                Waiter::Host(wake) => wake(),
            }
        }
    }

    fn tell(
        &mut self,
        countdown: &Countdown,
        semaphore: Option<&Semaphore>,
        value: u64,
        end: &WaitEnd<SignalEvent, SemaphoreFailure>,
    ) {
        let note = |op: &mut Box<Operation>| {
            if let (WaitEnd::Promised(signal), Some(semaphore)) = (end, semaphore) {
                op.promised.push(((semaphore.clone(), value), signal.clone()));
            }
        };
        let outcome = match end {
            WaitEnd::Failed(failure) => Err(failure.clone()),
            _ => Ok(()),
        };
        if let Some(op) = countdown.pass(outcome.is_err(), note) {
            self.release(op, outcome);
        }
    }

    fn release(&mut self, mut op: Box<Operation>, outcome: Outcome) {
        op.entry.activate();
        self.0.push((op, outcome));
    }
}
