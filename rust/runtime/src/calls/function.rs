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
    /// What errors and traces call the function.
    fn name(&self) -> Arc<str>;

    /// Runs on a worker, and may block. Unless the call is in place or has no outputs, it ends with
    /// [`Run::deliver`] or [`Run::defer`]. A run never starts while an earlier run of the same call
    /// has timed out and is still running.
    fn run(&self, run: &Run) -> Result<()>;

    /// Whether it takes Python's GIL. If so, `run` calls [`Run::got_gil`] as soon as it has the GIL.
    fn needs_gil(&self) -> bool {
        false
    }

    /// Whether the function may go on reading its arguments after its run has ended. If so, it gets
    /// copies of those that came from a GPU.
    fn may_keep_args(&self) -> bool {
        false
    }

    /// Whether it is hostline's own wait for a semaphore. That does not queue behind the user's
    /// functions, and its error keeps its kind.
    fn is_internal(&self) -> bool {
        false
    }

    /// Whether a run in place always writes every byte of its outputs. If not, they are zeroed first.
    fn writes_whole_outputs(&self) -> bool {
        false
    }

    /// Whether the work is done in another process, so that this thread's CPU time says nothing.
    /// Only such a function is asked for [`Function::staging`] on the host.
    fn is_remote(&self) -> bool {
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

    /// Tells the function that it may run any number of times, or never, as when its call is captured.
    fn note_capture(&self) {}
}
