//! Tells what has been queued on the host since some moment, on any stream or queue.

use std::time::Duration;

use anyhow::Result;

use crate::threads::streams::unfinished_on_host;
use crate::threads::timeline::Timepoint;
use crate::{Deadline, Device, ops};

/// The work that had been queued at one moment.
#[derive(Default)]
pub struct HostWork {
    busy: Vec<Timepoint>,
    timelines_were_idle: bool,
    operations: usize,
}

impl HostWork {
    pub fn so_far() -> HostWork {
        let busy = unfinished_on_host();
        let idle = ops::wait_for_active(Deadline::after(Duration::ZERO));
        let operations = Device::cpu().backlog();
        HostWork { busy, timelines_were_idle: idle.unwrap_or(false), operations }
    }

    /// After [`HostWork::wait_for_later`]: whether more queue operations wait for a signal than did.
    pub fn has_more_held(&self) -> bool {
        self.timelines_were_idle && Device::cpu().backlog() > self.operations
    }

    /// Waits for what any thread has queued since. Returns false at the deadline.
    pub fn wait_for_later(&self, deadline: Deadline) -> Result<bool> {
        if self.timelines_were_idle && !ops::wait_for_active(deadline)? {
            return Ok(false);
        }
        // The first round lets streams pass their notifications, and the second waits for those.
        for latest in (0..2).flat_map(|_| unfinished_on_host()) {
            if !self.busy.iter().any(|old| old.includes(&latest)) && !latest.wait(deadline)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
