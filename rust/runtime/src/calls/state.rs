//! What a call's runs tell its task. This state outlives the arrays and the function.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;

use super::feeds::Feeds;
use super::reason::Reason;
use super::run_state::Outcome;
use super::{Function, Mode, Options, Values};
use crate::backend::gpu::Mailbox;
use crate::failure::{self, Divert, Failure, Severity, Submission};
use crate::profile::in_span;
use crate::threads::lock;
use crate::threads::process::{LetGo, generation, let_go_at_exit};
use crate::threads::streams::StreamState;
use crate::threads::timeline::{Ticket, Timepoint};
use crate::{Fault, Kind, Owner};

pub(super) struct TaskState {
    pub name: Arc<str>,
    pub span: Option<Arc<str>>,
    pub origin: Submission,
    /// Whether the call is captured or recorded, and so runs any number of times.
    pub is_captured: bool,
    pub needs_gil: bool,
    pub is_internal: bool,
    pub is_remote: bool,
    /// What an eager call's function returned.
    pub value: OnceLock<Owner>,
    /// The ends of an eager call, indexed by [`End`]. Its task is ready when all are reached.
    ends: [OnceLock<Timepoint>; 3],
    generation: u32,
    runs: AtomicU64,
    /// Lets a run skip the lock if the task has never been fed.
    is_fed: AtomicBool,
    /// Runs below this index were queued on streams before the first feed, and get no values.
    unfed_runs: AtomicU64,
    inner: Mutex<Inner>,
}

/// A part of an eager call that its task waits for.
#[derive(Clone, Copy)]
pub(super) enum End {
    /// The run has ended, and has let go of its arguments.
    Run,
    /// The stream has got past the call.
    Stream,
    /// A stream has got past the join, and so the outputs are written.
    Join,
}

#[derive(Default)]
struct Inner {
    function: Option<Arc<dyn Function>>,
    feeds: Option<Box<Feeds>>,
    /// The mailbox of a call in a graph, which counts the runs that the host never hears of.
    mailbox: Option<Mailbox>,
    /// The failure of an eager call.
    failure: Option<Failure>,
    /// No task is held, so a failure is printed.
    is_orphaned: bool,
    /// Queuing failed, and its caller was told.
    is_withdrawn: bool,
    divert: Option<Divert>,
}

/// Closes a captured call when dropped, which is once nothing can run it any more.
pub(super) struct Closer(Arc<TaskState>);

impl Drop for Closer {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.close();
            self.0.count_silent_runs_of(None);
        }
    }
}

impl LetGo for TaskState {
    fn let_go(self: Arc<Self>) {
        self.close();
    }
}

impl TaskState {
    pub fn new(
        function: Arc<dyn Function>,
        options: &Options,
        stream: Arc<StreamState>,
        is_captured: bool,
    ) -> Arc<TaskState> {
        if is_captured {
            function.note_capture();
        }
        let severity = match (options.has_plan, function.is_internal()) {
            (true, _) => Severity::Planned,
            (false, true) => Severity::Unplanned,
            (false, false) => Severity::of_call(),
        };
        let (value, ends, runs, is_fed, unfed_runs) = Default::default();
        Arc::new(TaskState {
            name: options.name.clone().unwrap_or_else(|| function.name()),
            span: options.span.clone(),
            origin: Submission::new(stream, is_captured, severity)
                .joinable(options.mode == Mode::JoinLater),
            is_captured,
            needs_gil: function.needs_gil(),
            is_internal: function.is_internal(),
            is_remote: function.is_remote(),
            generation: generation(),
            inner: Mutex::new(Inner { function: Some(function), ..Inner::default() }),
            value,
            ends,
            runs,
            is_fed,
            unfed_runs,
        })
    }

    pub fn closer(self: &Arc<Self>) -> Arc<Closer> {
        let_go_at_exit(self);
        Arc::new(Closer(self.clone()))
    }

    /// Has the task wait for `timepoint`. A captured call's task waits for nothing.
    pub fn set_end(&self, end: End, timepoint: Timepoint) {
        if !self.is_captured {
            _ = self.ends[end as usize].set(timepoint);
        }
    }

    /// As [`TaskState::set_end`], for work that has no timepoint of its own.
    pub fn ticket(&self, end: End) -> Option<Ticket> {
        (!self.is_captured).then(Ticket::alone).inspect(|it| self.set_end(end, it.timepoint()))
    }

    /// The first end that the task still waits for.
    pub fn next_end(&self) -> Option<(End, &Timepoint)> {
        let ends = [End::Run, End::Stream, End::Join].into_iter();
        ends.filter_map(|end| Some((end, self.ends[end as usize].get()?)))
            .find(|(_, timepoint)| !timepoint.is_reached())
    }

    pub fn function(&self) -> Option<Arc<dyn Function>> {
        lock(&self.inner).function.clone()
    }

    /// The fed values of the run `index`, which is beginning. A GPU's runs begin `in_order`.
    pub fn take_values(&self, index: u64, in_order: bool) -> Option<Values> {
        let mut inner = self.is_fed.load(Ordering::Acquire).then(|| lock(&self.inner))?;
        let feeds = inner.feeds.as_mut()?;
        let is_unfed = index < self.unfed_runs.load(Ordering::Relaxed);
        feeds.take(index, in_order).or_else(|| feeds.reached.clone().filter(|_| !is_unfed))
    }

    /// Changes the feeds, unless the task is closed.
    pub fn feed(&self, change: impl FnOnce(&mut Feeds)) {
        let mut inner = lock(&self.inner);
        if inner.function.is_some() {
            change(inner.feeds.get_or_insert_default());
            self.is_fed.store(true, Ordering::Release);
        }
    }

    /// Decides the values of a recorded call's run `index`, which is being queued on `stream`.
    pub fn promise_values(&self, index: u64, stream: &StreamState) {
        match self.is_fed.load(Ordering::Acquire) {
            true => self.feed(|feeds| feeds.promise(index, stream)),
            false => self.unfed_runs.store(index + 1, Ordering::Relaxed),
        }
    }

    /// Lets go of the values of a replay that a GPU has ended, if it skipped the call. If that run
    /// or a later one has rung, taking the ring lets go of them.
    pub fn forget_values_if_skipped(&self, index: u64) {
        if self.is_fed.load(Ordering::Acquire) {
            let inner = &mut *lock(&self.inner);
            if let (Some(feeds), Some(mailbox)) = (&mut inner.feeds, &inner.mailbox)
                && mailbox.last_rung().is_none_or(|rung| rung < index)
            {
                feeds.take(index, false);
            }
        }
    }

    /// A forked child must not touch the locks of its parent's calls.
    pub fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    /// Whether another thread held the lock when this process was forked. The answer is right only
    /// before this process has run the call.
    pub fn was_locked_at_fork(&self) -> bool {
        self.is_inherited() && self.inner.try_lock().is_err()
    }

    /// Lets go of the function and its values, outside the lock.
    pub fn close(&self) {
        let mut inner = lock(&self.inner);
        let _held = (inner.function.take(), inner.feeds.take());
        drop(inner);
    }

    /// For a call that was only partly queued: whatever of it runs fails, and tells nobody.
    pub fn withdraw(&self) {
        lock(&self.inner).is_withdrawn = true;
        self.close();
    }

    pub fn count_silent_runs_of(&self, mailbox: Option<Mailbox>) {
        let mut inner = lock(&self.inner);
        let former = std::mem::replace(&mut inner.mailbox, mailbox);
        self.runs.fetch_add(former.as_ref().map_or(0, Mailbox::silent_runs), Ordering::Release);
        drop(inner);
    }

    /// How many runs have settled, or were skipped by a GPU.
    pub fn runs(&self) -> u64 {
        let inner = (self.is_captured && !self.is_inherited()).then(|| lock(&self.inner));
        let mailbox = inner.as_ref().and_then(|inner| inner.mailbox.as_ref());
        self.runs.load(Ordering::Acquire) + mailbox.map_or(0, Mailbox::silent_runs)
    }

    /// Records the outcome of a run.
    pub fn settle(&self, run: u64, outcome: Outcome) {
        match outcome {
            Ok(Some(value)) if !self.is_captured => _ = self.value.set(value),
            Ok(_) => {}
            Err(reason) => self.add_failure(run, reason),
        }
        self.runs.fetch_add(1, Ordering::Release);
    }

    pub fn failure_of(&self, run: u64, reason: Reason) -> Failure {
        let message = match (self.is_captured, self.is_internal) {
            (true, _) => format!("the host function {} failed in replay {run}", self.name),
            (_, true) => format!("{} failed", self.name),
            _ => format!("the host function {} failed", self.name),
        } + &in_span(self.span.as_ref());
        let (kind, error, is_cause) = match reason {
            Reason::Raised(error) if self.is_internal => (Kind::of(&error), error, false),
            Reason::Raised(error) => (Kind::Callback, error, true),
            reason => (reason.kind(), reason.into(), false),
        };
        Failure::new(Fault { kind, message }, error, is_cause, Some(run), self.origin.clone())
    }

    pub fn add_failure(&self, run: u64, reason: Reason) {
        let (failure, mut inner) = (self.failure_of(run, reason), lock(&self.inner));
        if inner.is_withdrawn || inner.failure.is_some() {
            return;
        }
        inner.failure = (!self.is_captured).then(|| failure.clone());
        if !inner.divert.as_ref().is_some_and(|takes| takes(&failure)) {
            failure.list(!inner.is_orphaned);
        }
    }

    pub fn divert_failures(&self, divert: Divert) {
        lock(&self.inner).divert = Some(divert);
    }

    /// Notes that no task is held. An unseen failure is then printed, and can stop the next call.
    pub fn orphan(&self) {
        let mut inner = lock(&self.inner);
        inner.is_orphaned = true;
        let failure = inner.failure.clone();
        drop(inner);
        failure::note_task_dropped(&self.origin, failure.as_ref());
    }

    /// An eager call's.
    pub fn failure(&self) -> Option<Failure> {
        lock(&self.inner).failure.clone()
    }

    /// Returns an eager call's failure, which then counts as seen.
    pub fn take_failure(&self) -> Result<()> {
        self.failure().inspect(Failure::mark_seen).map_or(Ok(()), |failure| Err(failure.to_error()))
    }
}
