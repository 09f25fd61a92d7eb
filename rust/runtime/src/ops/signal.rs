//! A signal in the order of a stream.

use std::iter::{empty, once};

use anyhow::Result;

use crate::profile::Label;
use crate::threads::pool;
use crate::timeline::{Propagation, SemaphoreFailure, SignalEvent};
use crate::{Semaphore, Stream};

/// Signals `value` after the work queued so far.
pub(super) fn queue(stream: &Stream, semaphore: Semaphore, value: u64) -> Result<()> {
    let label = || Label::new("timeline", "signal").ordered(empty(), once((semaphore.id(), value)));
    stream.traced(label, || Ok(()))?;
    let signal = [(semaphore, value)];
    let Some(gpu) = stream.gpu() else {
        let queue = stream.state().work();
        queue.check_room()?;
        queue.push(move |_turn| Propagation::run(|next| next.signal(&signal, &Ok(()))));
        return Ok(());
    };
    // The stream rings the host, as it may park next until this signal is answered: a free on any
    // thread then waits for it, and holds up every question to the driver. The event is for GPUs
    // to wait on, and tells of a context that has died.
    let (mut work, reached, stream) = (gpu.enqueue()?, signal.clone(), stream.clone());
    work.tell_host(move || {
        let reached = reached.clone();
        // What a signal lets go of may need the poller's lock.
        pool::spawn(move || Propagation::run(|next| next.signal(&reached, &Ok(()))));
    })?;
    let promise = SignalEvent { event: work.mark()?, unconditional: false, rings: true };
    Propagation::run(|next| next.promise(&signal[0], &promise));
    work.when_marked(promise.event, move |result| {
        let outcome = result.map_err(|error| SemaphoreFailure::caused_by(&error));
        Propagation::run(|next| next.signal(&signal, &outcome));
        drop(stream);
    });
    Ok(())
}
