//! A first-in, first-out queue of host work that owns no thread while it is idle or waiting.
//!
//! Each step is given a [`Turn`]. The next step starts when that turn is dropped, and the step's
//! timepoint on the queue's [`Timeline`] is reached then too. A step that has to wait for
//! something hands its turn to a callback and returns, which frees its thread.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use hostline_layout::require;

use crate::fifo::Fifo;
use crate::pool;
use crate::process::PerProcess;
use crate::timeline::{Timeline, Timepoint};
use crate::{kept_gil, wait};

/// The most steps that may wait in a stream of the CPU device.
const MAX_BACKLOG: u64 = 1 << 22;

/// One piece of a queue's work.
pub struct Step {
    run: Box<dyn FnOnce(Turn) + Send>,
    runs_python: bool,
}

impl Step {
    /// A step that `runs_python` may start with the GIL held, and may leave it held; see
    /// [`kept_gil`]. All that it does outside Python must therefore be brief.
    pub fn new(runs_python: bool, run: impl FnOnce(Turn) + Send + 'static) -> Step {
        Step { run: Box::new(run), runs_python }
    }
}

/// What waits in a queue.
enum Entry {
    One(Step),
    /// A series always has at least one step left; see [`Queue::push_series`].
    Series(Box<dyn ExactSizeIterator<Item = Step> + Send>),
}

impl Entry {
    fn len(&self) -> u64 {
        match self {
            Entry::One(_) => 1,
            Entry::Series(steps) => steps.len() as u64,
        }
    }

    /// Takes off the first step, unless that is the only one.
    fn split(&mut self) -> Option<Step> {
        match self {
            Entry::Series(steps) if steps.len() > 1 => steps.next(),
            _ => None,
        }
    }

    fn into_only_step(self) -> Step {
        match self {
            Entry::One(step) => step,
            Entry::Series(mut steps) => steps.next().expect("a step is left"),
        }
    }
}

pub struct Queue {
    /// Each entry has the number of its first step on the timeline.
    steps: Fifo<(u64, Entry)>,
    timeline: Arc<Timeline>,
    /// The number of the last step that was not attended; see [`Queue::submit`].
    unattended: AtomicU64,
    /// Whether its steps are the program's work, and not hostline's own chores.
    is_programs: bool,
}

/// Keeps a queue at its current step. Drop it, on any thread, to finish that step and start the
/// next. If the step drops its own turn, both happen once the step has returned, so whoever waits
/// for its timepoint finds that it has let go of all that it held.
pub struct Turn {
    queue: Arc<Queue>,
    number: u64,
}

/// What the step that this thread is running has done with its turn.
#[derive(Clone, Copy, PartialEq)]
enum Running {
    Nothing,
    /// The step still has its turn, or has handed it on.
    Step(*const Queue, u64),
    TurnDropped,
}

thread_local!(static RUNNING: Cell<Running> = const { Cell::new(Running::Nothing) });

static RUNNERS: PerProcess<AtomicU64> = PerProcess::new();

/// Whether a thread is running, or about to run, a step of any queue that has the program's work.
pub fn is_any_running() -> bool {
    RUNNERS.get().load(Ordering::Relaxed) > 0
}

impl Queue {
    /// A queue for hostline's own chores, which the exit does not wait for.
    pub fn new() -> Arc<Queue> {
        Queue::with(Timeline::new(), false)
    }

    /// A queue for the program's work, whose steps are counted on `timeline`.
    pub fn on(timeline: Arc<Timeline>) -> Arc<Queue> {
        Queue::with(timeline, true)
    }

    fn with(timeline: Arc<Timeline>, is_programs: bool) -> Arc<Queue> {
        Arc::new(Queue { steps: Fifo::new(), timeline, unattended: AtomicU64::new(0), is_programs })
    }

    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    /// Runs `step` on a worker after all earlier steps. Any thread may call it, and it never blocks.
    pub fn push(self: &Arc<Self>, step: impl FnOnce(Turn) + Send + 'static) {
        self.add(false, Entry::One(Step::new(false, step)));
    }

    /// As [`Queue::push`] for the step that `make` gives at each of `positions`. A step is made only
    /// when its turn comes, by the worker that runs it, which keeps its memory in that worker's cache.
    ///
    /// `make` runs under the queue's lock, so it must be brief and take no lock. The queue lets go
    /// of `source` outside that lock, before the last step runs.
    pub fn push_series<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        source: Arc<T>,
        positions: Range<usize>,
        make: impl Fn(&T, usize) -> Step + Send + 'static,
    ) {
        if !positions.is_empty() {
            let source = kept_gil::SlowToDrop::new(source);
            self.add(false, Entry::Series(Box::new(positions.map(move |at| make(&source, at)))));
        }
    }

    /// As [`Queue::push`], and gives the step's timepoint.
    ///
    /// A step is *attended* if the thread that submits it also waits for it. No other thread can
    /// know that such a step came before its own work, so none has to wait for it.
    pub fn submit(
        self: &Arc<Self>,
        is_attended: bool,
        step: impl FnOnce(Turn) + Send + 'static,
    ) -> Timepoint {
        self.submit_step(is_attended, Step::new(false, step))
    }

    /// As [`Queue::submit`], for a step that may run Python.
    pub fn submit_step(self: &Arc<Self>, is_attended: bool, step: Step) -> Timepoint {
        self.timeline.at(self.add(is_attended, Entry::One(step)))
    }

    /// Gives the caller the turn, if the queue is idle, for an attended step that it does itself.
    pub fn take_turn_if_idle(self: &Arc<Self>) -> Option<Turn> {
        let number = self.steps.begin_if_idle(|| self.timeline.add_work(1))?;
        Some(Turn { queue: self.clone(), number })
    }

    /// Returns the number of the entry's last step.
    fn add(self: &Arc<Self>, is_attended: bool, entry: Entry) -> u64 {
        let (count, mut last) = (entry.len(), 0);
        let needs_runner = self.steps.push(|| {
            last = self.timeline.add_work(count);
            if !is_attended {
                self.unattended.fetch_max(last, Ordering::Release);
            }
            (last + 1 - count, entry)
        });
        if needs_runner {
            self.clone().start_runner();
        }
        last
    }

    /// Takes the next step with its number, or else ends the runner's role.
    fn next(&self) -> Option<(u64, Step)> {
        let (number, entry) = self.steps.next(|(first, entry)| {
            let step = entry.split()?;
            Some((std::mem::replace(first, *first + 1), Entry::One(step)))
        })?;
        Some((number, entry.into_only_step()))
    }

    /// Counts all steps so far as not attended, for a thread that gives up its wait.
    pub fn unattend(&self) {
        self.unattended.fetch_max(self.timeline.issued(), Ordering::Release);
    }

    /// What work must wait for if its caller does it at once, in place of pushing a step. `None`
    /// if that is already reached.
    pub fn unattended(&self) -> Option<Timepoint> {
        let number = self.unattended.load(Ordering::Acquire);
        (!self.timeline.has_reached(number)).then(|| self.timeline.at(number))
    }

    /// Refuses `count` more steps if they would take the backlog past its limit.
    pub fn check_room(&self, count: usize) -> Result<()> {
        require!(
            self.timeline.backlog() + count as u64 <= MAX_BACKLOG,
            Memory,
            "the stream's backlog is at its limit of {MAX_BACKLOG} operations; synchronize it first"
        );
        Ok(())
    }

    fn start_runner(self: Arc<Self>) {
        let (runners, count) = (RUNNERS.get(), u64::from(self.is_programs));
        runners.fetch_add(count, Ordering::Relaxed);
        pool::spawn(move || {
            self.run();
            kept_gil::release();
            runners.fetch_sub(count, Ordering::Relaxed);
        });
    }

    /// Runs steps until none is left, or until one hands its turn on.
    fn run(self: Arc<Self>) {
        while let Some((number, step)) = self.next() {
            RUNNING.set(Running::Step(Arc::as_ptr(&self), number));
            let turn = Turn { queue: self.clone(), number };
            // The panic is printed, and unwinding drops the turn, so the queue goes on.
            let run = || _ = catch_unwind(AssertUnwindSafe(|| (step.run)(turn)));
            kept_gil::around_step(step.runs_python, self.timeline.issued() > number, run);
            match RUNNING.replace(Running::Nothing) {
                Running::TurnDropped => self.timeline.finish(number),
                Running::Step(..) | Running::Nothing => return,
            }
            // The caller of an attended step is awake, and is likely to push another at once.
            if self.unattended.load(Ordering::Relaxed) < number {
                wait::spin(wait::SPIN / 3, || self.timeline.issued() > number);
            }
        }
    }
}

impl Turn {
    /// Whether this thread is running the turn's own step.
    fn is_inside(&self) -> bool {
        RUNNING.get() == Running::Step(Arc::as_ptr(&self.queue), self.number)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.is_inside() {
            return RUNNING.set(Running::TurnDropped);
        }
        self.queue.timeline.finish(self.number);
        if self.queue.steps.resume() {
            self.queue.clone().start_runner();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};
    use std::time::Duration;

    use super::*;
    use crate::wait::Deadline;

    const PATIENCE: Duration = Duration::from_secs(30);

    #[test]
    fn each_step_of_a_series_has_its_own_turn_and_timepoint() {
        let (queue, (tell, told), held) = (Queue::new(), channel(), Arc::new(()));
        let tell_last = tell.clone();
        queue.push_series(held.clone(), 0..3, move |(), index| {
            let tell = tell.clone();
            Step::new(false, move |turn| tell.send((index, turn)).unwrap())
        });
        let end = queue.submit(false, move |turn| tell_last.send((3, turn)).unwrap());
        for expected in 0..4 {
            let (index, _turn) = told.recv_timeout(PATIENCE).unwrap();
            assert_eq!((index, end.distance()), (expected, 4 - expected as u64));
            assert_eq!(Arc::strong_count(&held), if index < 2 { 2 } else { 1 });
            assert!(told.try_recv().is_err());
        }
        assert!(end.wait(Deadline::after(PATIENCE)).unwrap());
    }

    #[test]
    fn a_series_source_is_not_dropped_with_a_kept_gil() {
        struct Source(Sender<bool>);
        impl Drop for Source {
            fn drop(&mut self) {
                self.0.send(kept_gil::is_kept()).unwrap();
            }
        }
        let (queue, (tell, told)) = (Queue::new(), channel());
        let keep = |_: &Source, _| Step::new(true, |_turn| kept_gil::keep(|| ()));
        queue.push_series(Arc::new(Source(tell)), 0..2, keep);
        assert_eq!(told.recv_timeout(PATIENCE), Ok(false));
    }
}
