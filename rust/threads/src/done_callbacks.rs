//! Runs the program's done callbacks, one at a time, so that however many are due they take one
//! worker. The exit waits for them.

use std::sync::Arc;

use anyhow::Result;

use crate::pool;
use crate::process::PerProcess;
use crate::queue::Queue;
use crate::streams::add_exit_timeline;

static QUEUE: PerProcess<Arc<Queue>> = PerProcess::new();

/// Returns a closure that has `callback` run soon. The closure never blocks, so it can subscribe to
/// a timepoint; the callback itself may take its time. Dropping the closure cancels the callback.
pub fn prepare<F: FnOnce() + Send + 'static>(callback: F) -> Result<impl FnOnce() + Send + use<F>> {
    pool::ensure_worker()?;
    let queue = QUEUE.get_or(|| Queue::on(add_exit_timeline()));
    // The exit must know of the callback before its task is done, or it could miss it.
    let ticket = queue.timeline().issue();
    Ok(move || {
        queue.push(move |_turn| {
            callback();
            drop(ticket);
        });
    })
}
