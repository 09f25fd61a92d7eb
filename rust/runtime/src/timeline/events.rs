//! Where semaphores meet CUDA events.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;

use super::Semaphore;
use super::backlog::TOTALS;
use super::counter::Promise;
use super::failure::SemaphoreFailure;
use super::propagation::Propagation;
use crate::backend::gpu::{self, Context, Enqueue, Event};
use crate::threads::callback::in_callback;
use crate::threads::{lock, pool, wait};
use crate::{Deadline, Device, Owner, fail};

/// A bound on the wait for another thread that is already passing a GPU's signal on.
const CATCH_UP: Duration = Duration::from_secs(1);
/// How long a waiter watches the GPU itself, which is quicker than being told by the watcher.
const WATCH: Duration = Duration::from_millis(1);

/// The event after which a signal takes effect.
#[derive(Clone)]
pub(super) struct SignalEvent {
    pub event: Arc<Event>,
    /// Whether only the queues' own copies and fills lie before it.
    pub unconditional: bool,
    /// Whether its stream also rings the host there.
    pub rings: bool,
}

impl Promise for SignalEvent {
    fn is_unconditional(&self) -> bool {
        self.unconditional
    }
}

impl Semaphore {
    /// Signals `value` once the work that is now recorded in a CUDA event has ended. The event may
    /// be recorded again or destroyed at once.
    ///
    /// # Safety
    /// `event` is a live `cudaEvent_t`.
    pub unsafe fn import_timepoint(&self, value: u64, event: usize) -> Result<()> {
        self.check_rises("import_timepoint", value)?;
        self.check_not_failed()?;
        let context = self.context()?;
        let gpu = match self.device().context() {
            Some(_) => self.device().clone(),
            None => Device::gpu(context.index())?,
        };
        let mut streams = lock(&gpu.queue_state().streams);
        // SAFETY: the caller vouches for the event.
        unsafe { streams.import(context, event, (self.clone(), value)) }
    }

    /// An event that ends when `value` is reached. Its signal must have been issued to a GPU, or
    /// have taken effect. It waits for ready operations that are about to be issued.
    pub fn export_timepoint(&self, value: u64) -> Result<Arc<Event>> {
        let mut promise = None;
        wait::poll(Deadline::NEVER, || {
            let all_issued = TOTALS.get().unissued.load(Ordering::SeqCst) == 0;
            self.refresh()?;
            promise = self.counter().promise_for(value);
            Ok(promise.is_some() || self.is_reached(value)? || all_issued)
        })?;
        match promise {
            // An event that was never recorded counts as ended.
            _ if self.is_reached(value)? => Ok(Arc::new(Event::new(self.context()?, false)?)),
            Some((_, signal)) => Ok(signal.event),
            None => fail!(
                Value,
                "export_timepoint: the signal of the value {value} has not been issued to a GPU \
                 (the semaphore is at {}), and an event cannot stand for work that is still on the \
                 host; export after queuing it, or use stream.wait",
                self.counter().value()
            ),
        }
    }

    /// Whether a signal is issued to a GPU, so that [`Semaphore::query`] asks the driver.
    pub fn awaits_gpu(&self) -> Result<bool> {
        self.refresh().map(|()| self.counter().promise_for(0).is_some())
    }

    fn context(&self) -> Result<&'static Context> {
        self.device().context().map_or_else(|| Context::open(gpu::current_index()?), Ok)
    }

    /// Signals `value` after what a stream from outside the queues has been given so far.
    ///
    /// The stream rings the host, as it may park next until this signal is answered: a free on any
    /// thread then waits for it, and holds up every question to the driver. The event is for GPUs
    /// to wait on, and tells of a context that has died.
    pub(super) fn signal_after(&self, stream: &mut Enqueue, value: u64, keep: Owner) -> Result<()> {
        let timepoint = (self.clone(), value);
        let reached = [timepoint.clone()];
        stream.tell_host(move || {
            let reached = reached.clone();
            // What a signal lets go of may need the poller's lock.
            pool::spawn(move || Propagation::run(|next| next.signal(&reached, &Ok(()))));
        })?;
        let signal = SignalEvent { event: stream.mark()?, unconditional: false, rings: true };
        Propagation::run(|next| next.promise(&timepoint, &signal));
        stream.when_marked(signal.event, move |result| {
            let outcome = result.map_err(|error| SemaphoreFailure::caused_by(&error));
            Propagation::run(|next| next.signal(&[timepoint], &outcome));
            drop(keep);
        });
        Ok(())
    }

    /// Takes in the signals that a GPU has passed, for whoever has just synchronised with it.
    pub(super) fn catch_up(&self) -> Result<()> {
        while let Some((value, signal)) = self.counter().promise_for(0)
            && signal.event.is_reached().unwrap_or(true)
            && self.watch(value, &signal, Deadline::after(CATCH_UP))?
        {}
        Ok(())
    }

    /// Watches the GPU for a short while, if the signal of `value` is there and will not ring. A
    /// stream waits for a callback, so that never asks the driver, which may wait for the stream.
    pub(super) fn poll_gpu(&self, value: u64, deadline: Deadline) -> Result<()> {
        let promise = self.counter().promise_for(value).filter(|it| !it.1.rings && !in_callback());
        let Some((_, signal)) = promise else { return Ok(()) };
        self.watch(value, &signal, Deadline::after(WATCH.min(deadline.remaining()))).map(drop)
    }

    fn watch(&self, value: u64, signal: &SignalEvent, deadline: Deadline) -> Result<bool> {
        wait::poll(deadline, || {
            signal.event.context().run_completions();
            Ok(self.is_reached(value).unwrap_or(true))
        })
    }
}
