//! Counts a queue's unfinished operations, and waits for those that need no further signal.
//!
//! An operation becomes active only when its waits are over. One that is held may never run, so
//! only the exit waits for it, and gives up when nothing runs.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use anyhow::Result;

use super::device_state::QueueState;
use super::placement::Placement;
use crate::threads::process::PerProcess;
use crate::threads::timeline::{Ticket, Timepoint, wait_for_all};
use crate::threads::{lock, wait};
use crate::{Deadline, Device, failure, require};

/// The most unfinished operations of one device.
const MAX_BACKLOG: usize = 1 << 22;

/// How many operations have been submitted to all devices' queues. It gives each its number.
static SUBMITTED: AtomicU64 = AtomicU64::new(0);
/// The active operations of all devices, with the one that was submitted first in front.
static ACTIVE: PerProcess<Mutex<BTreeSet<Key>>> = PerProcess::new();
/// How many ready operations are sure to end, or to be issued to a GPU, soon.
static UNISSUED: PerProcess<AtomicUsize> = PerProcess::new();

/// An operation's number, and how often it has been active before. The count is needed because an
/// operation that is held again may become active before its earlier [`Active`] is dropped.
type Key = (u64, u32);

/// Whether no further signal will be issued to a GPU unless the program, or a function, acts.
pub(super) fn is_all_issued() -> bool {
    UNISSUED.get().load(SeqCst) == 0
}

/// Whether no queue has an operation whose waits are over.
pub(crate) fn are_all_idle() -> bool {
    lock(ACTIVE.get()).is_empty()
}

impl Device {
    /// Waits for the work queued so far on all streams and for the queue operations that need no
    /// further signal, then returns the oldest failure that nobody has seen. Any thread may call it.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        self.check_may_wait("waiting")?;
        // The unfinished work is listed first, which leaves out work that is queued during the waits.
        let (on_host, operations) = (self.streams().unfinished_work_and_calls(), self.submitted());
        require!(
            self.context().map_or(Ok(true), |context| context.wait(deadline))?
                && self.streams().end_of_replays().wait(deadline)?
                && wait_for_all(&on_host, deadline)?
                && operations.wait(deadline)?,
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

    pub(crate) fn submitted(&self) -> Submitted {
        Submitted { end: self.queue_state().all.latest(), count: SUBMITTED.load(SeqCst) }
    }
}

/// The operations that had been submitted to a device's queue at one moment.
pub(crate) struct Submitted {
    end: Timepoint,
    /// How many operations all devices had been given then.
    count: u64,
}

impl Submitted {
    /// Waits for the operations that need no further signal. Returns false at the deadline. Later
    /// operations do not count, so a thread that keeps submitting cannot starve it.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        let Submitted { end, count } = self;
        // An active operation of any device may yet signal one that is held here.
        let may_go_on = || lock(ACTIVE.get()).first().is_some_and(|first| first.0 < *count);
        // Nothing announces that the rest is held, so the wait for the end is made in slices.
        let slice = || deadline.min(Deadline::after(wait::LONGEST_SPIN));
        wait::poll(deadline, || Ok(end.is_reached() || !may_go_on() || end.wait(slice())?))
    }
}

/// An operation's place in its device's backlog, which it leaves when this is dropped.
pub(super) struct BacklogEntry {
    pub device: Device,
    pub placement: Placement,
    /// Set from when the operation is ready until it has been issued.
    pub unissued: Option<Unissued>,
    /// Set from when its waits are over.
    active: Option<Active>,
    next_key: Key,
    _unfinished: Ticket,
}

/// Counts an operation as active, in [`ACTIVE`] and on its device's timeline.
struct Active {
    key: Key,
    _ticket: Ticket,
}

/// Counts an operation as ready and not yet issued. Drop it after making its promises.
pub(super) struct Unissued(());

impl BacklogEntry {
    pub fn new(device: &Device, placement: Placement, name: &str) -> Result<BacklogEntry> {
        let backlog = device.queue_state().backlog.fetch_add(1, SeqCst);
        let next_key = (SUBMITTED.fetch_add(1, SeqCst), 0);
        let (_unfinished, device) = (device.queue_state().all.issue(), device.clone());
        let entry =
            BacklogEntry { device, placement, unissued: None, active: None, next_key, _unfinished };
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
        if self.active.is_some() {
            return;
        }
        let key = self.next_key;
        self.next_key.1 += 1;
        lock(ACTIVE.get()).insert(key);
        self.active = Some(Active { key, _ticket: self.state().active.issue() });
        // A function can take any time, so nobody waits for what follows it to be issued.
        if self.placement != Placement::OwnStream {
            UNISSUED.get().fetch_add(1, SeqCst);
            self.unissued = Some(Unissued(()));
        }
    }

    /// Undoes [`BacklogEntry::activate`] once the result is dropped.
    pub fn deactivate(&mut self) -> impl Sized + use<> {
        (self.unissued.take(), self.active.take())
    }
}

impl Drop for BacklogEntry {
    fn drop(&mut self) {
        self.state().backlog.fetch_sub(1, SeqCst);
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        lock(ACTIVE.get()).remove(&self.key);
    }
}

impl Drop for Unissued {
    fn drop(&mut self) {
        UNISSUED.get().fetch_sub(1, SeqCst);
    }
}
