//! Tells what has been queued on the host since some moment, on any stream or queue.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::threads::queue::{self, Queue};
use crate::{Deadline, Device, timeline};

/// The work that had been queued at one moment.
#[derive(Default)]
pub struct HostWork {
    /// The queues that were busy, each with its count of steps.
    busy: Vec<(Arc<Queue>, u64)>,
    timelines_were_idle: bool,
    operations: usize,
}

impl HostWork {
    pub fn so_far() -> HostWork {
        let busy = queue::all_busy().into_iter().map(|queue| (queue.clone(), queue.queued()));
        let idle = timeline::wait_for_active(Deadline::after(Duration::ZERO));
        let operations = Device::cpu().backlog();
        HostWork { busy: busy.collect(), timelines_were_idle: idle.unwrap_or(false), operations }
    }

    /// After [`HostWork::wait_for_later`]: whether more queue operations wait for a signal than did.
    pub fn has_more_held(&self) -> bool {
        self.timelines_were_idle && Device::cpu().backlog() > self.operations
    }

    /// Waits for what any thread has queued since. Returns false at the deadline.
    pub fn wait_for_later(&self, deadline: Deadline) -> Result<bool> {
        if self.timelines_were_idle && !timeline::wait_for_active(deadline)? {
            return Ok(false);
        }
        // The first round lets streams pass their notifications, and the second waits for those.
        for queue in (0..2).flat_map(|_| queue::all_busy()) {
            let is_old =
                |(old, steps): &(_, u64)| Arc::ptr_eq(old, &queue) && *steps == queue.queued();
            if !self.busy.iter().any(is_old) && !queue.wait(deadline)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
