//! A device's queue: work that only semaphores order.
//!
//! An [`Operation`] goes through these states. Whoever has its box is the one who may act on it.
//!
//! | State | Who has it | What ends the state |
//! |---|---|---|
//! | Held | The semaphores that it waits for, so a backlog costs no thread and no scan | Its last wait ends, or one fails |
//! | Ready | The list of its [`Placement`] | A worker or a stream is free |
//! | Running | A worker, or a callback on its stream's timepoint | Its work ends |
//! | Held again | The semaphores whose events a GPU has waited for in the host's place | The host sees those signals too |
//! | Finished | Nobody: it has given its signals, or failed them | |
//!
//! The lock of the shared streams is held while work is issued, so it is taken before a semaphore's
//! lock. No other lock here is held while another is taken.

mod backlog;
mod device_state;
mod events;
mod operation;
mod own_streams;
mod placement;
mod shared_streams;
mod workers;

use anyhow::Result;

pub(crate) use backlog::are_all_idle;

use super::Op;
use crate::calls::Mode;
use crate::profile::{self, Label};
use crate::timeline::{Propagation, Until, points};
use crate::{Device, Fence, require};
use backlog::BacklogEntry;
use operation::Operation;
use placement::Placement;

/// All that orders a queue operation.
#[derive(Clone, Default)]
pub struct Order {
    /// The operation starts when this is reached. If it fails, the work is skipped.
    pub wait: Fence,
    /// This is signalled when the work has ended, or failed if the work or a wait has.
    pub signal: Fence,
}

impl Order {
    fn validate(&self, operation: &str) -> Result<()> {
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

/// Adds work that has been validated to `device`'s queue. It waits for no other work.
pub(super) fn submit(device: &Device, work: Op, order: Order) -> Result<()> {
    let name = work.name_in_queue();
    let placement = Placement::of(&work, device).ok_or_else(|| work.not_for("a queue"))?;
    require!(
        !matches!(&work, Op::Call(call) if call.signature.options.mode != Mode::Blocking),
        Value,
        "{name}: a call in a device's queue cannot be joined later; leave out join=False"
    );
    order.validate(name)?;
    hostline_layout::cpu::settings()?;
    // This fails for a GPU in a forked child.
    device.context().map(|_| crate::backend::gpu::gpus()).transpose()?;
    let (is_brief, session) = (placement.is_brief(&work), profile::session(device.streams()));
    let runs_at_once = is_brief
        && placement == Placement::Host
        && session.is_none()
        && order.wait.is_reached().unwrap_or(false);
    let entry = (!runs_at_once).then(|| BacklogEntry::new(device, placement, name)).transpose()?;
    // Nothing can refuse the operation after this, so the claim never has to be undone.
    if let Op::Release(buffer) = &work {
        buffer.claim_release()?;
    }
    let Some(entry) = entry else {
        operation::run_at_once(device, work, order.signal.timepoints());
        return Ok(());
    };

    let waits = order.wait.timepoints();
    let label = session.map(|_| {
        let label = Label::new("queue", name).moving(work.nbytes()).queued_now();
        Box::new(label.ordered(points(waits), points(order.signal.timepoints())))
    });
    let until = if placement == Placement::SharedStream { Until::Promised } else { Until::Reached };
    let shareable_waits = waits.iter().map(|it| &it.0).filter(|it| it.is_shareable()).cloned();
    let operation = Box::new(Operation {
        name,
        work: Some(work),
        signals: order.signal.into_timepoints(),
        promised: Default::default(),
        _shareable_waits: shareable_waits.collect(),
        entry,
        label,
    });
    let ready = Propagation::run(|next| {
        next.hold(operation, waits, until);
        is_brief.then(|| next.take_ready()).flatten()
    });
    ready.into_iter().for_each(|operation| operation.run_now());
    Ok(())
}
