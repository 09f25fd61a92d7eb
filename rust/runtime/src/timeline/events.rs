//! Signals that have been issued to a GPU, and how the host learns that they have taken effect.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::Semaphore;
use super::counter::Promise;
use crate::Deadline;
use crate::backend::gpu::Event;
use crate::threads::callback::in_callback;
use crate::threads::wait;

/// A bound on the wait for another thread that is already passing a GPU's signal on.
const CATCH_UP: Duration = Duration::from_secs(1);

/// The event after which a signal takes effect.
#[derive(Clone)]
pub(crate) struct SignalEvent {
    pub event: Arc<Event>,
    /// Whether only the queues' own copies and fills lie before it, so that it is sure to end.
    pub unconditional: bool,
    /// Whether its stream also rings the host at that point.
    pub rings: bool,
    /// Set if work before the event may have failed, which an event cannot say. The host then
    /// raises this to 1, or fails it, together with the signal.
    pub verdict: Option<Semaphore>,
}

impl Promise for SignalEvent {
    fn is_unconditional(&self) -> bool {
        self.unconditional
    }
}

impl Semaphore {
    /// Whether a signal is issued to a GPU, so that [`Semaphore::query`] asks the driver.
    pub fn awaits_gpu(&self) -> Result<bool> {
        self.refresh().map(|()| self.counter().promise_for(0).is_some())
    }

    /// The first signal that has been issued to a GPU and will reach `value`, with its own value.
    pub(crate) fn promise_for(&self, value: u64) -> Option<(u64, SignalEvent)> {
        self.counter().promise_for(value)
    }

    /// Gives the signals whose events have ended. A thread that has just synchronised with a GPU
    /// must see them, even if the watcher has not looked yet.
    pub(super) fn catch_up(&self) -> Result<()> {
        while let Some((value, signal)) = self.counter().promise_for(0)
            && signal.event.is_reached().unwrap_or(true)
            && self.watch(value, &signal, Deadline::after(CATCH_UP))?
        {}
        Ok(())
    }

    /// Polls the GPU for a short while, if the signal of `value` is issued and will not ring the
    /// host. A host function never does so: the driver may be waiting for that function's stream.
    pub(super) fn poll_gpu(&self, value: u64, deadline: Deadline) -> Result<()> {
        let promise = self.counter().promise_for(value).filter(|it| !it.1.rings && !in_callback());
        let Some((_, signal)) = promise else { return Ok(()) };
        self.watch(value, &signal, Deadline::after(wait::LONGEST_SPIN.min(deadline.remaining())))
            .map(drop)
    }

    fn watch(&self, value: u64, signal: &SignalEvent, deadline: Deadline) -> Result<bool> {
        wait::poll(deadline, || {
            signal.event.context().run_completions();
            Ok(self.is_reached(value).unwrap_or(true))
        })
    }
}
