//! How work that fails after it was queued reaches the program.
//!
//! A [`Failure`] is listed in one store until the program has *seen* it, which is when it is
//! raised: by its task, by `synchronize`, by `check`, by a wait for a semaphore that it has failed,
//! or by the next call. What happens meanwhile depends on the work's [`Severity`]:
//!
//! | While it is unseen                      | `Planned` | `Unplanned` | `Stops` |
//! |-----------------------------------------|-----------|-------------|---------|
//! | It is printed within a second           | yes       | yes         | yes     |
//! | Signals queued behind it fail           | no        | yes         | yes     |
//! | A Python program cannot exit with 0     | no        | yes         | yes     |
//! | The stream's next call raises it        | no        | no          | yes     |
//! | One exception stands for all its stream | no        | no          | yes     |

mod stderr;
mod store;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use stderr::print;
pub(crate) use store::{
    FailureWatch, check, check_captured, check_device, check_stream, has_unplanned,
    may_stop_a_call, note_task_dropped, print_unseen, raise_unhandled,
};

use crate::threads::streams::StreamState;
use crate::threads::{thread_number, unique_id};
use crate::{Fault, Kind};

/// A message spells out a chain of at most this many earlier failures. Of a longer one it gives
/// the two ends.
const MAX_SPELLED_OUT: u64 = 3;

/// A function's error with more to print than its message, such as a traceback.
#[derive(Debug)]
pub struct Report {
    pub error: anyhow::Error,
    pub summary: String,
    pub details: String,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

impl std::error::Error for Report {}

/// Is offered a failure before the store is, and returns true to take it. It must not block.
pub(crate) type Divert = Arc<dyn Fn(&Failure) -> bool + Send + Sync>;

/// How much a failure of some work matters. The table at the top of this module has the effects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Severity {
    /// A call with an `on_error`: the program has said what a failure should leave.
    Planned,
    /// Work that takes no `on_error`, such as a copy or a stream's wait.
    Unplanned,
    /// A call with no `on_error`, which that thread has queued.
    Stops { thread: u64 },
}

impl Severity {
    /// For a call with no `on_error` that this thread is queuing.
    pub fn of_call() -> Severity {
        Severity::Stops { thread: thread_number() }
    }
}

/// Where and how some work was queued, which decides who hears of its failure.
#[derive(Clone)]
pub(crate) struct Submission {
    pub stream: Arc<StreamState>,
    /// Identifies captured work, which may be replayed on any stream of its device.
    pub captured: Option<u64>,
    severity: Severity,
    /// How many signals the process had queued before this work.
    signals_before: u64,
    /// Only an eager call with `join=False` has this. All copies of the submission share it.
    join: Option<Arc<OnceLock<JoinPoint>>>,
}

/// Where a call was joined. That stream gets the call's outputs, so it hears of the failure too.
struct JoinPoint {
    stream: Arc<StreamState>,
    /// How many signals the process had queued before the join.
    signals_before: u64,
}

impl Submission {
    /// Call it when the work is queued, since that decides which signals are behind the work.
    pub fn new(stream: Arc<StreamState>, is_captured: bool, severity: Severity) -> Submission {
        let (captured, signals_before) = (is_captured.then(unique_id), store::signals_queued());
        Submission { stream, captured, severity, signals_before, join: None }
    }

    /// Prepares for [`Submission::note_join`], if the work is a call that `is_joined_later`.
    pub fn joinable(mut self, is_joined_later: bool) -> Submission {
        self.join = (is_joined_later && self.captured.is_none()).then(Arc::default);
        self
    }

    /// Call it once the call's join has been queued on `stream`.
    pub fn note_join(&self, stream: &Arc<StreamState>) {
        if let Some(join) = &self.join {
            let (stream, signals_before) = (stream.clone(), store::signals_queued());
            _ = join.set(JoinPoint { stream, signals_before });
        }
    }

    /// Its handles of the streams where the work ran and was joined.
    fn streams(&self) -> impl Iterator<Item = &Arc<StreamState>> {
        let join = self.join.as_ref().and_then(|join| join.get());
        std::iter::once(&self.stream).chain(join.map(|join| &join.stream))
    }

    /// Whether the work ran or was joined on `stream`, or is a replay that may have run there.
    fn concerns(&self, stream: &StreamState) -> bool {
        self.is_ahead_of(stream, u64::MAX)
    }

    /// Whether the work comes before a signal on `stream` that had `signals_before` others before it.
    fn is_ahead_of(&self, stream: &StreamState, signals_before: u64) -> bool {
        if self.captured.is_some() {
            return self.stream.set.id == stream.set.id;
        }
        let is_ahead = |on: &StreamState, before| on.id == stream.id && before <= signals_before;
        let join = self.join.as_ref().and_then(|join| join.get());
        is_ahead(&self.stream, self.signals_before)
            || join.is_some_and(|join| is_ahead(&join.stream, join.signals_before))
    }
}

/// The failure of one piece of work, or of one replay. The error that raises it downcasts to it.
#[derive(Clone)]
pub struct Failure(Arc<Record>);

struct Record {
    /// Says what failed, and has the kind of error that raises the failure.
    heading: Fault,
    error: anyhow::Error,
    /// Whether the failure is raised *from* `error`. Otherwise `error` only explains it.
    is_cause: bool,
    /// If `error` passes on an earlier failure: the first of that chain, and how many steps back
    /// that one is.
    origin: Option<(Failure, u64)>,
    /// Which run of a call failed.
    run: Option<u64>,
    submission: Submission,
    /// Later failures of the same stream that the store had no room for.
    not_kept: AtomicU64,
    /// Other failures that were seen when this one was raised.
    raised_with: AtomicU64,
    is_printed: AtomicBool,
    /// Whether it is an unplanned failure of a queue operation, and no semaphore has raised it yet.
    is_queues: AtomicBool,
}

/// Lists and prints the error of work that has no task. It never blocks.
pub(crate) fn report(operation: &str, submission: Submission, error: anyhow::Error) {
    Failure::of_error(operation, submission, error).tell(None);
}

impl Failure {
    pub(crate) fn new(
        heading: Fault,
        error: anyhow::Error,
        is_cause: bool,
        run: Option<u64>,
        submission: Submission,
    ) -> Failure {
        let (not_kept, raised_with, is_printed, is_queues) = Default::default();
        let origin = error.downcast_ref::<Failure>().map(|earlier| match &earlier.0.origin {
            Some((first, steps)) => (first.clone(), steps + 1),
            None => (earlier.clone(), 1),
        });
        let record = Record {
            heading,
            error,
            is_cause,
            origin,
            run,
            submission,
            not_kept,
            raised_with,
            is_printed,
            is_queues,
        };
        Failure(Arc::new(record))
    }

    /// The failure that `error` raises, or else a new one that `error` explains.
    pub(crate) fn of_error(
        operation: &str,
        submission: Submission,
        error: anyhow::Error,
    ) -> Failure {
        error.downcast_ref::<Failure>().cloned().unwrap_or_else(|| {
            let heading = Fault { kind: Kind::of(&error), message: format!("{operation} failed") };
            Failure::new(heading, error, false, None, submission)
        })
    }

    /// A transfer fails as a call does, with `error` as the cause.
    pub(crate) fn of_transfer(
        message: String,
        error: anyhow::Error,
        submission: Submission,
    ) -> Failure {
        let heading = Fault { kind: Kind::Callback, message };
        Failure::new(heading, error, true, None, submission)
    }

    /// The same failure, as that of the replay `run` of recorded work, with its own severity.
    pub(crate) fn in_replay(&self, run: u64, recorded: &Submission) -> Failure {
        let submission = Submission { severity: self.0.submission.severity, ..recorded.clone() };
        Failure::new(self.0.heading.clone(), self.clone().into(), false, Some(run), submission)
    }

    /// Which replay failed, from 0.
    pub fn run(&self) -> u64 {
        self.0.run.unwrap_or(0)
    }

    /// As [`Failure::run`], but `None` for a transfer, which does not know its replay.
    pub(crate) fn replay(&self) -> Option<u64> {
        self.0.run
    }

    /// Lists a failure that no task stands for, unless `divert` takes it. It never blocks.
    pub(crate) fn tell(&self, divert: Option<&Divert>) {
        if !divert.is_some_and(|takes| takes(self)) {
            self.list(false);
        }
    }

    /// The error that a failed call is raised from. A timeout has none.
    pub fn cause(&self) -> Option<&anyhow::Error> {
        // A stream's wait fails because of the work that has failed its semaphore.
        self.chain().find_map(Failure::own_cause)
    }

    /// This failure, the one that it passes on, and so on. Each stream that a failure has gone
    /// through adds one, so nothing may walk the chain by recursion.
    fn chain(&self) -> impl Iterator<Item = &Failure> {
        std::iter::successors(Some(self), |failure| failure.0.earlier())
    }

    /// As [`Failure::cause`], but not a cause that belongs to another failure.
    pub fn own_cause(&self) -> Option<&anyhow::Error> {
        let Record { error, is_cause, .. } = &*self.0;
        is_cause.then(|| error.downcast_ref::<Report>().map_or(error, |report| &report.error))
    }

    /// Whether a call's function has raised it.
    pub(crate) fn is_functions_own(&self) -> bool {
        self.0.is_cause && self.0.run.is_some()
    }

    /// The function's traceback, if it has one.
    pub fn details(&self) -> &str {
        self.0.details()
    }

    pub fn to_error(&self) -> anyhow::Error {
        anyhow::Error::new(self.clone()).context(self.0.heading.clone())
    }

    /// How many handles of this failure there are.
    pub fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    pub fn is(&self, other: &Failure) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Record {
    /// The failure that this one passes on.
    fn earlier(&self) -> Option<&Failure> {
        self.error.downcast_ref::<Failure>()
    }

    fn details(&self) -> &str {
        let first = self.origin.as_ref().map_or(self, |(first, _)| &first.0);
        let report =
            self.error.downcast_ref::<Report>().or_else(|| first.error.downcast_ref::<Report>());
        report.map_or("", |report| &report.details)
    }
}

impl Drop for Record {
    /// Frees the chain in a loop, since it can be longer than the stack allows.
    fn drop(&mut self) {
        let Some(earlier) = self.earlier().cloned() else { return };
        self.error = anyhow::Error::msg("");
        let mut next = Some(earlier);
        while let Some(record) = next.and_then(|failure| Arc::into_inner(failure.0)) {
            next = record.earlier().cloned();
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Record { error, origin, not_kept, raised_with, .. } = &*self.0;
        match origin {
            Some((first, steps)) if *steps > MAX_SPELLED_OUT => write!(
                f,
                "{error}, because of a failure {steps} steps earlier, where {}: {first}",
                first.0.heading
            )?,
            _ => write!(f, "{error:#}")?,
        }
        match (raised_with.load(Ordering::Relaxed), not_kept.load(Ordering::Relaxed)) {
            (0, 0) => Ok(()),
            (0, count) => write!(f, " ({count} later failures were not kept)"),
            (1, _) => write!(f, " (1 other call on this stream has failed too)"),
            (count, _) => write!(f, " ({count} other calls on this stream have failed too)"),
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
