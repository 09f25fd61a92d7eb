//! What a call runs: Python, C, C++ or another process.

use std::any::Any;
use std::sync::Arc;

use anyhow::Result;

use super::Run;
use crate::Buffer;
use crate::backend::gpu::Context;

/// What [`super::Task::feed`] hands to later runs. It is dropped on any thread, and must not block.
pub type Values = Arc<dyn Any + Send + Sync>;

/// It is dropped on any thread, so its drop must not block.
pub trait Function: Any + Send + Sync {
    /// For messages.
    fn name(&self) -> Arc<str>;

    /// Runs on a worker, and may block. Unless the call is in place or has no outputs, it ends with
    /// [`Run::deliver`]. A run never starts while one that has timed out is still running.
    fn run(&self, run: &Run) -> Result<()>;

    /// If so, `run` calls [`Run::got_gil`] as soon as it has the GIL.
    fn needs_gil(&self) -> bool {
        false
    }

    /// One of hostline's own does not wait behind the user's, and its error keeps its kind.
    fn is_internal(&self) -> bool {
        false
    }

    /// Memory for the call's staged arguments and results, where the function needs them in a place
    /// of its own. It is aligned to 64 bytes, and pinned if there is a `context`.
    fn staging(
        &self,
        _nbytes: usize,
        _context: Option<&'static Context>,
    ) -> Option<Result<Buffer>> {
        None
    }

    /// The call is being captured or recorded, so it may run any number of times, or never.
    fn note_capture(&self) {}
}
