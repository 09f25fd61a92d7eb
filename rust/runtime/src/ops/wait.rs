//! A wait for a semaphore in the order of a stream.

use std::iter::{empty, once};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::calls::{Call, Function, Options, Run};
use crate::profile::Label;
use crate::timeline::{SemaphoreValue, sleep_until_settled};
use crate::{Deadline, Semaphore, Stream, failure};

/// How long a worker can outstay a wait that has reached `max_stall`.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// Has later work wait for `value`.
pub(super) fn queue(
    stream: &Stream,
    semaphore: Semaphore,
    value: u64,
    max_stall: f64,
) -> Result<()> {
    let id = semaphore.id();
    if !semaphore.is_reached(value)? {
        queue_wait(stream, semaphore, value, max_stall)?;
    }
    stream.traced(|| Label::new("timeline", "wait").ordered(once((id, value)), empty()), || Ok(()))
}

fn queue_wait(stream: &Stream, semaphore: Semaphore, value: u64, max_stall: f64) -> Result<()> {
    let promise = semaphore.promise_for(value);
    let promise = promise.filter(|(promised, signal)| *promised == value || signal.unconditional);
    let (Some(gpu), Some((_, signal))) = (stream.gpu(), promise) else {
        let park = Arc::new(WaitFunction([(semaphore, value)]));
        return Call::new(park, Options { max_stall, spin: false, ..Options::default() })
            .queue(stream)
            .map(drop);
    };
    let (mut work, submission) = (gpu.enqueue()?, stream.submission());
    work.wait_for(&signal.event)?;
    work.on_completion(move |_| {
        if let Err(error) = semaphore.check_not_failed()
            && semaphore.last_value() < value
        {
            failure::report("stream.wait", submission, error);
        }
    });
    Ok(())
}

/// Parks a stream, as any call does, until a semaphore has reached a value.
struct WaitFunction([SemaphoreValue; 1]);

impl Function for WaitFunction {
    fn name(&self) -> Arc<str> {
        format!("stream.wait for the value {}", self.0[0].1).into()
    }

    fn run(&self, run: &Run) -> Result<()> {
        let [(semaphore, value)] = &self.0;
        while run.is_open() && !semaphore.is_reached(*value)? {
            sleep_until_settled(&self.0, Deadline::after(LOOK_AGAIN))?;
        }
        Ok(())
    }

    fn is_internal(&self) -> bool {
        true
    }
}
