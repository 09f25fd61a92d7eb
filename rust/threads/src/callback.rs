//! Whether this thread is inside a call's function, which a stream may be waiting for.

use std::cell::Cell;

use anyhow::Result;

use crate::streams::StreamSet;
use hostline_layout::require;

thread_local! {
    /// The run's index, and the id of its streams.
    pub(crate) static CURRENT: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

/// Inside a function: which replay this is, from 0.
pub fn current_run() -> Option<u64> {
    CURRENT.get().map(|(index, _)| index)
}

pub fn in_callback() -> bool {
    CURRENT.get().is_some()
}

/// Runs `body` as part of a run. Without `streams`, no stream of this process waits for it.
pub fn as_run<T>(index: Option<u64>, streams: Option<&StreamSet>, body: impl FnOnce() -> T) -> T {
    let outer = CURRENT.replace(index.map(|index| (index, streams.map_or(0, |set| set.id))));
    let value = body();
    CURRENT.set(outer);
    value
}

/// Refuses a wait for the streams that may be waiting for this very thread.
pub fn check_may_wait(operation: &str, streams: &StreamSet) -> Result<()> {
    require!(
        CURRENT.get().is_none_or(|(_, own)| own != streams.id),
        Runtime,
        "{operation} inside a callback would deadlock, since it waits for the callback's own \
         device; wait outside the callback"
    );
    Ok(())
}
