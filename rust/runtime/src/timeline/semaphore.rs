//! Timeline semaphores.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};

use anyhow::Result;

use super::counter::{AdvanceError, Counter, Until, WaitEnd, WaiterId};
use super::events::SignalEvent;
use super::failure::SemaphoreFailure;
use super::fence::wait_for_all;
use super::propagation::{Propagation, Waiter, Woken};
use crate::calls::{LetGo, let_go_at_exit};
use crate::profile::{self, Label, Track};
use crate::threads::pool;
use crate::threads::process::generation;
use crate::{Deadline, Device, fail, require};

/// A shared handle to a rising 64-bit counter. Any thread and any device may use it. When the last
/// handle goes and no queued work will signal it, the work that waits for it fails.
#[derive(Clone)]
pub struct Semaphore(Arc<Shared>);

struct Shared {
    counter: ManuallyDrop<Counter<Waiter, SignalEvent, SemaphoreFailure>>,
    device: Device,
    id: u64,
    born: u32,
    has_held_work: Once,
}

impl LetGo for Shared {
    fn let_go(self: Arc<Self>) {
        if self.counter.has_waiters() {
            _ = Semaphore(self).fail("the process is exiting");
        }
    }
}

impl Device {
    pub fn create_semaphore(&self, initial_value: u64) -> Semaphore {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Semaphore(Arc::new(Shared {
            counter: ManuallyDrop::new(Counter::new(initial_value)),
            device: self.clone(),
            id: SERIAL.fetch_add(1, Ordering::Relaxed),
            born: generation(),
            has_held_work: Once::new(),
        }))
    }
}

impl Semaphore {
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Unique in this process.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The current value, or the failure.
    pub fn query(&self) -> Result<u64> {
        self.check_process()?;
        self.catch_up()?;
        self.check_not_failed()?;
        Ok(self.counter().value())
    }

    /// Raises the value from the host. The work that this releases runs on other threads.
    pub fn signal(&self, value: u64) -> Result<()> {
        self.check_process()?;
        self.trace_signal(value);
        match Propagation::run(|next| next.advance(self, value)) {
            Ok(()) => Ok(()),
            Err(AdvanceError::DoesNotRise(current)) => does_not_rise("signal", value, current),
            Err(AdvanceError::Failed(failure)) => Err(failure.to_error()),
        }
    }

    /// Fails every present and later wait and query. Only the first message is kept.
    pub fn fail(&self, message: &str) -> Result<()> {
        self.check_process()?;
        Propagation::run(|next| next.fail(self, &SemaphoreFailure::new(message)));
        Ok(())
    }

    /// Whether `value` is reached, without a lock or a look at the GPU.
    pub fn is_reached(&self, value: u64) -> Result<bool> {
        self.check_process()?;
        let reached = self.counter().value() >= value;
        self.check_not_failed().map(|()| reached)
    }

    /// Returns false at the deadline.
    pub fn wait(&self, value: u64, deadline: Deadline) -> Result<bool> {
        Ok(self.is_reached(value)? || wait_for_all(&[(self.clone(), value)], deadline)?)
    }

    /// Calls `wake` once `value` is reached or the semaphore has failed: now, or later on a worker.
    /// Dropping the result cancels it.
    pub fn when_reached(
        &self,
        value: u64,
        wake: impl FnOnce() + Send + 'static,
    ) -> Result<Subscription> {
        if self.is_reached(value).unwrap_or(true) {
            self.check_process()?;
            wake();
            return Ok(Subscription(None));
        }
        Ok(self.subscribe(value, || pool::spawn(wake)))
    }

    /// `wake` runs on whichever thread ends the wait, and must not block.
    pub(super) fn subscribe(
        &self,
        value: u64,
        wake: impl FnOnce() + Send + 'static,
    ) -> Subscription {
        let mut wake = Some(wake);
        let waiter = || Waiter::Host(Box::new(wake.take().expect("it is taken once")));
        let id = self.counter().watch(value, Until::Reached, waiter).ok();
        wake.into_iter().for_each(|wake| wake());
        Subscription(id.map(|id| (Arc::downgrade(&self.0), id)))
    }

    /// Shows a signal that the host is about to give, for arrows to start from.
    #[inline]
    pub(super) fn trace_signal(&self, value: u64) {
        let label = || Label::new("timeline", "signal").ordered(&[], &[(self.clone(), value)]);
        if value > self.counter().value() {
            _ = profile::on_host(self.device(), || (Track::Host, label()), || Ok(()));
        }
    }

    /// Has the work that it holds failed at exit, which frees what that work keeps alive.
    pub(super) fn expect_work(&self) {
        self.0.has_held_work.call_once(|| let_go_at_exit(&self.0));
    }

    pub(super) fn counter(&self) -> &Counter<Waiter, SignalEvent, SemaphoreFailure> {
        &self.0.counter
    }

    pub(super) fn check_not_failed(&self) -> Result<()> {
        self.counter().failure().map_or(Ok(()), |failure| Err(failure.to_error()))
    }

    /// Refuses a signal that could not raise the value even now.
    pub(super) fn check_rises(&self, operation: &str, value: u64) -> Result<()> {
        self.check_process()?;
        let current = self.counter().value();
        if value > current { Ok(()) } else { does_not_rise(operation, value, current) }
    }

    pub(super) fn check_process(&self) -> Result<()> {
        require!(
            self.0.born == generation(),
            Runtime,
            "this semaphore was made before a fork and belongs to the parent; create one in the \
             child"
        );
        Ok(())
    }
}

fn does_not_rise(operation: &str, value: u64, current: u64) -> Result<()> {
    fail!(
        Value,
        "{operation}: the value {value} does not rise above the semaphore's {current}; signal a \
         higher one"
    )
}

impl fmt::Display for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {} at {}", self.id(), self.device(), self.counter().value())?;
        self.is_reached(0).map_or_else(|error| write!(f, ": {error}"), |_| Ok(()))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A forked child leaks the waiters, which are its parent's work.
        if self.born != generation() {
            return;
        }
        // SAFETY: nothing uses the field afterwards.
        let counter = unsafe { ManuallyDrop::take(&mut self.counter) };
        let failure = SemaphoreFailure::new(
            "a semaphore that this work waits for was dropped before its signal; keep it alive",
        );
        let mut woken = Woken::new();
        counter.fail(failure.clone(), &mut woken);
        Propagation::run(|next| next.wake(woken, None, &WaitEnd::Failed(failure)));
    }
}

/// A pending [`Semaphore::when_reached`]. It does not keep the semaphore alive.
pub struct Subscription(Option<(Weak<Shared>, WaiterId)>);

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some((shared, id)) = &self.0
            && let Some(shared) = shared.upgrade().filter(|shared| shared.born == generation())
        {
            shared.counter.cancel(*id);
        }
    }
}
