//! hostline's own work on the host, in the order of a GPU's stream. It never needs the GIL.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{CallPlan, Doorbell, Handler, Loss, Mailbox, Wait};
use crate::Kind;
use crate::backend::gpu::Enqueue;
use crate::failure::{self, Submission};
use crate::threads::pool::Job;

/// The time limit of a step. Only a stopped process comes near it.
const MAX_STALL: Duration = Duration::from_secs(60);

struct HostStep {
    step: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    wait: Wait,
    mailbox: Mailbox,
    submission: Submission,
}

impl Handler for HostStep {
    fn arrived(&mut self, run: u64) -> Option<Job> {
        let (step, mailbox, submission) =
            (self.step.clone(), self.mailbox.clone(), self.submission.clone());
        let job = move || {
            step().unwrap_or_else(|error| {
                failure::report("a step on the host", submission.clone(), error)
            });
            // Whoever waits for the stream must find that the step's arrays have been let go.
            drop(step);
            mailbox.answer(run, true);
        };
        if self.wait == Wait::Answer {
            return Some(Box::new(job));
        }
        job();
        None
    }

    fn lost(&mut self, _run: u64, loss: Loss) {
        let error = match loss {
            Loss::GaveUp(_) => Kind::CallbackTimeout.error(
                "the process was stopped (by Ctrl-Z or a debugger, say) or got no CPU for too \
                 long, so the GPU went on without it; queue the work again",
            ),
            // Such a step writes no data. A signal's semaphore raises the death of its context.
            Loss::ContextDied(_) if self.wait == Wait::Nothing => return,
            Loss::ContextDied(error) => error,
        };
        failure::report("a step on the host", self.submission.clone(), error);
    }
}

/// A step owns what it uses. In a graph it runs on every replay.
impl Enqueue<'_> {
    /// Runs `step` on a worker, while the stream waits. Its error is reported.
    pub fn on_host(&mut self, step: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<()> {
        self.queue_step(Arc::new(step), Wait::Answer)
    }

    /// Runs `step`, which must not block, once the stream has come here and before the host hears
    /// of any later call. The stream does not wait.
    pub(crate) fn tell_host(&mut self, step: impl Fn() + Send + Sync + 'static) -> Result<()> {
        let step = move || {
            step();
            Ok(())
        };
        self.queue_step(Arc::new(step), Wait::Nothing)
    }

    fn queue_step(
        &mut self,
        step: Arc<dyn Fn() -> Result<()> + Send + Sync>,
        wait: Wait,
    ) -> Result<()> {
        let mailbox = Mailbox::new(self.context().staging(Mailbox::NBYTES, true)?);
        let handler = Box::new(HostStep {
            step,
            wait,
            mailbox: mailbox.clone(),
            submission: self.submission(),
        });
        let (sends, receives, when) = Default::default();
        let plan = CallPlan {
            mailbox,
            sends,
            receives,
            when,
            wait,
            spin: true,
            max_stall: MAX_STALL,
            has_host_outputs: false,
        };
        self.still_keeping(|work| Doorbell::queue(work, plan, handler, Box::new(()))).map(drop)
    }
}
