//! The queue operations, and their checks.

use anyhow::Result;

use super::Fence;
use super::backlog::BacklogEntry;
use super::counter::Until;
use super::fence::points;
use super::operation::Operation;
use super::propagation::Propagation;
use super::work::{Placement, Work};
use crate::calls::{Call, Mode};
use crate::profile::{self, Label};
use crate::{Buffer, Device, Transfer, require};

/// All that orders a queue operation.
#[derive(Clone, Default)]
pub struct Order {
    pub wait: Fence,
    pub signal: Fence,
}

impl Order {
    fn check(&self, operation: &str) -> Result<()> {
        self.wait.timepoints().iter().try_for_each(|(semaphore, _)| semaphore.refresh())?;
        for (semaphore, value) in self.signal.timepoints() {
            let awaited = self.wait.value_of(semaphore);
            require!(
                awaited.is_none_or(|awaited| awaited < *value),
                Value,
                "{operation}: it signals the value {value} of a semaphore that it waits for at {}, \
                 so it would wait for itself; signal a higher value",
                awaited.unwrap_or_default()
            );
            semaphore.check_rises(operation, *value)?;
        }
        Ok(())
    }
}

/// Any thread may call these. None waits for other work, and each keeps alive all that it uses. An
/// error means that nothing was queued; what goes wrong later fails the signals.
impl Device {
    /// As [`crate::Stream::transfer`]. With no signal, its failure goes to [`crate::calls::check`].
    pub fn queue_transfer(&self, transfer: Transfer, order: Order) -> Result<()> {
        transfer.check_reach(self)?;
        self.submit(Work::Transfer(transfer), order)
    }

    /// Runs a blocking call. Its failure goes to its signals, or with none to [`crate::calls::check`].
    pub fn queue_call(&self, call: Call, order: Order) -> Result<()> {
        require!(
            call.signature.options.mode == Mode::Blocking,
            Value,
            "queue_call: it takes a blocking call"
        );
        call.signature.check("queue_call", self)?;
        self.submit(Work::Call(call), order)
    }

    /// A buffer that gets its memory when the waits are over. Queued work can name it at once, and
    /// it can be mapped from its signal until its release.
    pub fn queue_alloca(&self, nbytes: usize, order: Order) -> Result<Buffer> {
        let buffer = Buffer::deferred(self, nbytes)?;
        self.submit(Work::Allocate(buffer.clone()), order).map(|()| buffer)
    }

    /// Releases a buffer from [`Device::queue_alloca`]. Work that starts to use it later fails.
    pub fn queue_dealloca(&self, buffer: &Buffer, order: Order) -> Result<()> {
        require!(
            buffer.device().same_hardware(self),
            Value,
            "queue_dealloca: the buffer is on {} and not on {self}; use its own device",
            buffer.device()
        );
        buffer.claim_release()?;
        self.submit(Work::Release(buffer.clone()), order).inspect_err(|_| buffer.unclaim_release())
    }

    pub(crate) fn submit(&self, work: Work, order: Order) -> Result<()> {
        order.check(work.name())?;
        hostline_layout::cpu::settings()?;
        // This fails for a GPU in a forked child.
        self.context().map(|_| crate::backend::gpu::gpus()).transpose()?;
        let entry = BacklogEntry::new(self, &work)?;
        let until = if entry.placement == Placement::SharedStream {
            Until::Promised
        } else {
            Until::Reached
        };
        let is_brief = work.is_brief(entry.placement);
        let label = profile::session(self.streams()).map(|_| {
            let label = Label::new("queue", work.name()).moving(work.nbytes()).queued_now();
            Box::new(
                label.ordered(points(order.wait.timepoints()), points(order.signal.timepoints())),
            )
        });
        let (work, signals) = (Some(work), order.signal.into_timepoints());
        let (promised, shareable_waits) = Default::default();
        let op = Box::new(Operation { work, signals, promised, shareable_waits, entry, label });
        let ready = Propagation::run(|next| {
            next.hold(op, order.wait.timepoints(), until);
            is_brief.then(|| next.take_ready()).flatten()
        });
        ready.into_iter().for_each(|op| op.run(None));
        Ok(())
    }
}
