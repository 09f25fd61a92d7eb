//! A wait for a semaphore in the order of a stream. It holds no thread.
//!
//! If the signal has been issued to a GPU, a GPU's stream waits for its event. Otherwise the stream
//! parks in a call that finishes later, when the semaphore answers or `max_stall` runs out. A GPU
//! does that by a memory operation if its driver can, and so holds no SM either.

use std::iter::{empty, once};
use std::sync::Arc;

use anyhow::Result;

use super::signal::hold_back_later_signals;
use crate::backend::gpu::GpuStream;
use crate::calls::{Call, Function, Options, Run};
use crate::failure::Failure;
use crate::profile::Label;
use crate::timeline::SignalEvent;
use crate::{Fault, Kind, Semaphore, Stream};

/// Makes the stream's later work wait until `semaphore` has reached `value`.
pub(super) fn queue(
    stream: &Stream,
    semaphore: Semaphore,
    value: u64,
    max_stall: f64,
) -> Result<()> {
    let id = semaphore.id();
    if !semaphore.is_reached(value)? {
        // The signal of a higher value may itself be waiting for this stream, unless it is
        // unconditional.
        let promise = semaphore.promise_for(value);
        let promise = promise.filter(|(higher, signal)| *higher == value || signal.unconditional);
        match stream.gpu().zip(promise) {
            Some((gpu, (_, signal))) => wait_for_event(stream, gpu, &signal, semaphore, value)?,
            None => {
                let options = Options { max_stall, spin: false, ..Options::default() };
                Call::new(Arc::new(Park { semaphore, value }), options).queue(stream)?;
            }
        }
    }
    stream.traced(|| Label::new("timeline", "wait").ordered(once((id, value)), empty()), || Ok(()))
}

/// Makes the stream wait for the event of a signal that is already queued on a GPU. An event cannot
/// carry a failure, so the host watches the semaphore and reports it if it fails.
fn wait_for_event(
    stream: &Stream,
    gpu: &GpuStream,
    signal: &SignalEvent,
    semaphore: Semaphore,
    value: u64,
) -> Result<()> {
    gpu.enqueue()?.wait_for(&signal.event)?;
    let (submission, holds_synchronize) = (stream.submission(), stream.state().on_gpu.issue());
    let holds_signals = signal.verdict.is_some().then(|| hold_back_later_signals(stream));
    let report = move |outcome: Result<()>| {
        if let Err(error) = outcome {
            // The error may be another stream's failure, and this stream needs one of its own.
            let heading = Fault { kind: Kind::Semaphore, message: name_of(value) + " failed" };
            Failure::new(heading, error, false, None, submission).tell(None);
        }
        drop((holds_signals, holds_synchronize));
    };
    semaphore.subscribe(value, report).detach();
    Ok(())
}

fn name_of(value: u64) -> String {
    format!("stream.wait for the value {value}")
}

/// The function of the call that parks a stream.
struct Park {
    semaphore: Semaphore,
    value: u64,
}

impl Function for Park {
    fn name(&self) -> Arc<str> {
        name_of(self.value).into()
    }

    fn run(&self, run: &Run) -> Result<()> {
        if !self.semaphore.is_reached(self.value)? {
            let pending = run.defer()?;
            let subscription = self.semaphore.subscribe(self.value, move |outcome| match outcome {
                Ok(()) => pending.finish(None),
                Err(error) => pending.fail(error),
            });
            run.on_end(move |_| drop(subscription));
        }
        Ok(())
    }

    fn is_internal(&self) -> bool {
        true
    }
}
