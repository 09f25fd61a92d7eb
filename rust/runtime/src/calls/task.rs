//! What the caller of a call holds.

use std::any::Any;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::call::unwrap_bad_selection;
use super::reason::Reason;
use super::run_state::RunState;
use super::state::{End, TaskState};
use super::{Function, Values, on_cpu, on_gpu};
use crate::failure::{self, Failure};
use crate::memory::HostWrites;
use crate::threads::lock;
use crate::threads::pool::Job;
use crate::threads::timeline::Subscription;
use crate::{Deadline, Stream, fail, require};

/// The second half of a `join=False` call.
pub(crate) enum Join {
    Cpu(Arc<RunState>),
    Gpu(on_gpu::Join),
}

impl Join {
    /// Queues the wait and the writing of the outputs on a stream of the device of `origin`.
    pub fn queue(&self, origin: &Stream, stream: &Stream) -> Result<()> {
        match self {
            Join::Cpu(run) => on_cpu::join(stream, run),
            Join::Gpu(join) => join.queue(origin, stream),
        }
    }
}

enum Joining {
    /// The task has nothing to join. This holds the remedy that the error gives.
    Impossible(&'static str),
    Pending(Join),
    Joined,
}

/// A queued call, or all replays of a captured or recorded one. Dropping it cancels nothing. Any
/// thread may use it.
pub struct Task {
    pub(super) state: Arc<TaskState>,
    joining: Mutex<Joining>,
    stream: Stream,
    done_on_return: bool,
    is_recorded: bool,
    /// The outputs of a call with `join=False`, whose readers wait once the join is queued.
    pub(crate) writes_at_join: HostWrites,
}

/// Cancels a callback of [`Task::when_ready`] when dropped.
#[must_use]
pub struct ReadyCallback {
    task: Arc<TaskState>,
    waiting: Option<Arc<Mutex<Waiting>>>,
}

/// A callback that waits for each of a task's ends in turn, so that it sees a join which is queued
/// meanwhile.
#[derive(Default)]
struct Waiting {
    wake: Option<Job>,
    subscriptions: Vec<Subscription>,
}

impl Waiting {
    fn go_on(this: Arc<Mutex<Waiting>>, task: Arc<TaskState>) {
        let Some((_, end)) = task.next_end() else {
            let wake = lock(&this).wake.take();
            return wake.map_or((), |wake| wake());
        };
        let (waiting, awaited) = (this.clone(), task.clone());
        let subscription = end.subscribe(move || Waiting::go_on(waiting, awaited));
        lock(&this).subscriptions.push(subscription);
    }
}

impl ReadyCallback {
    /// Lets the callback run in any case.
    pub fn detach(mut self) {
        self.waiting = None;
    }
}

impl Drop for ReadyCallback {
    fn drop(&mut self) {
        let waiting = self.waiting.take().filter(|_| !self.task.is_inherited());
        let waiting = waiting.map(|waiting| std::mem::take(&mut *lock(&waiting)));
        drop(waiting);
    }
}

impl Task {
    pub(super) fn new(state: Arc<TaskState>, join: Option<Join>, stream: Stream) -> Task {
        let joining = join.map_or(
            Joining::Impossible("pass join=False to the call if you want to join it later"),
            Joining::Pending,
        );
        Task {
            state,
            joining: Mutex::new(joining),
            stream,
            done_on_return: false,
            is_recorded: false,
            writes_at_join: HostWrites::default(),
        }
    }

    pub(super) fn done_on_return(mut self) -> Task {
        self.done_on_return = true;
        self
    }

    pub(super) fn recorded(mut self) -> Task {
        self.is_recorded = true;
        *lock(&self.joining) =
            Joining::Impossible("a recorded call is joined by commands.join(task)");
        self
    }

    /// The name that the user gave the call, or else that of its function.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// Whether it is captured or recorded.
    pub fn is_captured(&self) -> bool {
        self.state.is_captured
    }

    /// Runs that have ended, failed and skipped ones included.
    pub fn runs(&self) -> u64 {
        self.state.runs()
    }

    /// Whether the function has ended, failed or been skipped; for a captured call, at least once.
    pub fn done(&self) -> bool {
        self.runs() > 0
    }

    /// Whether [`Task::result`] would return without waiting.
    pub fn is_ready(&self) -> bool {
        self.state.next_end().is_none()
    }

    /// Waits until the function has ended, its arguments are let go and, unless the join is still
    /// to be queued, the outputs are written; then returns its failure. For a captured call it does
    /// not wait, and returns the first failure not yet reported.
    pub fn result(&self, deadline: Deadline) -> Result<()> {
        self.check_process()?;
        if let Some(id) = self.state.origin.captured {
            failure::check_captured(id)?;
            return match &*lock(&self.joining) {
                Joining::Pending(Join::Gpu(join)) if join.is_too_late(&self.stream) => {
                    Err(self.state.failure_of(0, Reason::NeverJoined).to_error())
                }
                _ => Ok(()),
            };
        }
        require!(
            self.wait(deadline)?,
            Timeout,
            "result: the call of {} had not finished at the timeout; it goes on, and you can wait \
             again",
            self.name()
        );
        self.state.take_failure()
    }

    /// As [`Task::result`] of an eager call, but the stream may still be writing the outputs.
    pub fn outcome(&self, deadline: Deadline) -> Result<()> {
        match self.state.next_end() {
            Some((End::Run, run)) if run.wait(deadline)? => self.state.take_failure(),
            Some((End::Stream | End::Join, _)) if self.done() => self.state.take_failure(),
            _ => self.result(deadline),
        }
    }

    /// The failure of an eager call, once nothing but this task refers to it.
    pub fn seen_failure(&self) -> Option<Failure> {
        (!self.state.is_inherited()).then(|| self.state.failure())?.filter(|it| !it.is_unseen())
    }

    /// Returns false at the deadline.
    fn wait(&self, deadline: Deadline) -> Result<bool> {
        if !self.done() && !deadline.remaining().is_zero() {
            self.stream.check_may_wait("waiting")?;
        }
        while let Some((end, timepoint)) = self.state.next_end() {
            let is_reached = match (end, self.stream.gpu()) {
                // The GPU is now microseconds from its end, sooner than the watcher would look.
                (End::Stream | End::Join, Some(gpu)) => gpu.context().wait_for(timepoint, deadline),
                _ => timepoint.wait(deadline),
            };
            if !is_reached? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// What the function gave to [`Run::finish`], once an eager call has succeeded.
    pub fn value(&self) -> Option<&dyn Any> {
        self.state.value.get().map(|value| &**value as &dyn Any)
    }

    /// The call's function, until an eager call has ended or a captured one is closed.
    pub fn function(&self) -> Option<Arc<dyn Function>> {
        (!self.state.is_inherited()).then(|| self.state.function())?
    }

    /// Calls `wake` once [`Task::result`] would not wait: now, or on the thread that ends the call.
    /// That can be the watchdog, so `wake` must not block.
    pub fn when_ready(&self, wake: impl FnOnce() + Send + 'static) -> ReadyCallback {
        let waiting = Waiting { wake: Some(Box::new(wake)), subscriptions: Vec::new() };
        let waiting = Arc::new(Mutex::new(waiting));
        Waiting::go_on(waiting.clone(), self.state.clone());
        ReadyCallback { task: self.state.clone(), waiting: Some(waiting) }
    }

    /// Returns the function, or the reason why [`Task::feed`] would refuse any values.
    pub fn function_to_feed(&self) -> Result<Arc<dyn Function>> {
        self.check_process()?;
        let name = self.name();
        require!(
            self.is_captured(),
            Value,
            "feed: the call of {name} is neither captured nor recorded, and runs once; pass the \
             values as its arguments"
        );
        let Some(function) = self.state.function() else {
            fail!(
                Value,
                "feed: the task of {name} is closed, or its graph or command buffer is gone; \
                 capture or record the call again"
            );
        };
        Ok(function)
    }

    /// Gives `values` to the replays that are queued on `stream` from now on, until its next feed.
    /// `feeds.rs` says what other replays get. It waits for no replay, but can block as queuing
    /// does. The values are kept until later feeds have replaced them and their runs have ended.
    pub fn feed(&self, values: Values, stream: &Stream) -> Result<()> {
        self.feed_for(values, stream, Some(stream))
    }

    /// As [`Task::feed`], for a caller that names no stream. A command buffer's replays then get
    /// the values on any stream, and other replays once `current` has reached the feed.
    pub fn feed_every_stream(&self, values: Values, current: &Stream) -> Result<()> {
        self.feed_for(values, current, None)
    }

    fn feed_for(&self, values: Values, stream: &Stream, named: Option<&Stream>) -> Result<()> {
        self.function_to_feed()?;
        self.check_stream("feed", stream)?;
        let (state, reached) = (self.state.clone(), Mutex::new(Some(values.clone())));
        let reach = move || state.feed(|feeds| feeds.reached = lock(&reached).take());
        match stream.gpu().map(|stream| stream.enqueue()).transpose()? {
            None => on_cpu::in_order(stream, reach)?,
            Some(work) if work.is_captured() => fail!(
                Value,
                "feed: the stream is being captured, and a feed cannot be part of a graph; feed \
                 after the capture, before each replay"
            ),
            Some(mut work) => work.tell_host(reach)?,
        }
        if self.is_recorded {
            self.state.feed(|feeds| feeds.add(values, named));
        }
        Ok(())
    }

    /// Has a stream of the same device, by default the call's own, wait for an unjoined call and
    /// fill its outputs. A captured call is joined in its capture. It can block as queuing does.
    pub fn join(&self, stream: Option<&Stream>) -> Result<()> {
        self.check_process()?;
        let (waits, name) = (self.done_on_return && stream.is_none(), self.name());
        let stream = stream.unwrap_or(&self.stream);
        self.check_stream("join", stream)?;
        if waits {
            stream.check_may_wait("with no stream= this join would block, and waiting")?;
        }
        let mut joining = lock(&self.joining);
        match &*joining {
            Joining::Pending(join) => join.queue(&self.stream, stream)?,
            Joining::Joined => {
                fail!(Value, "join: the call of {name} is already joined; join it once")
            }
            Joining::Impossible(remedy) => {
                fail!(Value, "join: the call of {name} has nothing to join; {remedy}")
            }
        }
        self.state.origin.note_join(stream.state());
        *joining = Joining::Joined;
        drop(joining);
        stream.note_writes(&self.writes_at_join);
        if waits { self.result(Deadline::NEVER).map_err(unwrap_bad_selection) } else { Ok(()) }
    }

    /// Lets go of the function. A run that has not started fails, as does every later replay.
    pub fn close(&self) {
        if !self.state.is_inherited() {
            self.state.close();
        }
    }

    /// Has failures printed as if no task were held, for a holder that never asks for results.
    pub fn print_failures(&self) {
        if !self.state.is_inherited() {
            self.state.orphan();
        }
    }

    /// The stream that the call was queued on. For a recorded call, that is its device's default
    /// one.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    fn check_stream(&self, operation: &str, stream: &Stream) -> Result<()> {
        require!(
            stream.device().same_hardware(self.stream.device()),
            Value,
            "{operation}: the call is on {} and the stream on {}; pass a stream of the call's device",
            self.stream.device(),
            stream.device()
        );
        Ok(())
    }

    fn check_process(&self) -> Result<()> {
        require!(
            !self.state.is_inherited(),
            Runtime,
            "the call of {} was queued before a fork and belongs to the parent; wait for it there",
            self.name()
        );
        Ok(())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.state.is_inherited() {
            let joining = self.joining.get_mut().map(|it| std::mem::replace(it, Joining::Joined));
            return std::mem::forget(joining);
        }
        self.state.orphan();
    }
}
