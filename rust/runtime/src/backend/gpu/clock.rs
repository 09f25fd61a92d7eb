//! Converting the times of a GPU's events to the host's clock, for traces.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Context, Enqueue, Event, GpuStream};
use crate::Deadline;
use crate::profile::{self, Entry, Label, Track};
use crate::threads::lock;

/// The driver gives intervals as single-precision milliseconds, which are exact to 0.1 µs for this
/// long. An older anchor is therefore replaced.
const ANCHOR_SECONDS: f64 = 1.0;

/// Holds the anchor: a recent event, and its time on the host's clock.
pub(super) struct Clock(Mutex<(Event, Instant)>);

impl Context {
    /// Chooses what traces show: with `on_gpu`, when the GPU ran the work, and otherwise when the
    /// host queued it.
    pub(crate) fn time_traces(&'static self, on_gpu: bool) -> Result<()> {
        *lock(&self.clock) = on_gpu.then(|| Clock::new(self).map(Arc::new)).transpose()?;
        Ok(())
    }
}

impl GpuStream {
    /// Traces what `queue` puts on this stream, unless it is being captured.
    #[inline]
    pub(crate) fn traced<T>(
        &self,
        label: impl FnOnce() -> Label,
        queue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(entry) = profile::open(&self.state().set, || Track::Stream(self.state().id))
        else {
            return queue();
        };
        let (work, clock) = (self.enqueue()?, lock(&self.context().clock).clone());
        match clock {
            _ if work.is_captured() => queue(),
            Some(clock) => clock.time(work, entry, label(), queue),
            None => {
                let start = Instant::now();
                queue().inspect(|_| entry.close(label(), start, Instant::now()))
            }
        }
    }
}

impl Clock {
    fn new(context: &'static Context) -> Result<Clock> {
        let (stream, anchor) = (GpuStream::create(context)?, Event::new(context, true)?);
        // The first round wakes the GPU, so that the second is seen soon after it happens.
        for _ in 0..2 {
            stream.enqueue()?.record(&anchor)?;
            anchor.wait(Deadline::NEVER)?;
        }
        Ok(Clock(Mutex::new((anchor, Instant::now()))))
    }

    /// Closes `entry` with the GPU's times for what `queue` puts on the stream.
    fn time<T>(
        self: &Arc<Self>,
        mut work: Enqueue,
        entry: Entry,
        label: Label,
        queue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (start, end) = (Event::new(work.context(), true)?, Event::new(work.context(), true)?);
        work.record(&start)?;
        let queued = queue()?;
        // The work is queued, so a failure from here on costs only its span.
        if work.record(&end).is_ok() {
            let clock = self.clone();
            work.on_completion(move |outcome| {
                if let Ok((start, end)) = outcome.and_then(|()| clock.read(start, &end)) {
                    entry.close(label, start, end);
                }
            });
        }
        Ok(queued)
    }

    fn read(&self, start: Event, end: &Event) -> Result<(Instant, Instant)> {
        let mut anchor = lock(&self.0);
        let (offset, length) = (start.seconds_since(&anchor.0)?, end.seconds_since(&start)?);
        let distance = Duration::from_secs_f64(offset.abs());
        let began = if offset < 0.0 { anchor.1 - distance } else { anchor.1 + distance };
        if offset > ANCHOR_SECONDS {
            *anchor = (start, began);
        }
        Ok((began, began + Duration::from_secs_f64(length.max(0.0))))
    }
}
