//! A call in a command buffer.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;

use super::site::Site;
use super::state::{Closer, TaskState};
use super::{Call, Join, Signature, Task, on_cpu, on_gpu};
use crate::failure::Divert;
use crate::{Backed, Device, Stream};

/// It keeps all of its arrays, also those that a graph only borrows.
pub(crate) struct Recorded {
    pub signature: Signature,
    task: Arc<TaskState>,
    closer: Arc<Closer>,
    /// On the CPU device.
    site: Option<Arc<Site>>,
}

impl Recorded {
    pub fn new(call: Call, device: &Device, divert: Divert) -> Result<(Recorded, Task)> {
        let (Call { function, mut signature }, stream) = (call, device.stream());
        signature.check("call", device)?;
        let task =
            TaskState::new(function, signature.options.name.take(), stream.state().clone(), true);
        task.divert_failures(divert);
        let closer = task.closer();
        let on_cpu = || Site::on_cpu(task.clone(), Some(closer.clone()), signature.clone(), device);
        let site = stream.gpu().is_none().then(on_cpu);
        Ok((
            Recorded { signature, task: task.clone(), closer, site },
            Task::new(task, None, stream).recorded(),
        ))
    }

    pub fn name(&self) -> &str {
        &self.task.name
    }

    /// On the CPU device: whether a run is queued.
    pub fn is_running(&self) -> bool {
        self.site.as_ref().is_some_and(|site| Arc::strong_count(site) > 1)
    }

    pub fn is_of(&self, task: &Task) -> bool {
        Arc::ptr_eq(&self.task, &task.state)
    }

    /// On the CPU device it queues the run `index`. On a GPU it joins the stream's capture.
    pub fn queue(&self, stream: &Stream, index: u64) -> Result<Option<Join>> {
        let Some(gpu) = stream.gpu() else {
            return on_cpu::queue(
                stream,
                self.site.clone().expect("it is for the CPU device"),
                index,
                false,
            );
        };
        let signature = Backed::new(Cow::Borrowed(&self.signature))?;
        on_gpu::queue(gpu.enqueue()?, &self.task, Some(self.closer.clone()), &signature)
    }
}
