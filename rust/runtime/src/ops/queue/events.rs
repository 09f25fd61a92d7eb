//! Turns CUDA events into signals, and signals into CUDA events.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::backlog;
use crate::backend::gpu::{self, Context, Event};
use crate::threads::process::PerProcess;
use crate::threads::{lock, wait};
use crate::timeline::WeakSemaphore;
use crate::{Deadline, Device, Semaphore, fail};

/// The verdicts that hold operations back from being issued.
static AWAITED_VERDICTS: PerProcess<Mutex<Vec<WeakSemaphore>>> = PerProcess::new();

pub(super) fn note_awaited_verdict(verdict: &Semaphore) {
    let mut awaited = lock(AWAITED_VERDICTS.get());
    if awaited.len() == awaited.capacity() {
        awaited.retain(WeakSemaphore::is_live);
        let live = awaited.len();
        awaited.reserve(live);
    }
    awaited.push(verdict.downgrade());
}

/// Has the operations that await a verdict issued without it, and says whether there were any.
/// Their signals still fail if their waits do, but their work is then not skipped.
fn issue_without_verdicts() -> bool {
    let awaited = std::mem::take(&mut *lock(AWAITED_VERDICTS.get()));
    awaited.iter().filter_map(WeakSemaphore::upgrade).for_each(|verdict| _ = verdict.signal(1));
    !awaited.is_empty()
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
        let mut streams = lock(&gpu.queue_state().shared_streams);
        // SAFETY: the caller vouches for the event.
        unsafe { streams.import(context, event, (self.clone(), value)) }
    }

    /// An event that ends when `value` is reached. Its signal must have been issued to a GPU, or
    /// have taken effect. It waits for ready operations that are about to be issued.
    pub fn export_timepoint(&self, value: u64) -> Result<Arc<Event>> {
        let mut promise = None;
        wait::poll(Deadline::NEVER, || {
            let is_all_issued = backlog::is_all_issued();
            self.refresh()?;
            promise = self.promise_for(value);
            Ok(promise.is_some()
                || self.is_reached(value)?
                || is_all_issued && !issue_without_verdicts())
        })?;
        match promise {
            // An event that was never recorded counts as ended.
            _ if self.is_reached(value)? => Ok(Arc::new(Event::new(self.context()?, false)?)),
            Some((_, signal)) => Ok(signal.event),
            None => fail!(
                Value,
                "export_timepoint: the signal of the value {value} has not been issued to a GPU \
                 (the semaphore is at {}), and an event cannot stand for work that is still on \
                 the host; queue the signal on a GPU first, or use stream.wait",
                self.last_value()
            ),
        }
    }

    /// The semaphore's own GPU, or else the thread's current one.
    fn context(&self) -> Result<&'static Context> {
        self.device().context().map_or_else(|| Context::open(gpu::current_index()?), Ok)
    }
}
