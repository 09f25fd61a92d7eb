//! What a kind of device must provide. Arguments are valid by the time they get here, and any
//! thread may call any method.

pub(crate) mod cpu;
pub mod cuda;
mod memory;

use std::any::Any;
use std::sync::Arc;

use anyhow::Result;

use crate::calls::{Call, Join, Lane, Progress};
use crate::{Deadline, Transfer};
pub(crate) use memory::{Block, Supplier, os_error};

/// A queued call, and its second half if it is deferred.
pub(crate) type Queued = (Arc<Progress>, Option<Box<dyn Join>>);

/// Is told why queued work failed, on any thread and perhaps under a lock. It must not block.
pub(crate) type OnFailure = Arc<dyn Fn(anyhow::Error) + Send + Sync>;

pub(crate) trait DeviceBackend: Any + Send + Sync {
    fn name(&self) -> String;

    fn supplier(&self) -> &'static dyn Supplier;

    fn default_stream(self: Arc<Self>) -> Arc<dyn StreamBackend>;

    fn create_stream(self: Arc<Self>) -> Result<Arc<dyn StreamBackend>>;

    /// Waits for the work queued so far on all streams and lanes. Returns false at the deadline.
    fn wait(&self, deadline: Deadline) -> Result<bool>;

    /// A cap on the threads of a copy in host memory.
    fn host_threads(&self) -> Option<usize> {
        None
    }
}

/// What these methods queue runs after all earlier work, and keeps its views alive until it ends.
pub(crate) trait StreamBackend: Any + Send + Sync {
    /// It is not empty. `on_failure` gives whom to tell if it fails when it runs.
    fn transfer(&self, transfer: &Transfer, on_failure: &dyn Fn() -> OnFailure) -> Result<()>;

    fn call(&self, call: Call) -> Result<Queued>;

    /// Waits for the work queued so far, but not for the lane. Returns false at the deadline.
    fn wait(&self, deadline: Deadline) -> Result<bool>;

    /// Then waits for the functions that this work has left running.
    fn wait_for_lane(&self, deadline: Deadline) -> Result<bool> {
        self.lane().queue().wait(deadline)
    }

    /// Runs, in order, the functions that the stream has passed without waiting for them.
    fn lane(&self) -> &Arc<Lane>;
}
