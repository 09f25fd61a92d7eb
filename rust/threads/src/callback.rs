//! Records whether this thread is inside a host function. A stream may be waiting for such a thread,
//! so the thread must not wait for that stream's device.

use std::cell::Cell;

use anyhow::Result;

use crate::streams::StreamSet;
use hostline_layout::require;

thread_local! {
    /// The index of the run that this thread is in, and the id of that run's [`StreamSet`].
    pub(crate) static CURRENT: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

/// Which replay the current host function is in, from 0. `None` outside a host function.
pub fn current_run() -> Option<u64> {
    CURRENT.get().map(|(index, _)| index)
}

pub fn in_callback() -> bool {
    CURRENT.get().is_some()
}

/// Runs `body` as the host function of the run `index`. Pass no `streams` if no stream of this
/// process waits for it, as in the child process of an `Isolated`.
pub fn as_run<T>(index: Option<u64>, streams: Option<&StreamSet>, body: impl FnOnce() -> T) -> T {
    let outer = CURRENT.replace(index.map(|index| (index, streams.map_or(0, |set| set.id))));
    let value = body();
    CURRENT.set(outer);
    value
}

/// Refuses a wait for `streams` if one of them may be waiting for this very thread.
/// `wait` describes it for the error, as in "waiting for a semaphore".
pub fn check_may_wait(wait: &str, streams: &StreamSet) -> Result<()> {
    require!(
        CURRENT.get().is_none_or(|(_, own)| own != streams.id),
        Runtime,
        "{wait} inside a host function would deadlock, since the device may be waiting for \
         that function; move this out of the host function"
    );
    Ok(())
}
