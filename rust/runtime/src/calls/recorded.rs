//! A call in a command buffer.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::site::Site;
use super::state::{Closer, TaskState};
use super::{Call, Join, Signature, Task, on_cpu, on_gpu};
use crate::failure::Divert;
use crate::threads::process::PerProcess;
use crate::{Backed, Device, Stream, require};

/// A recorded call. It keeps all of its arrays alive, also those that a graph only borrows.
pub struct Recorded {
    pub signature: Signature,
    task: Arc<TaskState>,
    closer: Arc<Closer>,
    device: Device,
    /// What all its runs on the CPU device share. A GPU makes its own when it captures the call.
    site: PerProcess<Arc<Site>>,
}

impl Recorded {
    pub(crate) fn new(call: Call, device: &Device, divert: Divert) -> Result<(Recorded, Task)> {
        let (Call { function, signature }, stream) = (call, device.stream());
        let task = TaskState::new(function, &signature.options, stream.state().clone(), true);
        task.divert_failures(divert);
        let (closer, device, site) = (task.closer(), device.clone(), PerProcess::new());
        let recorded = Recorded { signature, task: task.clone(), closer, device, site };
        Ok((recorded, Task::new(task, None, stream).recorded()))
    }

    pub fn name(&self) -> &str {
        &self.task.name
    }

    /// Whether a run of it is queued on the CPU device.
    pub fn is_running(&self) -> bool {
        self.site.existing().is_some_and(|site| Arc::strong_count(site) > 1)
    }

    pub fn is_of(&self, task: &Task) -> bool {
        Arc::ptr_eq(&self.task, &task.state)
    }

    /// Call it before the run `index` is queued on `stream`, to give that run the stream's feed.
    pub(crate) fn promise_values(&self, index: u64, stream: &Stream) {
        self.task.promise_values(index, stream.state());
    }

    /// Call it once a GPU has ended the run `index`.
    pub(crate) fn forget_values_if_skipped(&self, index: u64) {
        self.task.forget_values_if_skipped(index);
    }

    fn site(&self) -> Result<&Arc<Site>> {
        let Recorded { signature, task, closer, device, site } = self;
        require!(
            site.existing().is_some() || !task.was_locked_at_fork(),
            Runtime,
            "the call of {} was starting or ending in another thread when this process was \
             forked; record its command buffer again here",
            task.name
        );
        let make = || Site::on_cpu(task.clone(), Some(closer.clone()), signature.clone(), device);
        Ok(site.get_or(make))
    }

    /// On the CPU device it queues the run `index`. On a GPU it joins the stream's capture.
    pub(crate) fn queue(&self, stream: &Stream, index: u64) -> Result<Option<Join>> {
        let Some(gpu) = stream.gpu() else {
            return on_cpu::queue(stream, self.site()?.clone(), index, false);
        };
        let signature = Backed::new(Cow::Borrowed(&self.signature))?;
        on_gpu::queue(gpu.enqueue()?, &self.task, Some(self.closer.clone()), &signature)
    }

    /// As [`Recorded::queue`] on the CPU device, for the blocking calls that `call_at` finds at
    /// `positions` in `source`. The stream holds `source` until it reaches the last of them.
    pub(crate) fn queue_series<T: Send + Sync + 'static>(
        source: Arc<T>,
        positions: Range<usize>,
        call_at: fn(&T, usize) -> &Recorded,
        stream: &Stream,
        index: u64,
    ) -> Result<()> {
        positions.clone().try_for_each(|at| call_at(&source, at).site().map(drop))?;
        on_cpu::queue_series(stream, index, source, positions, move |source, at| {
            call_at(source, at).site.existing().expect("the site was made above").clone()
        })
    }
}
