//! Tracing what is queued on a stream.

use std::time::Instant;

use anyhow::Result;

use super::Stream;
use crate::profile::{self, Label, Track};

impl Stream {
    /// Traces what `queue` puts on this stream, unless it is being captured.
    #[inline]
    pub(crate) fn traced<T>(
        &self,
        label: impl FnOnce() -> Label,
        queue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(stream) = self.gpu() {
            return stream.traced(label, queue);
        }
        let state = self.state();
        let Some(entry) = profile::open(&state.set, || Track::Stream(state.id)) else {
            return queue();
        };
        let (label, (started, start)) = (label(), std::sync::mpsc::sync_channel(1));
        state.work().push(move |_hold| _ = started.send(Instant::now()));
        let queued = queue()?;
        state.work().push(move |_hold| {
            entry.close(label, start.try_recv().expect("the steps run in order"), Instant::now());
        });
        Ok(queued)
    }
}
