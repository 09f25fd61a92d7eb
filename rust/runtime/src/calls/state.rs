//! What runs tell a task. It outlives the arrays and the function.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;

use super::reason::Reason;
use super::{Function, Options, Values};
use crate::backend::gpu::Mailbox;
use crate::failure::{self, Divert, Failure, Origin};
use crate::profile::in_span;
use crate::threads::pool::{self, Job};
use crate::threads::process::{LetGo, generation, let_go_at_exit};
use crate::threads::streams::StreamState;
use crate::threads::wait::Notifier;
use crate::threads::{lock, unique_id};
use crate::{Fault, Kind, Owner};

pub(super) struct TaskState {
    pub name: Arc<str>,
    pub span: Option<Arc<str>>,
    pub origin: Origin,
    /// Whether it is captured or recorded, and so runs any number of times.
    pub is_captured: bool,
    pub needs_gil: bool,
    pub is_internal: bool,
    pub value: OnceLock<Owner>,
    pub changed: Notifier,
    born: u32,
    runs: AtomicU64,
    /// Places where a stream has yet to get past the call, with its outputs written.
    landings: AtomicUsize,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    function: Option<Arc<dyn Function>>,
    values: Option<Values>,
    /// Of a call in a graph. It counts the runs that the host never hears of.
    mailbox: Option<Mailbox>,
    /// Of an eager call.
    failure: Option<Failure>,
    /// No task is held, so a failure is printed.
    is_orphaned: bool,
    /// Queuing failed, and its caller was told.
    is_withdrawn: bool,
    divert: Option<Divert>,
    wakers: BTreeMap<u64, Job>,
}

/// What can wait until the stream has been released. It runs when dropped.
#[derive(Default)]
pub(super) struct Afterwards(
    BTreeMap<u64, Job>,
    #[allow(dead_code, reason = "it is dropped")] Option<Arc<dyn Function>>,
);

impl Drop for Afterwards {
    fn drop(&mut self) {
        // This thread may be the watchdog, or hold the poller's lock.
        std::mem::take(&mut self.0).into_values().for_each(pool::spawn);
    }
}

/// Dropped once a stream has got past an eager call.
pub(super) struct Landing(Arc<TaskState>);

impl Drop for Landing {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.update(|_| _ = self.0.landings.fetch_sub(1, Ordering::Release));
        }
    }
}

/// Closes a captured call once nothing can run it any more.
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
        let (value, changed, runs, landings) = Default::default();
        Arc::new(TaskState {
            name: options.name.clone().unwrap_or_else(|| function.name()),
            span: options.span.clone(),
            origin: Origin { stream, captured: is_captured.then(unique_id) },
            is_captured,
            needs_gil: function.needs_gil(),
            is_internal: function.is_internal(),
            born: generation(),
            inner: Mutex::new(Inner { function: Some(function), ..Inner::default() }),
            value,
            changed,
            runs,
            landings,
        })
    }

    pub fn closer(self: &Arc<Self>) -> Arc<Closer> {
        let_go_at_exit(self);
        Arc::new(Closer(self.clone()))
    }

    /// `None` for a captured call, whose task waits for nothing.
    pub fn landing(self: &Arc<Self>) -> Option<Landing> {
        (!self.is_captured).then(|| {
            self.landings.fetch_add(1, Ordering::Relaxed);
            Landing(self.clone())
        })
    }

    pub fn function(&self) -> Option<Arc<dyn Function>> {
        lock(&self.inner).function.clone()
    }

    pub fn values(&self) -> Option<Values> {
        self.is_captured.then(|| lock(&self.inner).values.clone()).flatten()
    }

    pub fn set_values(&self, values: Values) {
        let mut inner = lock(&self.inner);
        let _former = inner.function.is_some().then(|| inner.values.replace(values));
        drop(inner);
    }

    /// A forked child must not touch the locks of its parent's calls.
    pub fn is_inherited(&self) -> bool {
        self.born != generation()
    }

    /// For before this process has run the call.
    pub fn was_locked_at_fork(&self) -> bool {
        self.is_inherited() && self.inner.try_lock().is_err()
    }

    pub fn close(&self) {
        let mut inner = lock(&self.inner);
        let _held = (inner.function.take(), inner.values.take());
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

    pub fn runs(&self) -> u64 {
        let inner = (self.is_captured && !self.is_inherited()).then(|| lock(&self.inner));
        let mailbox = inner.as_ref().and_then(|inner| inner.mailbox.as_ref());
        self.runs.load(Ordering::Acquire) + mailbox.map_or(0, Mailbox::silent_runs)
    }

    /// For an eager call.
    pub fn has_run(&self) -> bool {
        self.runs.load(Ordering::Acquire) > 0
    }

    pub fn is_complete(&self) -> bool {
        self.has_run() && self.landings.load(Ordering::Acquire) == 0
    }

    pub fn settle(&self, run: u64, outcome: Result<Option<Owner>, Reason>) -> Afterwards {
        match outcome {
            Ok(Some(value)) if !self.is_captured => _ = self.value.set(value),
            Ok(_) => {}
            Err(reason) => self.add_failure(run, reason),
        }
        if self.is_captured {
            self.runs.fetch_add(1, Ordering::Release);
            return Afterwards::default();
        }
        let mut function = None;
        let mut afterwards = self.update(|inner| {
            function = inner.function.take();
            self.runs.fetch_add(1, Ordering::Release);
        });
        afterwards.1 = function;
        afterwards
    }

    fn update(&self, change: impl FnOnce(&mut Inner)) -> Afterwards {
        let mut inner = lock(&self.inner);
        change(&mut inner);
        let wakers =
            if self.is_complete() { std::mem::take(&mut inner.wakers) } else { BTreeMap::new() };
        drop(inner);
        self.changed.notify();
        Afterwards(wakers, None)
    }

    /// Gives `wake` back if there is nothing to wait for.
    pub fn add_waker(&self, wake: Job) -> Result<u64, Job> {
        let inner = (!self.is_captured && !self.is_inherited()).then(|| lock(&self.inner));
        let Some(mut inner) = inner.filter(|_| !self.is_complete()) else { return Err(wake) };
        let id = unique_id();
        inner.wakers.insert(id, wake);
        Ok(id)
    }

    pub fn remove_waker(&self, id: u64) {
        let _wake = (!self.is_inherited()).then(|| lock(&self.inner).wakers.remove(&id));
    }

    pub fn failure_of(&self, run: u64, reason: Reason) -> Failure {
        let message = match (self.is_captured, self.is_internal) {
            (true, _) => format!("the call of {} failed in replay {run}", self.name),
            (_, true) => format!("{} failed", self.name),
            _ => format!("the call of {} failed", self.name),
        } + &in_span(self.span.as_ref());
        let (kind, error, is_cause) = match reason {
            Reason::Raised(error) if self.is_internal => (Kind::of(&error), error, false),
            Reason::Raised(error) => (Kind::Callback, error, true),
            reason => (reason.kind(), reason.into(), false),
        };
        Failure::new(Fault { kind, message }, error, is_cause, Some(run), self.origin.clone())
    }

    pub fn add_failure(&self, run: u64, reason: Reason) {
        let is_the_functions_own = matches!(reason, Reason::Raised(_));
        let (failure, mut inner) = (self.failure_of(run, reason), lock(&self.inner));
        if inner.is_withdrawn
            || inner.failure.is_some()
            || inner.divert.as_ref().is_some_and(|takes| takes(&failure))
        {
            return;
        }
        inner.failure = (!self.is_captured).then(|| failure.clone());
        failure.list_as_unseen();
        if inner.is_orphaned {
            drop(inner);
            failure.print(is_the_functions_own && pool::on_worker());
        }
    }

    pub fn divert_failures(&self, divert: Divert) {
        lock(&self.inner).divert = Some(divert);
    }

    /// From now on a failure is printed, as is one that nobody has seen yet.
    pub fn orphan(&self) {
        let mut inner = lock(&self.inner);
        inner.is_orphaned = true;
        let unseen = match self.origin.captured {
            Some(id) => failure::peek_captured(id),
            None => inner.failure.clone().filter(Failure::is_unseen),
        };
        drop(inner);
        unseen.inspect(|failure| failure.print(true));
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
