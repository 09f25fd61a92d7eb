//! The stopwatch for work on the host.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::Result;
use hostline_runtime::{Deadline, HostWork};

use crate::workload::{HostClock, Sample, Stopwatch, Workload, idle};

/// A stream runs on for a moment after it has reported its work done. Less than this many seconds,
/// or than this share of a sample, is not counted as work.
const SLACK: (f64, f64) = (25e-6, 0.1);
/// How long queued work gets to end the first time, when it may be held on purpose, and later.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];

/// Times a stretch on the host's clock, along with what it queues on the CPU device.
pub struct HostStopwatch<'a> {
    workload: &'a dyn Workload,
    clock: HostClock,
    before: RefCell<HostWork>,
    stretches: Cell<usize>,
    /// The stretches that left work queued.
    unfinished: Cell<usize>,
    /// Those that left work waiting for a semaphore.
    held: Cell<usize>,
    gave_up: Cell<bool>,
}

impl<'a> HostStopwatch<'a> {
    pub fn new(workload: &'a dyn Workload) -> Self {
        Self {
            workload,
            clock: HostClock::new(),
            before: RefCell::default(),
            stretches: Cell::new(0),
            unfinished: Cell::new(0),
            held: Cell::new(0),
            gave_up: Cell::new(false),
        }
    }

    /// What the user should know about the stretches so far.
    pub fn warning(&self) -> Option<&'static str> {
        if self.gave_up.get() {
            return Some(
                "The function queues work on the CPU device that did not end within seconds, and \
                 that work is not in the times.",
            );
        }
        if 2 * self.held.get() > self.stretches.get() {
            return Some(
                "The function queues work that still waits for a semaphore when it returns, and \
                 that work is not in the times.",
            );
        }
        (2 * self.unfinished.get() > self.stretches.get()).then_some(
            "The function queues work on the CPU device and returns before it ends, so the times \
             include a wait for it. Wait inside the function, or name the stream to be timed.",
        )
    }
}

impl Stopwatch for HostStopwatch<'_> {
    fn start(&self) -> Result<()> {
        self.before.replace(HostWork::so_far());
        self.clock.start()
    }

    fn stop(&self) -> Result<Sample> {
        let (returned, before) = (self.clock.stop()?, self.before.take());
        self.stretches.update(|count| count + 1);
        if self.gave_up.get() || before.wait_for_later(Deadline::after(Duration::ZERO))? {
            self.held.update(|count| count + usize::from(before.has_more_held()));
            return Ok(returned);
        }
        let deadline = Deadline::after(PATIENCE[usize::from(self.unfinished.get() > 0)]);
        let ended = idle(self.workload, || {
            self.gave_up.set(!before.wait_for_later(deadline)?);
            self.clock.stop()
        })?;
        if self.gave_up.get() || ended.time - returned.time < SLACK.0.max(SLACK.1 * returned.time) {
            return Ok(returned);
        }
        self.unfinished.update(|count| count + 1);
        Ok(ended)
    }
}
