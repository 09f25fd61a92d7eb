//! A run as its function sees it: the arrays, and the ways to answer now or later.

use std::any::Any;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use hostline_layout::cpu::DefaultFloatMode;

use super::arrays::{Args, check_results};
use super::race::{Stage, User};
use super::reason::Reason;
use super::run_state::RunState;
use super::{Function, Values, Views, starvation};
use crate::profile::Range;
use crate::threads::process::is_exiting;
use crate::threads::{callback, kept_gil};
use crate::{Kind, Owner, View, require};

/// What a [`Function`] is given. It owns the run's arguments, so the run ends when it is dropped.
pub struct Run {
    args: Args,
    values: Option<Values>,
    /// Only the drop takes it.
    state: Option<Arc<RunState>>,
    user: User,
    awaits_gil: AtomicBool,
    /// Whether the function has answered or deferred, so that its return decides nothing.
    has_answered: AtomicBool,
    /// Why the function failed, or could not start.
    failure: Option<Reason>,
}

/// A run that its function has left to be finished later. No thread waits for it meanwhile.
///
/// It keeps the arguments and [`Run::outs`] valid. Any thread may answer it with [`Run::deliver`],
/// [`Run::finish`] or [`Run::fail`], and must then drop it, which lets a stream of the CPU device go
/// on. Dropping it unanswered fails the call. An answer that comes after a timeout, after the exit
/// or in a forked child is discarded.
pub struct Pending(Run);

impl Deref for Pending {
    type Target = Run;

    fn deref(&self) -> &Run {
        &self.0
    }
}

impl Run {
    /// Which replay this is, from 0.
    pub fn index(&self) -> u64 {
        self.state().index
    }

    /// Whether the call was captured in a graph, or recorded.
    pub fn is_replay(&self) -> bool {
        self.state().site.task.is_captured
    }

    /// Read-only host views. A clone of one stays valid for ever. The next replay overwrites an
    /// argument that came from a GPU, unless [`Function::may_keep_args`] returns true.
    pub fn args(&self) -> &[View] {
        &self.args.views
    }

    /// As [`Run::args`], with copies of those that C could not index as plain arrays.
    pub fn dense_args(&self) -> Result<Views> {
        let dense = |view: &View| {
            let alignment = 1 << view.dtype().size().trailing_zeros().min(4);
            match view.layout().is_dense() && view.address().is_multiple_of(alignment) {
                true => Ok(view.clone()),
                false => Ok(super::duplicate(view, None)?.with_readonly(true)),
            }
        };
        self.args().iter().map(dense).collect()
    }

    /// Host views with the results' shapes and types. Only a call in place may touch their memory,
    /// which is then dense and starts as zeros.
    pub fn outs(&self) -> &[View] {
        &self.state().outputs().views
    }

    /// The values that [`super::Task::feed`] gave for this run.
    pub fn values(&self) -> Option<&dyn Any> {
        self.values.as_deref().map(|values| values as &dyn Any)
    }

    /// False once the run has timed out or been answered.
    pub fn is_open(&self) -> bool {
        !self.state().is_inherited() && self.state().race.is_open()
    }

    /// A function that needs the GIL calls this as soon as it has it. Returns false if the run has
    /// timed out while it waited for the GIL, and the function should be skipped.
    pub fn got_gil(&self) -> bool {
        self.state().probe(|probe| probe.got_gil());
        let is_open = !self.awaits_gil.load(Relaxed) || self.state().race.enter(Stage::Running);
        self.end_gil_wait();
        is_open
    }

    /// Checks all results, writes them and releases the stream. A late answer is discarded. The
    /// function should then return promptly.
    pub fn deliver(&self, results: &[View]) -> Result<()> {
        check_results(results, self.outs())?;
        let (outputs, threads) = (self.state().outputs(), self.state().site.threads);
        self.answer(|| outputs.write_results(results, threads).map(|()| None));
        Ok(())
    }

    /// For a call in place or with no outputs: releases the stream, and gives the task a value.
    pub fn finish(&self, value: Option<Owner>) {
        self.answer(|| {
            if !self.state().site.options.in_place {
                check_results(&[], self.outs())?;
            }
            Ok(value)
        });
    }

    /// Fails the call with `error`, and releases the stream. A function can return the error instead.
    pub fn fail(&self, error: anyhow::Error) {
        self.answer(|| Err(error));
    }

    /// Leaves the run to be answered through the result, so that the function can return at once.
    /// If the function returns an error, that fails the call all the same.
    ///
    /// `max_stall` counts from now, unless the stream is already waiting, and afresh from a join.
    pub fn defer(&self) -> Result<Pending> {
        require!(
            !self.has_answered.swap(true, Relaxed),
            Runtime,
            "this run is already finished or deferred; defer a run once"
        );
        let state = self.state();
        if !state.is_inherited() {
            state.defer();
        }
        let mut run = Run::new(state.clone(), self.args.clone(), self.values.clone());
        (run.user, run.has_answered) = (User::Pending, true.into());
        Ok(Pending(run))
    }

    /// Keeps `then` until the run ends, and calls it with whether the run timed out or was otherwise
    /// abandoned. It may be called on the watchdog's thread, so it must not block. A run has one.
    pub fn on_end(&self, then: impl FnOnce(bool) + Send + 'static) {
        self.state().on_end(Box::new(then));
    }

    fn state(&self) -> &Arc<RunState> {
        self.state.as_ref().expect("only the drop takes the state")
    }

    fn answer(&self, write: impl FnOnce() -> Result<Option<Owner>>) {
        self.has_answered.store(true, Relaxed);
        let state = self.state();
        if !state.is_inherited() && state.race.claim().is_some() {
            state.settle(write().map_err(Reason::Raised), Some(self.user));
        }
    }

    fn end_gil_wait(&self) {
        if self.awaits_gil.load(Relaxed) {
            self.awaits_gil.store(false, Relaxed);
            starvation::end_wait();
        }
    }
}

/// The side of the worker that runs the function.
impl Run {
    pub(super) fn new(state: Arc<RunState>, args: Args, values: Option<Values>) -> Run {
        let (awaits_gil, has_answered, failure) = Default::default();
        let (state, user) = (Some(state), User::Function);
        Run { args, values, state, user, awaits_gil, has_answered, failure }
    }

    /// Runs the function on this thread, unless the run has failed meanwhile.
    pub(super) fn execute(mut self) {
        self.failure = match self.state().site.task.function() {
            _ if is_exiting() => Some(Reason::Exiting),
            None => Some(Reason::Closed),
            Some(function) => self.call(&*function).err().map(Reason::Raised),
        };
    }

    fn call(&mut self, function: &dyn Function) -> Result<()> {
        if self.state().site.on_gpu && function.may_keep_args() {
            // The copy counts as running, so a timeout in it is not blamed on another function.
            if !self.state().race.enter(Stage::Running) {
                return Ok(());
            }
            let threads = self.state().site.threads;
            self.args.copy_out_of_staging(threads)?;
        }
        let state = self.state();
        let (task, streams) = (&state.site.task, &state.stream.set);
        // A worker that has kept the GIL from its last step need not wait for it.
        let awaits_gil = task.needs_gil && !kept_gil::is_kept();
        if !state.race.enter(if awaits_gil { Stage::AwaitingGil } else { Stage::Running }) {
            return Ok(());
        }
        if state.site.options.in_place && !function.writes_whole_outputs() {
            state.outputs().clear();
        }
        state.probe(|probe| probe.started(function));
        if awaits_gil {
            self.awaits_gil.store(true, Relaxed);
            starvation::begin_wait();
        }
        let outcome = callback::as_run(Some(state.index), Some(streams), || {
            let (_mode, _range) = (DefaultFloatMode::enter(), Range::begin(&task.name));
            catch_unwind(AssertUnwindSafe(|| function.run(self)))
        });
        self.end_gil_wait();
        state.probe(|probe| probe.returned());
        outcome.unwrap_or_else(|_| Err(Kind::Runtime.error("it panicked")))?;
        if !self.has_answered.load(Relaxed) {
            self.finish(None);
        }
        Ok(())
    }
}

impl Drop for Run {
    /// Lets go of the arrays first, so that whoever waits for the run finds them released.
    fn drop(&mut self) {
        self.args.views.clear();
        self.values = None;
        match self.state.take() {
            Some(state) if !state.is_inherited() => state.leave(self.user, self.failure.take()),
            inherited => std::mem::forget(inherited),
        }
    }
}
