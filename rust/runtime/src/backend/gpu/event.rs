//! Events, which mark a point in a GPU's stream.

use std::mem::ManuallyDrop;

use anyhow::Result;

use super::Context;
use super::driver::EventHandle;
use crate::Deadline;
use crate::memory::Use;
use crate::threads::wait;

/// An event that [`super::Enqueue::record`] places in a stream. Any thread may use it.
pub struct Event {
    context: &'static Context,
    pub(super) handle: ManuallyDrop<EventHandle>,
}

impl Event {
    pub fn new(context: &'static Context, timed: bool) -> Result<Event> {
        let _entered = context.enter()?;
        Ok(Event { context, handle: ManuallyDrop::new(context.driver().create_event(timed)?) })
    }

    pub fn context(&self) -> &'static Context {
        self.context
    }

    pub fn handle(&self) -> usize {
        self.handle.get()
    }

    pub fn is_reached(&self) -> Result<bool> {
        let _entered = self.context.enter_relaxed()?;
        self.context.driver().is_reached(&self.handle)
    }

    /// Waits until the stream has reached the event. Returns false at the deadline.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        wait::poll(deadline, || self.is_reached())
    }

    /// Returns the time from `start` to this event. Both must be timed, and must have been reached.
    pub fn seconds_since(&self, start: &Event) -> Result<f64> {
        let _entered = self.context.enter_relaxed()?;
        self.context.driver().seconds_between(&start.handle, &self.handle)
    }
}

impl Use for Event {
    fn event(&self) -> usize {
        self.handle()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the field after `drop`.
        let handle = unsafe { ManuallyDrop::take(&mut self.handle) };
        self.context.release(move |driver| driver.destroy_event(handle));
    }
}
