//! Counts a queue's unfinished operations, and waits for those that need no further signal.
//!
//! An operation becomes active only when its waits are over. One that is held may never run, so
//! only the exit waits for it, and gives up when nothing runs.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;

use super::device_state::QueueState;
use super::placement::Placement;
use crate::threads::process::PerProcess;
use crate::threads::timeline::{Ticket, Timeline, TimelineSet};
use crate::threads::wait;
use crate::{Deadline, Device, failure, require};

/// The most unfinished operations of one device.
const MAX_BACKLOG: usize = 1 << 22;

/// The timelines of all devices' queues.
static QUEUES: TimelineSet = TimelineSet::new();
/// How many ready operations are sure to end, or to be issued to a GPU, soon.
static UNISSUED: PerProcess<AtomicUsize> = PerProcess::new();

pub(super) fn new_timeline(device: &Device) -> Arc<Timeline> {
    let timeline = device.streams().add_timeline();
    QUEUES.insert(&timeline);
    timeline
}

/// Whether no further signal will be issued to a GPU unless the program, or a function, acts.
pub(super) fn is_all_issued() -> bool {
    UNISSUED.get().load(SeqCst) == 0
}

/// Whether no queue has an operation whose waits are over.
pub(crate) fn are_all_idle() -> bool {
    // A chain can move to a queue that the first look has already passed.
    (0..2).all(|_| QUEUES.unfinished().is_empty())
}

impl Device {
    /// Waits for the work queued so far on all streams and for the queue operations that need no
    /// further signal, then returns the oldest failure that nobody has seen. Any thread may call it.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        self.check_may_wait("waiting")?;
        require!(
            self.context().map_or(Ok(true), |context| context.wait(deadline))?
                && self.streams().wait(deadline)?
                && self.wait_for_queues(deadline)?,
            Timeout,
            "synchronize: {self} is still busy at the timeout; its work goes on"
        );
        failure::check_device(self.streams())
    }

    /// How many of its queue operations are unfinished.
    pub fn backlog(&self) -> usize {
        self.queue_state().backlog.load(SeqCst)
    }

    /// How many of its queue operations have failed so far, or were skipped after a failure.
    pub fn failed_operations(&self) -> usize {
        self.queue_state().failed.load(SeqCst)
    }

    /// Waits for its operations that need no further signal. Returns false at the deadline.
    pub(crate) fn wait_for_queues(&self, deadline: Deadline) -> Result<bool> {
        let active = &self.queue_state().active;
        // An operation that ends can start others, which have later timepoints.
        while !active.is_idle() {
            if !active.latest().wait(deadline)? {
                return Ok(false);
            }
        }
        // What is left is held, but another device's operations may yet signal it.
        wait::poll(deadline, || Ok(self.backlog() == 0 && active.is_idle() || are_all_idle()))
    }
}

/// An operation's place in its device's backlog, which it leaves when this is dropped.
pub(super) struct BacklogEntry {
    pub device: Device,
    pub placement: Placement,
    /// Set from when the operation is ready until it has been issued.
    pub unissued: Option<Unissued>,
    /// Set from when its waits are over.
    ticket: Option<Ticket>,
    _holds_up_exit: Ticket,
}

/// Counts an operation as ready and not yet issued. Drop it after making its promises.
pub(super) struct Unissued(());

impl BacklogEntry {
    pub fn new(device: &Device, placement: Placement, name: &str) -> Result<BacklogEntry> {
        let backlog = device.queue_state().backlog.fetch_add(1, SeqCst);
        let (_holds_up_exit, device) = (device.queue_state().all.issue(), device.clone());
        let entry =
            BacklogEntry { device, placement, unissued: None, ticket: None, _holds_up_exit };
        require!(
            backlog < MAX_BACKLOG,
            Memory,
            "{name}: the backlog of {} is at its limit of {MAX_BACKLOG} operations; signal or \
             fail what they wait for, and let them finish",
            entry.device
        );
        Ok(entry)
    }

    pub fn state(&self) -> &QueueState {
        self.device.queue_state()
    }

    /// Has `synchronize` wait for the operation from now on.
    pub fn activate(&mut self) {
        if self.ticket.is_some() {
            return;
        }
        self.ticket = Some(self.state().active.issue());
        // A function can take any time, so nobody waits for what follows it to be issued.
        if self.placement != Placement::OwnStream {
            UNISSUED.get().fetch_add(1, SeqCst);
            self.unissued = Some(Unissued(()));
        }
    }

    /// Undoes [`BacklogEntry::activate`] once the result is dropped.
    pub fn deactivate(&mut self) -> impl Sized + use<> {
        (self.unissued.take(), self.ticket.take())
    }
}

impl Drop for BacklogEntry {
    fn drop(&mut self) {
        self.state().backlog.fetch_sub(1, SeqCst);
    }
}

impl Drop for Unissued {
    fn drop(&mut self) {
        UNISSUED.get().fetch_sub(1, SeqCst);
    }
}
