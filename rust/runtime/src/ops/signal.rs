//! A signal in the order of a stream.
//!
//! A signal stands for the work ahead of it. If some of that work has failed with no plan for
//! failure, and the program had not been told when the signal was queued, the signal fails its
//! semaphore instead of raising it.
//!
//! The stream does not wait for notifications or for calls that are not yet joined, and neither
//! does the signal. If one of those fails after the signal was given, the semaphore fails then,
//! and before `synchronize` returns.
//!
//! # On a GPU
//!
//! The stream rings the host, which gives the signal without asking the driver. That matters
//! because the stream may park next until the signal is answered. A free on any thread then waits
//! for that stream, and holds up every question to the driver.
//!
//! An event is recorded too. Other GPU work can wait for it, and it tells of a context that has
//! died. It cannot carry a failure, so if work ahead may still fail, it comes with a
//! [verdict](SignalEvent::verdict) that the host gives together with the signal.

use std::iter::{empty, once};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::backend::gpu::{self, Context, GpuStream};
use crate::failure::{Failure, FailureWatch};
use crate::profile::Label;
use crate::threads::process::{LetGo, PerProcess, is_exiting, let_go_at_exit};
use crate::threads::streams::CallTicket;
use crate::threads::timeline::{Ticket, Timeline, Timepoint, after_all};
use crate::threads::{lock, pool};
use crate::timeline::{Outcome, Propagation, SemaphoreFailure, SignalEvent};
use crate::{Deadline, Fence, Semaphore, Stream};

/// The waits for events that GPUs may pass before the host knows whether their signals succeed.
static UNDECIDED_WAITS: PerProcess<Arc<Timeline>> = PerProcess::new();

/// A signal that has been queued and not yet given.
struct Signal {
    /// The semaphore with its value, and on a GPU perhaps the verdict.
    fence: Fence,
    watch: FailureWatch,
    stream: Stream,
    /// On a GPU, these hold back `synchronize` and the stream's later signals.
    _tickets: Option<[Ticket; 2]>,
    /// Holds back `synchronize` until it is known whether the semaphore fails late.
    _late: CallTicket,
}

/// Whoever takes the signal out gives it: the stream, the end of its event, or the exit.
struct QueuedSignal(Mutex<Option<Signal>>);

/// What is known at the moment when the stream reaches a signal.
struct Reached {
    failure: Option<Failure>,
    /// The ends of the functions that the stream has left running.
    background: Vec<Timepoint>,
}

/// Signals `value` after the work queued so far.
pub(super) fn queue(stream: &Stream, semaphore: Semaphore, value: u64) -> Result<()> {
    let label = || Label::new("timeline", "signal").ordered(empty(), once((semaphore.id(), value)));
    stream.traced(label, || Ok(()))?;
    let (fence, watch) = (Fence::at(&semaphore, value), FailureWatch::begin(stream.state()));
    let late = CallTicket::default();
    let signal =
        Signal { fence, watch, stream: stream.clone(), _tickets: None, _late: late.clone() };
    match stream.gpu() {
        Some(gpu) => queue_on_gpu(gpu, signal, (semaphore, value))?,
        None => queue_on_cpu(stream, signal)?,
    }
    late.issue(stream.state());
    Ok(())
}

fn queue_on_cpu(stream: &Stream, signal: Signal) -> Result<()> {
    let queue = stream.state().work();
    queue.check_room(1)?;
    let queued = QueuedSignal::new(signal);
    queue.push(move |_turn| {
        if let Some(signal) = queued.take() {
            let reached = signal.reach();
            signal.give(reached);
        }
    });
    Ok(())
}

/// Holds back the later signals of a GPU's stream, which has been told to wait for the event of a
/// signal that may yet fail. Drop the tickets once that signal's outcome has been reported.
pub(super) fn hold_back_later_signals(stream: &Stream) -> [Ticket; 2] {
    [stream.state().work().timeline().issue(), UNDECIDED_WAITS.get_or(Timeline::new).issue()]
}

fn queue_on_gpu(gpu: &GpuStream, mut signal: Signal, promised: (Semaphore, u64)) -> Result<()> {
    let (mut work, context, state) = (gpu.enqueue()?, gpu.context(), gpu.state());
    // Work that fails stops counting as fallible only once the watch has its failure.
    let may_fail = context.has_fallible_work()
        || !UNDECIDED_WAITS.get_or(Timeline::new).is_idle()
        || signal.watch.failure().is_some();
    let verdict = may_fail.then(|| signal.stream.device().create_semaphore(0));
    verdict.iter().for_each(|verdict| signal.fence.insert(verdict, 1));
    // A GPU's stream has no steps on the host, so this timeline only keeps its signals in order.
    let in_order = state.work().timeline();
    let earlier = in_order.latest();
    signal._tickets = Some([in_order.issue(), state.on_gpu.issue()]);

    let queued = QueuedSignal::new(signal);
    let (rung, after) = (queued.clone(), earlier.clone());
    let marked =
        work.tell_host(move || rung.reach_on_gpu(context, &after)).and_then(|()| work.mark());
    // The caller is told that nothing was queued, so a ring that did get queued must do nothing.
    let event = marked.inspect_err(|_| drop(queued.take()))?;
    let promise = SignalEvent { event, unconditional: false, rings: true, verdict };
    Propagation::run(|next| next.promise(&promised, &promise));
    work.when_marked(promise.event, move |result| match result {
        Ok(()) => queued.reach_on_gpu(context, &earlier),
        Err(error) => queued.fail(SemaphoreFailure::caused_by(&error)),
    });
    Ok(())
}

impl QueuedSignal {
    fn new(signal: Signal) -> Arc<QueuedSignal> {
        // Another process would wait for ever for a signal that this one's exit has dropped.
        let is_shareable = signal.fence.timepoints()[0].0.is_shareable();
        let queued = Arc::new(QueuedSignal(Mutex::new(Some(signal))));
        if is_shareable {
            let_go_at_exit(&queued);
        }
        queued
    }

    fn take(&self) -> Option<Signal> {
        lock(&self.0).take()
    }

    fn fail(&self, failure: SemaphoreFailure) {
        self.take().inspect(|signal| signal.settle(&Err(failure)));
    }

    /// Gives the signal once the `earlier` ones have been given. It may hold the poller's lock.
    fn reach_on_gpu(&self, context: &'static Context, earlier: &Timepoint) {
        let Some(signal) = self.take() else { return };
        gpu::collect_failures();
        // The GPU has gone on, so a replay that fails from now on may be one behind the signal.
        let mut reached = signal.reach();
        let give = move || {
            // A call that the GPU gave up on, or a wait for an event, can be reported after the
            // ring. Neither is a function's own error.
            _ = context.take_rings(Deadline::NEVER);
            let late = || signal.watch.failure().filter(|failure| !failure.is_functions_own());
            reached.failure = reached.failure.or_else(late);
            signal.give(reached);
        };
        // What a signal lets go of may need the poller's lock, so a worker gives it.
        earlier.then(|| pool::spawn(give));
    }
}

impl LetGo for QueuedSignal {
    fn let_go(self: Arc<Self>) {
        self.fail(dropped_at_exit());
    }
}

impl Signal {
    fn reach(&self) -> Reached {
        // This order loses no failure: a function's failure is listed before its timepoint is reached.
        let background = self.stream.state().background_timepoints();
        let background = background.into_iter().filter(|end| !end.is_reached()).collect();
        Reached { background, failure: self.watch.failure() }
    }

    fn give(mut self, Reached { failure, background }: Reached) {
        let outcome = match failure {
            Some(failure) => Err(SemaphoreFailure::caused_by(&failure.to_error())),
            // The exit cuts off even the calls that have a plan for failure.
            None if is_exiting() => Err(dropped_at_exit()),
            None => Ok(()),
        };
        self.settle(&outcome);
        self._tickets = None;
        if outcome.is_ok() && !background.is_empty() {
            after_all(background, move || self.fail_if_late());
        }
    }

    /// Fails the semaphore if a function that was still running at the signal has failed since.
    fn fail_if_late(self) {
        if let Some(failure) = self.watch.failure() {
            self.settle(&Err(SemaphoreFailure::caused_by(&failure.to_error())));
        }
    }

    fn settle(&self, outcome: &Outcome) {
        Propagation::run(|next| next.signal(self.fence.timepoints(), outcome));
    }
}

fn dropped_at_exit() -> SemaphoreFailure {
    let process = std::process::id();
    SemaphoreFailure::new(format!("the process {process} exited before its signal's work was done"))
}
