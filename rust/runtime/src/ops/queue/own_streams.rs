//! Runs the operations that can fail by themselves, such as calls, each on a stream of its own.
//!
//! A worker queues the work on an idle stream and subscribes to that stream's timepoint, so no
//! thread waits for a function. The callback gives the signals and passes the stream on.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;

use super::operation::{Operation, attempt};
use crate::ops::Op;
use crate::ops::commands::Program;
use crate::profile::{self, Track};
use crate::stream::{Backend, FirstFailure};
use crate::threads::queue::Turn;
use crate::threads::timeline::after_all;
use crate::threads::wait;
use crate::threads::{lock, pool};
use crate::{Deadline, Stream};

pub(super) struct OwnStreams {
    /// The most operations that run at once.
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: usize,
    ready: VecDeque<Box<Operation>>,
    idle: Vec<Backend>,
}

impl OwnStreams {
    pub fn new(limit: usize) -> Arc<OwnStreams> {
        Arc::new(OwnStreams { limit, state: Mutex::default() })
    }

    /// Starts `operation` when its turn comes. Any thread may call it, and it never blocks.
    pub fn push(&self, operation: Box<Operation>) {
        let mut state = lock(&self.state);
        if state.running == self.limit {
            return state.ready.push_back(operation);
        }
        state.running += 1;
        drop(state);
        pool::spawn(|| Running::start(operation));
    }

    /// Gives a finished operation's place, and its stream, to the next.
    fn pass_on(&self, stream: Option<Stream>) {
        let mut state = lock(&self.state);
        state.idle.extend(stream.map(Stream::into_backend));
        let Some(operation) = state.ready.pop_front() else {
            state.running -= 1;
            return state.ready.shrink_to(1024);
        };
        drop(state);
        pool::spawn(|| Running::start(operation));
    }
}

/// An operation that has its stream.
struct Running {
    operation: Box<Operation>,
    stream: Stream,
    /// The command buffers that it has yet to start. Each starts once the last has succeeded.
    programs: VecDeque<Arc<Program>>,
    started: Option<Instant>,
}

impl Running {
    fn start(mut operation: Box<Operation>) {
        let (device, streams) = (&operation.entry.device, &operation.entry.state().own_streams);
        let idle = lock(&streams.state).idle.pop().map(|it| Stream::new(device.clone(), it));
        let stream = match idle.map_or_else(|| device.create_stream(), Ok) {
            Ok(stream) => stream,
            Err(error) => {
                streams.pass_on(None);
                return operation.end(Err(error));
            }
        };
        let work = operation.work.take().expect("it starts once");
        let started = operation.label.is_some().then(Instant::now);
        let running = Running { operation, stream, programs: VecDeque::new(), started };
        match work {
            Op::Execute(programs) => {
                Running { programs: programs.into(), ..running }.next_program()
            }
            work => {
                let (first, stream) = (FirstFailure::default(), &running.stream);
                let queue = || stream.launching(Some(&first.divert()), || work.queue_on(stream));
                let queued = attempt(running.operation.name, || queue().map(drop));
                when_done(&stream.clone(), false, move |done| {
                    running.end(queued.and(done).and(first.into_result()))
                });
            }
        }
    }

    fn next_program(mut self) {
        let program = self.programs.pop_front().expect("an empty list has another placement");
        match program.turns().cloned() {
            Some(turns) => turns.push(|turn| self.run_program(program, Some(turn))),
            None => self.run_program(program, None),
        }
    }

    fn run_program(self, program: Arc<Program>, turn: Option<Turn>) {
        let (first, stream) = (FirstFailure::default(), self.stream.clone());
        let queued = attempt(self.operation.name, || program.queue_awaited(&stream, &first));
        when_done(&stream, program.may_notify(), move |done| {
            let result = queued.and(done).and(first.into_result());
            drop((program, turn));
            match result {
                Ok(()) if !self.programs.is_empty() => pool::spawn(|| self.next_program()),
                result => self.end(result),
            }
        });
    }

    fn end(self, result: Result<()>) {
        let Running { mut operation, stream, programs, started } = self;
        drop(programs);
        if let Some((label, started)) = operation.label.take().zip(started)
            && let Some(entry) = profile::open(stream.device().streams(), || Track::Queue)
        {
            entry.close(label.with_error(result.as_ref().err()), started, Instant::now());
        }
        operation.entry.state().own_streams.pass_on(Some(stream));
        operation.end(result);
    }
}

/// Calls `then` once the stream's work and its functions have ended and their failures are known, or
/// with the error that killed its GPU's context. `then` must not block.
fn when_done(
    stream: &Stream,
    with_notifications: bool,
    then: impl FnOnce(Result<()>) + Send + 'static,
) {
    let state = stream.state().clone();
    let after_functions = move |done| {
        let replays = with_notifications.then(|| state.set.end_of_replays());
        let ends = [Some(state.end_of_calls()), replays].into_iter().flatten();
        let unreached = Vec::from_iter(ends.filter(|end| !end.is_reached()));
        match unreached.is_empty() {
            true => then(done),
            // A run can end under a poller's lock. Ending the operation may need that lock, so a
            // worker does it.
            false => after_all(unreached, || pool::spawn(|| then(done))),
        }
    };
    let Some(gpu) = stream.gpu() else {
        return stream.timepoint().then(|| after_functions(Ok(())));
    };
    let (context, (sender, outcome)) = (gpu.context(), std::sync::mpsc::channel());
    let end = match gpu.enqueue() {
        Ok(mut work) => work.on_completion(move |outcome| _ = sender.send(outcome)),
        Err(error) => return after_functions(Err(error)),
    };
    let conclude = move || {
        let caught_up = context.catch_up(Deadline::NEVER).map(drop);
        after_functions(outcome.try_recv().unwrap_or(Ok(())).and(caught_up));
    };
    match context.wait_for(&end, Deadline::after(wait::LONGEST_SPIN)) {
        Ok(true) => conclude(),
        _ => end.then(|| pool::spawn(conclude)),
    }
}
