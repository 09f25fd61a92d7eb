//! Signals and waits in the order of a stream.

use std::iter::{empty, once};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::Semaphore;
use super::counter::Promise;
use super::fence::{Timepoint, sleep_until_settled};
use super::propagation::Propagation;
use crate::calls::{Call, Function, Options, Run};
use crate::profile::Label;
use crate::{Deadline, Stream, require};

/// How long a worker can outstay a wait that has reached `max_stall`.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

impl Stream {
    /// Signals `value` after the work queued so far. Any thread may call it, and it can block as
    /// queuing a copy does.
    pub fn signal(&self, semaphore: &Semaphore, value: u64) -> Result<()> {
        semaphore.check_rises("signal", value)?;
        self.check_not_captured("signal")?;
        self.show(|| {
            Label::new("timeline", "signal").ordered(empty(), once((semaphore.id(), value)))
        })?;
        if let Some(stream) = self.gpu() {
            return semaphore.signal_after(&mut stream.enqueue()?, value, Box::new(self.clone()));
        }
        let queue = self.host_queue().expect("it is not a GPU's stream");
        queue.check_room()?;
        let semaphore = semaphore.clone();
        queue.push(move |_hold| _ = Propagation::run(|next| next.advance(&semaphore, value)));
        Ok(())
    }

    /// Has later work wait for `value`. If the semaphore fails, or after `max_stall` seconds, the
    /// stream goes on and the failure is reported as a call's is. Otherwise as [`Stream::signal`].
    pub fn wait_for(&self, semaphore: &Semaphore, value: u64, max_stall: f64) -> Result<()> {
        let name = format!("stream.wait for the value {value}");
        let park = WaitFunction { name: name.into(), timepoint: [(semaphore.clone(), value)] };
        let call = Call::new(Arc::new(park), Options { max_stall, ..Options::default() });
        call.signature.validate()?;
        self.check_not_captured("wait")?;
        if !semaphore.is_reached(value)? {
            self.queue_wait(semaphore, value, call)?;
        }
        self.show(|| Label::new("timeline", "wait").ordered(once((semaphore.id(), value)), empty()))
    }

    fn queue_wait(&self, semaphore: &Semaphore, value: u64, park: Call) -> Result<()> {
        let promise = semaphore.counter().promise_for(value);
        let promise =
            promise.filter(|(promised, signal)| *promised == value || signal.is_unconditional());
        let (Some(stream), Some((_, signal))) = (self.gpu(), promise) else {
            return park.queue(self).map(drop);
        };
        let mut enqueue = stream.enqueue()?;
        enqueue.wait_for(&signal.event)?;
        let (stream, semaphore) = (self.clone(), semaphore.clone());
        enqueue.on_completion(move |_| {
            if let Err(error) = semaphore.check_not_failed()
                && semaphore.counter().value() < value
            {
                stream.report("stream.wait", error);
            }
        });
        Ok(())
    }

    /// Puts a moment in the trace, if there is one.
    fn show(&self, label: impl FnOnce() -> Label) -> Result<()> {
        self.traced(label, || Ok(()))
    }

    fn check_not_captured(&self, operation: &str) -> Result<()> {
        require!(
            !self.is_capturing()?,
            Value,
            "{operation}: the stream is being captured, and a replay cannot use the same value of \
             a semaphore again; {operation} outside the capture"
        );
        Ok(())
    }
}

/// Parks a stream, as any call does, until a timepoint is reached.
struct WaitFunction {
    name: Arc<str>,
    timepoint: [Timepoint; 1],
}

impl Function for WaitFunction {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &Run) -> Result<()> {
        let [(semaphore, value)] = &self.timepoint;
        while run.is_open() && !semaphore.is_reached(*value)? {
            sleep_until_settled(&self.timepoint, Deadline::after(LOOK_AGAIN))?;
        }
        Ok(())
    }

    fn is_internal(&self) -> bool {
        true
    }
}
