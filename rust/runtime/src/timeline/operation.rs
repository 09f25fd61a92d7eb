//! One queue operation, from when its waits are over until its signals.

use smallvec::SmallVec;

use super::Semaphore;
use super::backlog::BacklogEntry;
use super::events::SignalEvent;
use super::failure::SemaphoreFailure;
use super::fence::{Timepoint, Timepoints};
use super::propagation::Propagation;
use super::stream_pool::StreamPool;
use super::work::{Placement, Work};
use super::workers::Busy;
use crate::profile::{self, Label, Track};

/// A queue operation. Whoever has the box is the one who may act on it.
pub(super) struct Operation {
    /// `None` once it has run.
    pub work: Option<Work>,
    pub signals: Timepoints,
    /// The waits that were only promised when the operation was let go.
    pub promised: SmallVec<[(Timepoint, SignalEvent); 1]>,
    /// Kept alive, since other processes can still signal them.
    pub shareable_waits: Vec<Semaphore>,
    pub entry: BacklogEntry,
    /// If its device was being profiled when it was queued.
    pub label: Option<Box<Label>>,
}

impl Operation {
    /// Hands a ready operation to the workers.
    pub(super) fn dispatch(self: Box<Self>) {
        let state = self.entry.state();
        let workers = match self.entry.placement {
            Placement::Host => &state.copiers,
            Placement::SharedStream => &state.issuer,
            Placement::OwnStream => &state.callers,
        };
        workers.clone().push(self);
    }

    /// Without `busy` this is the thread that queued it, which must not be held up.
    pub(super) fn run(mut self: Box<Self>, busy: Option<Busy>) {
        if self.entry.placement == Placement::SharedStream {
            return StreamPool::issue(self, busy);
        }
        let (work, device) = (self.work.as_ref().expect("it runs once"), &self.entry.device);
        let result = match self.label.take() {
            Some(label) => {
                profile::on_host(device.streams(), || (Track::Queue, *label), || work.run(device))
            }
            None => work.run(device),
        };
        let outcome = result.map_err(|error| self.report(work.name(), error));
        self.work = None;
        drop(busy);
        Propagation::run(|next| next.finish(self, &outcome));
    }

    /// Makes sure that the operation's own error is heard of, even if it has no signal.
    pub(super) fn report(&self, operation: &str, error: anyhow::Error) -> SemaphoreFailure {
        let failure = SemaphoreFailure::caused_by(&error);
        if self.signals.is_empty() {
            self.entry.device.stream().report(operation, error);
        }
        failure
    }
}
