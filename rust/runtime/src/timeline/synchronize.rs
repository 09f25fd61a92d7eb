//! `synchronize` for those who must not block, as a fence.

use std::sync::{Arc, OnceLock};

use anyhow::Result;

use super::Fence;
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
        let (fence, calls) = (Fence::at(&done, 1), self.state().end_of_calls());
        let signal = move || _ = done.signal(1);
        let Some(gpu) = self.gpu() else {
            after_all(vec![calls, self.timepoint()], signal);
            return Ok(fence);
        };
        let (mut work, context) = (gpu.enqueue()?, gpu.context());
        require!(
            !work.is_captured(),
            Value,
            "cannot wait for a stream that is being captured; end the capture first"
        );
        // `tell_host` runs its step in the stream's order. At that step the host knows of the
        // functions of all earlier replays, and of none that this stream replays later.
        let (streams, replays) = (self.state().set.clone(), Arc::new(OnceLock::new()));
        if context.has_captured_call() {
            let (streams, replays) = (streams.clone(), replays.clone());
            work.tell_host(move || _ = replays.set(streams.end_of_replays()))?;
        } else {
            _ = replays.set(streams.end_of_replays());
        }
        work.on_completion(drop).then(move || {
            CATCH_UPS.get_or(Queue::new).push(move |_turn| {
                _ = context.catch_up(Deadline::NEVER);
                // No ring comes if the context has died.
                let replays = replays.get_or_init(|| streams.end_of_replays()).clone();
                after_all(vec![calls, replays], signal);
            });
        });
        Ok(fence)
    }

    /// Returns the death of its GPU's context, or its oldest failure that nobody has seen.
    pub fn check(&self) -> Result<()> {
        self.gpu().map(|gpu| gpu.context().check_alive()).transpose()?;
        failure::check_stream(self.state())
    }
}
