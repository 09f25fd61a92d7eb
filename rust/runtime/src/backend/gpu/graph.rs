//! Graphs that hostline captures and replays itself.

use anyhow::Result;

use super::driver::ExecutableHandle;
use super::{Context, GpuStream};

/// An instantiated graph. It owns what was tied to it, and may be dropped while a replay runs.
pub struct Graph {
    context: &'static Context,
    executable: Option<ExecutableHandle>,
}

impl Graph {
    /// Captures what `body` queues on `stream`. That must not be a default stream, which cannot be
    /// captured.
    pub fn capture(stream: &GpuStream, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let context = stream.context();
        let _entered = context.enter()?;
        context.driver().begin_capture(stream.raw())?;
        let recorded = body();
        let ended = context.driver().end_capture(stream.raw());
        recorded.and(ended.map(|executable| Graph { context, executable: Some(executable) }))
    }

    /// Queues one replay. Replays of one graph never overlap. One thread at a time may call it.
    pub fn launch(&self, stream: &GpuStream) -> Result<()> {
        let _entered = self.context.enter()?;
        let executable = self.executable.as_ref().expect("only `drop` takes it");
        self.context.driver().launch_graph(executable, stream.raw())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Some(executable) = self.executable.take() {
            self.context.release(move |driver| driver.destroy_graph(executable));
        }
    }
}
