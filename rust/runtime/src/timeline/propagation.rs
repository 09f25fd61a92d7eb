//! How signals and failures travel from semaphores to the operations that wait for them, and from
//! those to further semaphores.
//!
//! It is a loop over a work list, so a chain of any length needs no stack. Nothing here blocks,
//! calls the driver or runs the user's code, so any thread may drive it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Semaphore;
use super::counter::{AdvanceError, Until, WaitEnd};
use super::events::SignalEvent;
use super::failure::SemaphoreFailure;
use super::fence::SemaphoreValue;

/// Whether some waits, or some work, succeeded.
pub(crate) type Outcome = Result<(), SemaphoreFailure>;
pub(super) type Woken = SmallVec<[Waiter; 2]>;

/// A queue's operation, as the semaphores that it waits for see it. Only [`Dependent::run_now`] may
/// block.
pub(crate) trait Dependent: Send {
    /// Tells it that one of its waits ends with `event`, which a GPU can wait for.
    fn note_promise(&mut self, wait: SemaphoreValue, event: SignalEvent);

    /// Tells it that its waits are over. This happens before the work that ended them counts as
    /// finished, so a chain never looks idle between two of its links.
    fn activate(&mut self);

    /// Goes on, given how its waits ended.
    fn resume(self: Box<Self>, waits: Outcome, next: &mut Propagation);

    /// Runs on the thread that submitted it; see [`Propagation::take_ready`].
    fn run_now(self: Box<Self>);
}

/// What a semaphore keeps for each wait.
pub(super) enum Waiter {
    /// An operation, and the value that it waits for.
    Operation(Arc<Countdown>, u64),
    Callback(Box<dyn FnOnce(Outcome) + Send>),
}

type Countdown = super::countdown::Countdown<Box<dyn Dependent>>;

/// The operations whose waits are over and that have yet to be resumed.
#[derive(Default)]
pub(crate) struct Propagation(SmallVec<[(Box<dyn Dependent>, Outcome); 2]>);

impl Propagation {
    /// Runs `start`, and then all that follows from it.
    pub fn run<T>(start: impl FnOnce(&mut Propagation) -> T) -> T {
        let mut next = Propagation::default();
        let result = start(&mut next);
        while !next.0.is_empty() {
            for (operation, waits) in std::mem::take(&mut next.0) {
                operation.resume(waits, &mut next);
            }
        }
        result
    }

    /// Leaves `operation` with the semaphores. It is resumed once all `waits` are over, or as soon
    /// as one fails.
    pub fn hold(&mut self, operation: Box<dyn Dependent>, waits: &[SemaphoreValue], until: Until) {
        if waits.is_empty() {
            return self.release(operation, Ok(()));
        }
        let countdown = Arc::new(Countdown::new(operation, waits.len()));
        for (semaphore, value) in waits {
            semaphore.fail_waiters_at_exit();
            let waiter = || Waiter::Operation(countdown.clone(), *value);
            if let Err(end) = semaphore.counter().watch(*value, until, waiter) {
                self.end_wait(&countdown, Some(semaphore), *value, &end);
            } else if let Some(share) = semaphore.share() {
                share.expect(semaphore, *value);
            }
        }
    }

    /// Takes back the operation that [`Propagation::hold`] has just found ready, for the caller to
    /// run.
    pub fn take_ready(&mut self) -> Option<Box<dyn Dependent>> {
        let is_ready = self.0.last().is_some_and(|(_, waits)| waits.is_ok());
        is_ready.then(|| self.0.pop()).flatten().map(|(operation, _)| operation)
    }

    /// Raises each semaphore to its value, or fails it. A signal changes nothing if a higher one, or
    /// a failure, came first.
    pub fn signal(&mut self, signals: &[SemaphoreValue], outcome: &Outcome) {
        for (semaphore, value) in signals {
            match outcome {
                Ok(()) => _ = self.advance(semaphore, *value),
                Err(failure) => self.fail(semaphore, failure),
            }
        }
    }

    /// Raises a semaphore in every process that has it.
    pub(super) fn advance(
        &mut self,
        semaphore: &Semaphore,
        value: u64,
    ) -> Result<(), AdvanceError<SemaphoreFailure>> {
        let Some(share) = semaphore.share() else { return self.advance_here(semaphore, value) };
        let advanced = share.advance(value);
        share.pull(semaphore, self);
        advanced.map_err(|error| semaphore.counter().failure().map_or(error, AdvanceError::Failed))
    }

    /// Raises a semaphore in this process alone.
    pub(super) fn advance_here(
        &mut self,
        semaphore: &Semaphore,
        value: u64,
    ) -> Result<(), AdvanceError<SemaphoreFailure>> {
        let mut woken = Woken::new();
        semaphore.counter().advance(value, &mut woken)?;
        self.wake(woken, None, &WaitEnd::Reached);
        Ok(())
    }

    /// Notes that a signal has been issued to a GPU, and resumes those who can wait for its event.
    pub fn promise(&mut self, (semaphore, value): &SemaphoreValue, signal: &SignalEvent) {
        let mut woken = Woken::new();
        semaphore.counter().promise(*value, signal.clone(), &mut woken);
        self.wake(woken, Some(semaphore), &WaitEnd::Promised(signal.clone()));
    }

    /// Fails a semaphore in every process that has it.
    pub(super) fn fail(&mut self, semaphore: &Semaphore, failure: &SemaphoreFailure) {
        match semaphore.share() {
            Some(share) => share.fail(semaphore, failure, self),
            None => self.fail_here(semaphore, failure),
        }
    }

    /// Fails a semaphore in this process alone.
    pub(super) fn fail_here(&mut self, semaphore: &Semaphore, failure: &SemaphoreFailure) {
        let mut woken = Woken::new();
        semaphore.counter().fail(failure.clone(), &mut woken);
        self.wake(woken, None, &WaitEnd::Failed(failure.clone()));
    }

    /// Tells waiters how their wait has ended. Only a promise needs the `semaphore`.
    pub(super) fn wake(
        &mut self,
        woken: Woken,
        semaphore: Option<&Semaphore>,
        end: &WaitEnd<SignalEvent, SemaphoreFailure>,
    ) {
        for waiter in woken {
            match waiter {
                Waiter::Operation(countdown, value) => {
                    self.end_wait(&countdown, semaphore, value, end)
                }
                Waiter::Callback(callback) => callback(outcome_of(end)),
            }
        }
    }

    /// Ends one of an operation's waits.
    fn end_wait(
        &mut self,
        countdown: &Countdown,
        semaphore: Option<&Semaphore>,
        value: u64,
        end: &WaitEnd<SignalEvent, SemaphoreFailure>,
    ) {
        let note = |operation: &mut Box<dyn Dependent>| {
            if let (WaitEnd::Promised(signal), Some(semaphore)) = (end, semaphore) {
                operation.note_promise((semaphore.clone(), value), signal.clone());
            }
        };
        let waits = outcome_of(end);
        if let Some(operation) = countdown.pass(waits.is_err(), note) {
            self.release(operation, waits);
        }
    }

    fn release(&mut self, mut operation: Box<dyn Dependent>, waits: Outcome) {
        operation.activate();
        self.0.push((operation, waits));
    }
}

pub(super) fn outcome_of(end: &WaitEnd<SignalEvent, SemaphoreFailure>) -> Outcome {
    if let WaitEnd::Failed(failure) = end { Err(failure.clone()) } else { Ok(()) }
}
