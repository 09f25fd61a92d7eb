//! Counts of unfinished queue operations: for the limit on them, and for those who wait for them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;

use super::device_state::State;
use super::work::{Placement, Work};
use crate::threads::process::PerProcess;
use crate::threads::wait::Notifier;
use crate::{Deadline, Device, failure, require};

/// The most unfinished operations of one device.
const MAX_BACKLOG: usize = 1 << 22;

/// The counts of all devices together.
#[derive(Default)]
pub(super) struct Totals {
    active: AtomicUsize,
    /// Active operations that are sure to end or to be issued soon: those without functions.
    pub unissued: AtomicUsize,
    changed: Notifier,
}

pub(super) static TOTALS: PerProcess<Totals> = PerProcess::new();

/// Waits for all work that needs no further signal from the program. Returns false at the deadline.
pub(crate) fn wait_for_active(deadline: Deadline) -> Result<bool> {
    let totals = TOTALS.get();
    totals.changed.wait(deadline, || totals.active.load(SeqCst) == 0)
}

impl Device {
    /// Waits for the work queued so far on all streams and for the queue operations that need no
    /// further signal, then returns the oldest failure that nobody has seen. Any thread may call it.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        self.check_may_wait("synchronize")?;
        require!(
            self.context().map_or(Ok(true), |context| context.wait(deadline))?
                && self.streams().wait(deadline)?
                && self.wait_for_queues(deadline)?,
            Timeout,
            "synchronize: {self} is still busy at the timeout; its work goes on"
        );
        failure::check_device(self.streams())
    }

    /// Its unfinished queue operations.
    pub(crate) fn backlog(&self) -> usize {
        self.queue_state().backlog.load(SeqCst)
    }

    /// As [`wait_for_active`] for one device, whose held work other devices may yet let go.
    pub(crate) fn wait_for_queues(&self, deadline: Deadline) -> Result<bool> {
        let (state, totals) = (self.queue_state(), TOTALS.get());
        let is_done = || state.backlog.load(SeqCst) == 0 || totals.active.load(SeqCst) == 0;
        totals.changed.wait(deadline, is_done)
    }
}

/// An operation's place in the counts, which it leaves when dropped.
pub(super) struct BacklogEntry {
    pub device: Device,
    pub placement: Placement,
    active: bool,
    unissued: bool,
}

impl BacklogEntry {
    pub fn new(device: &Device, work: &Work) -> Result<BacklogEntry> {
        let backlog = device.queue_state().backlog.fetch_add(1, SeqCst);
        let (device, placement) = (device.clone(), work.placement(device));
        let entry = BacklogEntry { device, placement, active: false, unissued: false };
        require!(
            backlog < MAX_BACKLOG,
            Memory,
            "{}: the backlog of {} is at its limit of {MAX_BACKLOG} operations; signal or fail \
             what they wait for, and let them finish",
            work.name(),
            entry.device
        );
        Ok(entry)
    }

    pub fn state(&self) -> &State {
        self.device.queue_state()
    }

    pub fn activate(&mut self) {
        if !std::mem::replace(&mut self.active, true) {
            TOTALS.get().active.fetch_add(1, SeqCst);
            if self.placement != Placement::OwnStream {
                self.unissued = true;
                TOTALS.get().unissued.fetch_add(1, SeqCst);
            }
        }
    }

    /// The caller lowers [`Totals::unissued`] by the result, once it has made the promises.
    pub fn take_unissued(&mut self) -> usize {
        std::mem::take(&mut self.unissued).into()
    }
}

impl Drop for BacklogEntry {
    fn drop(&mut self) {
        let totals = TOTALS.get();
        if self.unissued {
            totals.unissued.fetch_sub(1, SeqCst);
        }
        let drained = self.state().backlog.fetch_sub(1, SeqCst) == 1;
        if self.active && totals.active.fetch_sub(1, SeqCst) == 1 || drained {
            totals.changed.notify();
        }
    }
}
