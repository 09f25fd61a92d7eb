//! The stopwatch for work on the host.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::Result;
use hostline_runtime::threads::streams::unfinished_on_host;
use hostline_runtime::threads::timeline::{Timepoint, wait_for_all};
use hostline_runtime::{Deadline, Device};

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
    /// The work that was unfinished when the stretch began, which is not timed.
    earlier: RefCell<Vec<Timepoint>>,
    /// How many queue operations were unfinished then.
    earlier_backlog: Cell<usize>,
    /// How many queue operations had failed before the first stretch.
    earlier_failures: usize,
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
            earlier: RefCell::default(),
            earlier_backlog: Cell::new(0),
            earlier_failures: Device::cpu().failed_operations(),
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
                "The function queues work on the CPU device that was still running several \
                 seconds later, and that work is not in the times.",
            );
        }
        if Device::cpu().failed_operations() > self.earlier_failures {
            return Some(
                "Work in the CPU device's queue failed, or was skipped because a semaphore that it \
                 waits for had failed. The times are those of work that was not done. Wait for \
                 its signal inside the function to see the error.",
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
        self.earlier.replace(unfinished_on_host());
        self.earlier_backlog.set(Device::cpu().backlog());
        self.clock.start()
    }

    fn stop(&self) -> Result<Sample> {
        let (returned, earlier) = (self.clock.stop()?, self.earlier.take());
        self.stretches.update(|count| count + 1);
        if self.gave_up.get() || wait_for_later(&earlier, Deadline::after(Duration::ZERO))? {
            let has_more_held = Device::cpu().backlog() > self.earlier_backlog.get();
            self.held.update(|count| count + usize::from(has_more_held));
            return Ok(returned);
        }
        let deadline = Deadline::after(PATIENCE[usize::from(self.unfinished.get() > 0)]);
        let ended = idle(self.workload, || {
            self.gave_up.set(!wait_for_later(&earlier, deadline)?);
            self.clock.stop()
        })?;
        if self.gave_up.get() || ended.time - returned.time < SLACK.0.max(SLACK.1 * returned.time) {
            return Ok(returned);
        }
        self.unfinished.update(|count| count + 1);
        Ok(ended)
    }
}

/// Waits for the work that any thread has queued after `earlier`, and for the work that follows from
/// it, such as notifications and chains of queue operations. Returns false at the deadline.
fn wait_for_later(earlier: &[Timepoint], deadline: Deadline) -> Result<bool> {
    loop {
        // Work can move to a timeline that the first look has already passed.
        let mut later = [unfinished_on_host(), unfinished_on_host()].concat();
        later.retain(|latest| !earlier.iter().any(|old| old.includes(latest)));
        if later.is_empty() || !wait_for_all(&later, deadline)? {
            return Ok(later.is_empty());
        }
    }
}
