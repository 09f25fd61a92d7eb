//! One run of a call, from the moment its stream reaches it until the stream is released.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use anyhow::Result;
use hostline_layout::cpu::DefaultFloatMode;

use super::arrays::{Arrays, check_results};
use super::probe::Probe;
use super::race::{Race, Stage};
use super::reason::Reason;
use super::site::Site;
use super::state::Landing;
use super::{Mode, Values, Views, starvation};
use crate::backend::gpu::Mailbox;
use crate::profile::Range;
use crate::threads::process::is_exiting;
use crate::threads::queue::Hold;
use crate::threads::streams::{Cleanup, StreamState};
use crate::threads::watchdog::{Alarm, Expire};
use crate::threads::{callback, lock};
use crate::{Kind, Owner, View};

/// How a stream that waits for a run is let go.
pub(super) enum Waiter {
    /// By a drop.
    Cpu {
        _hold: Hold,
        _landing: Option<Landing>,
    },
    Gpu(Mailbox),
}

/// What a [`super::Function`] is given.
pub struct Run {
    site: Arc<Site>,
    stream: Arc<StreamState>,
    index: u64,
    /// Set when the stream reaches the call, unless it is skipped.
    inputs: OnceLock<(Arrays, Option<Values>)>,
    race: Race<Waiter>,
    alarm: Mutex<Option<Alarm>>,
    /// Its place in the stream's background, which a timeout takes away.
    turn: Mutex<Option<Hold>>,
    awaits_gil: AtomicBool,
    /// Set once the function has answered, and taken when it has returned. If it never starts, this
    /// goes with the run, after the arrays.
    answered: Mutex<Option<Option<Cleanup>>>,
    probe: Option<Box<Probe>>,
}

/// For the function.
impl Run {
    /// Which replay this is, from 0.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Whether the call was captured in a graph, or recorded.
    pub fn is_replay(&self) -> bool {
        self.site.task.is_captured
    }

    fn arrays(&self) -> &Arrays {
        &self.inputs.get().expect("the function runs after the run has begun").0
    }

    /// Read-only host views. A clone of one stays valid for ever.
    pub fn args(&self) -> &[View] {
        &self.arrays().args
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

    /// Whether the next replay overwrites this argument.
    pub fn is_arg_reused(&self, index: usize) -> bool {
        self.arrays().reused[index]
    }

    /// Host views with the results' shapes and types. Only a call in place may touch their memory.
    pub fn outs(&self) -> &[View] {
        &self.arrays().outs
    }

    /// What was last fed to the task before this run, in the stream's order.
    pub fn values(&self) -> Option<&dyn Any> {
        self.inputs.get()?.1.as_deref().map(|values| values as &dyn Any)
    }

    /// False once the run has timed out or been answered.
    pub fn is_open(&self) -> bool {
        self.race.is_open()
    }

    /// Returns false if the run timed out meanwhile, and the function should be skipped.
    pub fn got_gil(&self) -> bool {
        self.stamp(|probe| &probe.got_gil);
        let open = self.race.advance(Stage::Running).is_some();
        self.end_gil_wait();
        open
    }

    /// Checks all results, writes them and releases the stream. A late answer is discarded. The
    /// function should then return promptly.
    pub fn deliver(&self, results: &[View]) -> Result<()> {
        check_results(results, self.outs())?;
        self.answer(|| self.arrays().write_results(results, self.site.threads), None);
        Ok(())
    }

    /// For a call in place or with no outputs: releases the stream, and gives the task a value.
    pub fn finish(&self, value: Option<Owner>) {
        self.answer(|| Ok(()), value);
    }

    fn answer(&self, write: impl FnOnce() -> Result<()>, value: Option<Owner>) {
        if self.race.claim().is_some() {
            let cleanup = self.settle(write().map(|()| value).map_err(Reason::Raised));
            *lock(&self.answered) = Some(cleanup);
        }
    }
}

/// For the stream's side.
impl Run {
    pub(super) fn new(site: Arc<Site>, stream: Arc<StreamState>, index: u64) -> Arc<Run> {
        let (inputs, alarm, turn, awaits_gil, answered) = Default::default();
        let (probe, race) = (Probe::new(&site, &stream), Race::new());
        Arc::new(Run {
            site,
            stream,
            index,
            inputs,
            race,
            alarm,
            turn,
            awaits_gil,
            answered,
            probe,
        })
    }

    pub(super) fn site(&self) -> &Site {
        &self.site
    }

    /// Whether its outcome is known, and nothing writes its results any more.
    pub(super) fn is_settled(&self) -> bool {
        self.race.is_settled()
    }

    /// Reads the flag, the arrays and the values. Returns false if that ends the run.
    pub(super) fn begin(&self) -> bool {
        let site = &self.site;
        let read = site.is_skipped().and_then(|is_skipped| {
            let mut arrays = Arrays::default();
            let read = if is_skipped { return Ok(false) } else { arrays.read(site) };
            _ = self.inputs.set((arrays, site.task.values()));
            read.map(|()| true)
        });
        site.end_args();
        match read {
            Ok(false) => self.skip(),
            Err(error) => self.end_unstarted(Err(Reason::Raised(error))),
            // A late function may still write the staging that this run would use.
            Ok(true) if site.has_late_run() => {
                _ = self.fail(self.starved().unwrap_or(Reason::StillRunning))
            }
            Ok(true) => {}
        }
        self.is_open()
    }

    pub(super) fn skip(&self) {
        self.site.end_args();
        self.end_unstarted(Ok(None));
    }

    /// For the thread that would have started the function, and that drops a blocking run next.
    fn end_unstarted(&self, outcome: Result<Option<Owner>, Reason>) {
        let cleanup = self.race.claim().map(|_| self.settle(outcome));
        if self.site.options.mode == Mode::Blocking {
            *lock(&self.answered) = cleanup;
        }
    }

    /// The stream has reached a blocking call, and waits. Returns true if the caller must now
    /// [`Run::execute`] it, on a worker.
    #[must_use]
    pub(super) fn block(self: &Arc<Self>, waiter: Waiter) -> bool {
        self.attach(waiter);
        if !self.begin() || !self.start_stall() {
            return false;
        }
        let is_behind = !self.site.task.is_internal && self.stream.background().backlog() > 0;
        if is_behind {
            self.take_turn();
        }
        !is_behind
    }

    /// The stream has reached a deferred call, and may go on when this returns.
    pub(super) fn defer(self: &Arc<Self>) {
        if self.begin() && !self.starved().is_some_and(|reason| self.fail(reason)) {
            self.take_turn();
        }
    }

    /// The stream has reached a notification. If it `waits`, it does so for the snapshot and for
    /// room. Either way it is queued now, since a GPU may be past it and queue more behind it.
    pub(super) fn notify(self: &Arc<Self>, waiter: Waiter, waits: bool) {
        self.attach(waiter);
        if !self.begin() {
            return;
        }
        let on_room = || {
            let run = self.clone();
            Box::new(move || run.let_stream_pass()) as _
        };
        let has_room = self.stream.add_to_backlog(self.snapshot_bytes(), on_room);
        self.take_turn();
        if has_room || !waits { self.let_stream_pass() } else { _ = self.start_stall() }
    }

    /// Has `waiter` released once the run is settled and its host outputs are filled.
    pub(super) fn attach(&self, waiter: Waiter) {
        if let Some((waiter, succeeded)) = self.race.attach(waiter) {
            self.release(waiter, succeeded);
        }
    }

    /// Starts counting `max_stall`. Returns false if the run is over.
    pub(super) fn start_stall(self: &Arc<Self>) -> bool {
        let mut alarm = lock(&self.alarm);
        if !self.race.has_waiter() {
            return false;
        }
        self.stamp(|probe| &probe.stall_began);
        let target: Weak<Run> = Arc::downgrade(self);
        let set = Alarm::set(Instant::now() + self.site.max_stall(), target)
            .map(|set| *alarm = Some(set));
        drop(alarm);
        // An alarm may come too late for an exit that has already rung them all.
        let reason = set.err().map(Reason::Raised).or(is_exiting().then_some(Reason::Exiting));
        reason.or_else(|| self.starved()).map(|reason| self.fail(reason));
        self.is_open()
    }

    fn stamp(&self, moment: impl FnOnce(&Probe) -> &OnceLock<Instant>) {
        self.probe.as_deref().map(|probe| moment(probe).set(Instant::now()));
    }

    /// After one timeout for want of the GIL, the calls behind it fail as that one did.
    fn starved(&self) -> Option<Reason> {
        self.site.task.needs_gil.then(starvation::current).flatten()
    }

    fn end_gil_wait(&self) {
        if self.awaits_gil.swap(false, Ordering::Relaxed) {
            starvation::end_wait();
        }
    }

    fn snapshot_bytes(&self) -> usize {
        self.args().iter().map(View::nbytes).sum()
    }

    fn let_stream_pass(&self) {
        if let Some(waiter) = self.race.detach() {
            self.release(waiter, true);
            self.stamp(|probe| &probe.stall_ended);
        }
        lock(&self.alarm).take();
    }

    /// Queues the function in the stream's background.
    fn take_turn(self: &Arc<Self>) {
        let run = self.clone();
        self.stream.background().push(move |hold| {
            *lock(&run.turn) = Some(hold);
            let cleanup = run.call_function();
            if run.site.options.mode == Mode::Notify {
                run.stream.remove_from_backlog(run.snapshot_bytes());
            }
            let turn = lock(&run.turn).take();
            drop((run, turn, cleanup));
        });
        if self.site.on_gpu && self.is_replay() {
            self.stream.note_replay();
        }
    }

    /// Runs the function on this thread, and lets go of the run before anyone who waits goes on.
    pub(super) fn execute(self: Arc<Self>) {
        let cleanup = self.call_function();
        drop((self, cleanup));
    }

    fn call_function(&self) -> Option<Cleanup> {
        let (site, task) = (&self.site, &self.site.task);
        let Some(function) = task.function().filter(|_| !is_exiting()) else {
            self.end_unstarted(Err(if is_exiting() { Reason::Exiting } else { Reason::Closed }));
            return None;
        };
        self.stamp(|probe| &probe.started);
        self.race.advance(if task.needs_gil { Stage::AwaitingGil } else { Stage::Running })?;
        if task.needs_gil {
            self.awaits_gil.store(true, Ordering::Relaxed);
            starvation::begin_wait();
        }
        let outcome = callback::as_run(Some(self.index), Some(&self.stream.set), || {
            let (_mode, _range) = (DefaultFloatMode::enter(), Range::begin(&task.name));
            catch_unwind(AssertUnwindSafe(|| function.run(self)))
        });
        self.end_gil_wait();
        if let Some(cleanup) = lock(&self.answered).take() {
            return cleanup;
        }
        if self.race.claim().is_none() {
            site.late.fetch_sub(1, Ordering::Release);
            return None;
        }
        let outcome = outcome.unwrap_or_else(|_| Err(Kind::Runtime.error("it panicked")));
        let complete =
            || if site.options.in_place { Ok(()) } else { check_results(&[], self.outs()) };
        self.settle(outcome.and_then(|()| complete()).map(|()| None).map_err(Reason::Raised))
    }

    /// Fails the run from outside its function. Returns false if it was already over.
    pub(super) fn fail(&self, reason: Reason) -> bool {
        self.fail_at(|_| reason)
    }

    fn fail_at(&self, reason: impl FnOnce(Stage) -> Reason) -> bool {
        let Some(stage) = self.race.claim() else { return false };
        if stage != Stage::Queued {
            self.site.late.fetch_add(1, Ordering::Release);
        }
        let cleanup = self.settle(Err(reason(stage)));
        let turn = lock(&self.turn).take();
        drop((turn, cleanup));
        true
    }

    /// For the winner. The task hears first, so that whoever waits for the stream finds it told.
    /// Those who wait for an eager call go on once the result is dropped.
    fn settle(&self, mut outcome: Result<Option<Owner>, Reason>) -> Option<Cleanup> {
        let site = &self.site;
        let cleanup = (!self.is_replay()).then(|| self.stream.set.begin_cleanup());
        let finish = |staged, succeeded| {
            Arrays::finish(self.inputs.get().map(|it| &it.0), site, staged, succeeded)
        };
        let mut finished = if site.on_gpu { finish(true, outcome.is_ok()) } else { Ok(()) };
        if site.options.mode == Mode::Blocking {
            finished = finish(false, outcome.is_ok() && finished.is_ok()).and(finished);
        }
        if let Err(error) = finished {
            outcome = outcome.and(Err(Reason::Raised(error)));
        }
        let succeeded = outcome.is_ok();
        if let Some((probe, (arrays, _))) = self.probe.as_ref().zip(self.inputs.get()) {
            probe.finish(site, arrays, self.index, outcome.as_ref().err());
        }
        let afterwards = site.task.settle(self.index, outcome);
        if let Some(waiter) = self.race.settle(succeeded) {
            self.release(waiter, succeeded);
        }
        lock(&self.alarm).take();
        drop(afterwards);
        cleanup
    }

    fn release(&self, waiter: Waiter, succeeded: bool) {
        let (site, arrays) = (&self.site, self.inputs.get().map(|it| &it.0));
        if site.options.mode == Mode::Deferred
            && let Err(error) = Arrays::finish(arrays, site, false, succeeded)
        {
            site.task.add_failure(self.index, Reason::Raised(error));
        }
        if let Waiter::Gpu(mailbox) = waiter {
            mailbox.answer(self.index, succeeded);
        }
    }
}

impl Expire for Run {
    fn expire(&self) {
        let (waited, needs_gil) = (self.site.max_stall(), self.site.task.needs_gil);
        if !self.race.has_waiter() {
            return;
        }
        self.fail_at(|stage| match stage {
            _ if is_exiting() => Reason::Exiting,
            Stage::Running => Reason::Slow { waited, had_gil: needs_gil },
            Stage::AwaitingGil => {
                starvation::begin(waited).unwrap_or(Reason::Starved(waited, None))
            }
            _ => needs_gil
                .then(|| starvation::begin(waited))
                .flatten()
                .unwrap_or(Reason::NoTurn(waited)),
        });
    }
}
