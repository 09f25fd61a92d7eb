//! `synchronize` for those who must not block, as a fence.

use std::sync::Arc;

use anyhow::Result;

use super::{Fence, Semaphore};
use crate::threads::process::PerProcess;
use crate::threads::queue::Queue;
use crate::threads::timeline::after_all;
use crate::{Deadline, Stream, failure, require};

/// Catching up with a GPU takes moments, so one worker does it for every wait that is due.
static CATCH_UPS: PerProcess<Arc<Queue>> = PerProcess::new();

impl Stream {
    /// A fence that is reached when [`Stream::synchronize`] would return, if it were called now.
    /// [`Stream::check`] then gives that one's result. It can block as queuing a copy does.
    pub fn when_synchronized(&self) -> Result<Fence> {
        let done = self.device().create_semaphore(0);
        let (fence, stream) = (Fence::at(&done, 1), self.clone());
        let Some(gpu) = self.gpu() else {
            self.timepoint().then(|| stream.signal_after_background(done));
            return Ok(fence);
        };
        let (mut work, context) = (gpu.enqueue()?, gpu.context());
        require!(
            !work.is_captured(),
            Value,
            "cannot wait for a stream that is being captured; end the capture first"
        );
        work.on_completion(drop).then(move || {
            CATCH_UPS.get_or(Queue::new).push(move |_turn| {
                _ = context.catch_up(Deadline::NEVER);
                stream.signal_after_background(done);
            });
        });
        Ok(fence)
    }

    /// Returns the death of its GPU's context, or its oldest failure that nobody has seen.
    pub fn check(&self) -> Result<()> {
        self.gpu().map(|gpu| gpu.context().check_alive()).transpose()?;
        failure::check_stream(self.state())
    }

    fn signal_after_background(self, done: Semaphore) {
        after_all(self.state().background_timepoints().into(), move || _ = done.signal(1));
    }
}
