//! Timeline semaphores.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use anyhow::Result;

use super::counter::{AdvanceError, Counter, Until, WaitEnd, WaiterId};
use super::events::SignalEvent;
use super::failure::SemaphoreFailure;
use super::fence::wait_for_all;
use super::propagation::{Outcome, Propagation, Waiter, Woken, outcome_of};
use super::shared::Share;
use crate::calls::Failure;
use crate::profile::{self, Label, Track};
use crate::threads::process::{LetGo, PerProcess, generation, let_go_at_exit};
use crate::{Deadline, Device, fail, require};

/// A shared handle to a rising 64-bit counter. Any thread and any device may use it. When the last
/// handle goes and no queued work will signal it, the work that waits for it fails, unless the
/// semaphore is shareable.
#[derive(Clone)]
pub struct Semaphore(Arc<Shared>);

struct Shared {
    /// A forked child leaks the waiters, which are its parent's work.
    counter: PerProcess<Counter<Waiter, SignalEvent, SemaphoreFailure>>,
    share: Option<Share>,
    device: Device,
    id: u64,
    /// Which generation of forked processes made it.
    born: u32,
    /// Set once the exit has been asked to fail its waiters.
    has_held_work: PerProcess<()>,
}

#[derive(Clone)]
pub(crate) struct WeakSemaphore(Weak<Shared>);

impl WeakSemaphore {
    pub fn upgrade(&self) -> Option<Semaphore> {
        self.0.upgrade().map(Semaphore)
    }

    pub fn is_live(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl LetGo for Shared {
    /// Fails this process's waiters. Other processes go on with the semaphore.
    fn let_go(self: Arc<Self>) {
        let (semaphore, failure) =
            (Semaphore(self), SemaphoreFailure::new("the process is exiting"));
        if semaphore.counter().lowest_awaited().is_some() {
            Propagation::run(|next| next.fail_here(&semaphore, &failure));
        }
    }
}

impl Device {
    pub fn create_semaphore(&self, initial_value: u64) -> Semaphore {
        Semaphore::new(self, initial_value, None)
    }
}

impl Semaphore {
    pub(super) fn new(device: &Device, value: u64, share: Option<Share>) -> Semaphore {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let (device, id) = (device.clone(), SERIAL.fetch_add(1, Ordering::Relaxed));
        let (counter, has_held_work, born) = (PerProcess::new(), PerProcess::new(), generation());
        counter.get_or(|| Counter::new(value));
        Semaphore(Arc::new(Shared { counter, share, device, id, born, has_held_work }))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// A number that no other semaphore of this process has.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// For a cycle collector: the failed work that has failed the semaphore, and this handle's share
    /// of one reference to that. All handles of all the semaphores that failed with it share that
    /// reference.
    pub fn share_of_cause(&self) -> Option<(Failure, f64)> {
        let (cause, holders) = self.0.counter.existing()?.failure()?.cause()?;
        // One holder is the temporary in the line above.
        Some((cause, 1.0 / ((holders - 1) * Arc::strong_count(&self.0)) as f64))
    }

    /// The current value, or the failure.
    pub fn query(&self) -> Result<u64> {
        self.refresh()?;
        self.catch_up()?;
        self.last_seen()
    }

    /// As [`Semaphore::query`], but it asks neither a GPU nor other processes.
    pub fn last_seen(&self) -> Result<u64> {
        self.check_not_failed().map(|()| self.counter().value())
    }

    /// Raises the value from the host. The work that this releases runs on other threads.
    pub fn signal(&self, value: u64) -> Result<()> {
        self.refresh()?;
        self.trace_signal(value);
        match Propagation::run(|next| next.advance(self, value)) {
            Ok(()) => Ok(()),
            Err(AdvanceError::DoesNotRise(current)) => does_not_rise("signal", value, current),
            Err(AdvanceError::Failed(failure)) => Err(failure.to_error()),
        }
    }

    /// Fails every present and later wait and query. Only the first message is kept.
    pub fn fail(&self, message: &str) -> Result<()> {
        self.refresh()?;
        Propagation::run(|next| next.fail(self, &SemaphoreFailure::new(message)));
        Ok(())
    }

    /// Whether `value` is reached, or the failure. It takes no lock, and does not ask a GPU.
    pub fn is_reached(&self, value: u64) -> Result<bool> {
        self.refresh()?;
        let reached = self.counter().value() >= value;
        self.check_not_failed().map(|()| reached)
    }

    /// Blocks until `value` is reached. Returns false at the deadline.
    pub fn wait(&self, value: u64, deadline: Deadline) -> Result<bool> {
        Ok(self.is_reached(value)? || wait_for_all(&[(self.clone(), value)], deadline)?)
    }

    /// Calls `callback` once `value` is reached, or with the semaphore's failure. It runs now, or
    /// on whichever thread ends the wait, and must not block. Dropping the result cancels it.
    pub(crate) fn subscribe(
        &self,
        value: u64,
        callback: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Subscription {
        let mut callback = Some(|outcome: Outcome| callback(outcome.map_err(|it| it.to_error())));
        let waiter = || Waiter::Callback(Box::new(callback.take().expect("it is taken once")));
        match self.counter().watch(value, Until::Reached, waiter) {
            Ok(id) => {
                self.share().inspect(|share| share.expect(self, value));
                Subscription(Some((self.downgrade(), id, generation())))
            }
            Err(end) => {
                callback.into_iter().for_each(|callback| callback(outcome_of(&end)));
                Subscription(None)
            }
        }
    }

    /// Puts a signal that the host is about to give in the trace, so that arrows can start from it.
    #[inline]
    pub(super) fn trace_signal(&self, value: u64) {
        let label = || {
            Label::new("timeline", "signal")
                .ordered([].into_iter(), [(self.id(), value)].into_iter())
        };
        if value > self.counter().value() {
            _ = profile::on_host(self.device().streams(), || (Track::Host, label()), || Ok(()));
        }
    }

    /// The value that this process last saw, also after a failure.
    pub(crate) fn last_value(&self) -> u64 {
        self.counter().value()
    }

    /// Has the exit fail the work that still waits for it, which frees what that work keeps alive.
    pub(super) fn fail_waiters_at_exit(&self) {
        self.0.has_held_work.get_or(|| let_go_at_exit(&self.0));
    }

    pub(super) fn counter(&self) -> &Counter<Waiter, SignalEvent, SemaphoreFailure> {
        self.0.counter.get_or(|| Counter::new(0))
    }

    pub(super) fn share(&self) -> Option<&Share> {
        self.0.share.as_ref()
    }

    pub(crate) fn downgrade(&self) -> WeakSemaphore {
        WeakSemaphore(Arc::downgrade(&self.0))
    }

    pub(crate) fn check_not_failed(&self) -> Result<()> {
        self.counter().failure().map_or(Ok(()), |failure| Err(failure.to_error()))
    }

    /// Refuses a signal that could not raise the value even now.
    pub(crate) fn check_rises(&self, operation: &str, value: u64) -> Result<()> {
        self.refresh()?;
        let current = self.counter().value();
        if value > current { Ok(()) } else { does_not_rise(operation, value, current) }
    }

    /// Learns what other processes have done to a shareable semaphore. Any other semaphore is
    /// refused in a forked child.
    pub(crate) fn refresh(&self) -> Result<()> {
        if let Some(share) = self.share() {
            return share.refresh(self);
        }
        require!(
            self.0.born == generation(),
            Runtime,
            "this semaphore was made before a fork and belongs to the parent; create one in the \
             child, or with shareable=True"
        );
        Ok(())
    }
}

fn does_not_rise(operation: &str, value: u64, current: u64) -> Result<()> {
    fail!(
        Value,
        "{operation}: the value {value} does not rise above the semaphore's current value, \
         {current}; signal a higher one"
    )
}

impl fmt::Display for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (health, shareable) = (self.is_reached(0), self.share().map_or("", |_| ", shareable"));
        write!(f, "{} on {} at {}{shareable}", self.id(), self.device(), self.counter().value())?;
        health.map_or_else(|error| write!(f, ": {error}"), |_| Ok(()))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Some(counter) = self.counter.existing() else { return };
        let failure = SemaphoreFailure::of_dropped();
        let mut woken = Woken::new();
        counter.fail(failure.clone(), &mut woken);
        Propagation::run(|next| next.wake(woken, None, &WaitEnd::Failed(failure)));
    }
}

/// Cancels a callback that waits for a semaphore when dropped. It does not keep the semaphore
/// alive.
pub struct Subscription(Option<(WeakSemaphore, WaiterId, u32)>);

impl Subscription {
    /// Lets the callback run in any case.
    pub(crate) fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some((semaphore, id, born)) = &self.0
            && *born == generation()
            && let Some(semaphore) = semaphore.upgrade()
        {
            semaphore.counter().cancel(*id);
        }
    }
}
