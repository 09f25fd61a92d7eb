//! Why a run failed, and the list of failures that nobody has seen.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Lane, Progress, Report};
use crate::threads::process::PerProcess;
use crate::threads::{lock, pool};
use crate::{Fault, Kind, Stream};

/// Past this, a failure is only counted, in the newest one of its stream or captured call.
const MAX_UNSEEN: usize = 1024;
const PRINTS_A_PERIOD: u32 = 5;
const PRINT_PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) enum Reason {
    Raised(anyhow::Error),
    /// Not a call, but a copy, a conversion or a fill.
    Transfer(anyhow::Error),
    Slow {
        waited: Duration,
        had_gil: bool,
    },
    Starved(Duration),
    NoTurn(Duration),
    StillRunning,
    /// The kernel reached its own limit with no word from the host.
    GpuGaveUp,
    NeverJoined,
    Closed,
    Exiting,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reason::Raised(error) | Reason::Transfer(error) => write!(f, "{error:#}"),
            Reason::Slow { waited, had_gil } => write!(
                f,
                "it {} but had not finished after max_stall, {waited:?}, so its result is \
                 discarded; raise max_stall, or find what it waits for",
                if *had_gil { "got the GIL and started" } else { "started" }
            ),
            Reason::Starved(waited) => write!(
                f,
                "it never got the GIL within max_stall, {waited:?}. Another thread holds the GIL, \
                 perhaps while waiting for this stream, as the first launch of a compiled kernel \
                 does; warm such kernels up first, or use hl.Isolated, hl.Native or hl.notify"
            ),
            Reason::NoTurn(waited) => write!(
                f,
                "it never started within max_stall, {waited:?}, because an earlier notify or \
                 join=False function of its stream is still running; shorten that one, or give \
                 it a stream of its own"
            ),
            Reason::StillRunning => f.write_str(
                "an earlier run of it timed out and is still running; raise max_stall, or find \
                 what it waits for",
            ),
            Reason::GpuGaveUp => f.write_str(
                "the GPU heard nothing from the host within max_stall and went on; the process \
                 was stopped or starved of CPU, or two replays of this call overlapped",
            ),
            Reason::NeverJoined => f.write_str(
                "it was captured with join=False and the capture ended without task.join(); \
                 capture again, and join before the end",
            ),
            Reason::Closed => f.write_str("its task was closed; capture the call again"),
            Reason::Exiting => f.write_str("the process is exiting; synchronize before the exit"),
        }
    }
}

/// The error of one of hostline's own steps, which is raised with its own kind.
#[derive(Debug)]
pub(crate) struct OwnError(pub anyhow::Error);

impl fmt::Display for OwnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for OwnError {}

/// Lists and prints the error of queued work that has nobody else to tell. It never blocks.
pub(crate) fn report(operation: &str, stream: &Stream, error: anyhow::Error) {
    let failure = error.downcast_ref::<Failure>().cloned().unwrap_or_else(|| {
        let reason = Reason::Raised(OwnError(error).into());
        Failure::without_task(operation, stream.backend().lane(), false, reason)
    });
    failure.list_as_unseen();
    failure.print(false);
}

/// As [`report`], for a transfer, which fails as a call does: with `error` as the cause.
pub(crate) fn report_transfer(name: &str, lane: &Arc<Lane>, captured: bool, error: anyhow::Error) {
    let failure = Failure::without_task(name, lane, captured, Reason::Transfer(error));
    failure.list_as_unseen();
    failure.print(false);
}

/// The same failure as an error, for work that has somebody to tell.
pub(crate) fn transfer_error(name: &str, lane: &Arc<Lane>, error: anyhow::Error) -> anyhow::Error {
    Failure::without_task(name, lane, false, Reason::Transfer(error)).to_error()
}

/// The failure of one run. An error of kind `Callback` or `CallbackTimeout` downcasts to it.
#[derive(Clone)]
pub struct Failure(Arc<Record>);

struct Record {
    name: Arc<str>,
    run: u64,
    reason: Reason,
    /// Held so that the stream's identity is not reused.
    lane: Arc<Lane>,
    /// Identifies a captured call, which may be replayed on any stream.
    captured: Option<u64>,
    later_failures: AtomicU64,
    printed: AtomicBool,
}

impl Failure {
    pub(super) fn new(progress: &Progress, run: u64, reason: Reason) -> Failure {
        Failure(Arc::new(Record {
            name: progress.name.clone(),
            run,
            reason,
            lane: progress.lane.clone(),
            captured: progress.captured.then_some(progress.id),
            later_failures: AtomicU64::new(0),
            printed: AtomicBool::new(false),
        }))
    }

    fn without_task(name: &str, lane: &Arc<Lane>, captured: bool, reason: Reason) -> Failure {
        Failure(Arc::new(Record {
            name: name.into(),
            run: 0,
            reason,
            lane: lane.clone(),
            captured: captured.then_some(u64::MAX),
            later_failures: AtomicU64::new(0),
            printed: AtomicBool::new(false),
        }))
    }

    /// Which replay failed, from 0.
    pub fn run(&self) -> u64 {
        self.0.run
    }

    /// The function's own error.
    pub fn cause(&self) -> Option<&anyhow::Error> {
        let (Reason::Raised(error) | Reason::Transfer(error)) = &self.0.reason else { return None };
        Some(error.downcast_ref::<Report>().map_or(error, |report| &report.error))
    }

    /// The function's traceback, if it has one.
    pub fn details(&self) -> &str {
        let Reason::Raised(error) = &self.0.reason else { return "" };
        error.downcast_ref::<Report>().map_or("", |report| &report.details)
    }

    pub fn to_error(&self) -> anyhow::Error {
        if let Some(OwnError(error)) = self.cause().and_then(|cause| cause.downcast_ref()) {
            return Kind::of(error).error(format_args!("{} failed: {self}", self.0.name));
        }
        let kind = match self.0.reason {
            Reason::Raised(_)
            | Reason::Transfer(_)
            | Reason::NeverJoined
            | Reason::Closed
            | Reason::Exiting => Kind::Callback,
            _ => Kind::CallbackTimeout,
        };
        let message = match self.0.captured {
            _ if matches!(self.0.reason, Reason::Transfer(_)) => format!("{} failed", self.0.name),
            Some(_) => format!("the call of {} failed in replay {}", self.0.name, self.0.run),
            None => format!("the call of {} failed", self.0.name),
        };
        anyhow::Error::new(self.clone()).context(Fault { kind, message })
    }

    pub(super) fn list_as_unseen(&self) {
        let mut unseen = lock(&UNSEEN.get().failures);
        let kin = |other: &&Failure| {
            Arc::ptr_eq(&other.0.lane, &self.0.lane) && other.0.captured == self.0.captured
        };
        match (unseen.len() >= MAX_UNSEEN).then(|| unseen.iter().rev().find(kin)).flatten() {
            Some(newest) => _ = newest.0.later_failures.fetch_add(1, Ordering::Relaxed),
            None => unseen.push_back(self.clone()),
        }
    }

    pub(super) fn is_unseen(&self) -> bool {
        lock(&UNSEEN.get().failures).iter().any(|other| Arc::ptr_eq(&other.0, &self.0))
    }

    pub(super) fn mark_seen(&self) {
        take_unseen(|other| Arc::ptr_eq(&other.0, &self.0));
    }

    /// Writes to stderr, a few times a period. `here` is false for threads that must not block.
    pub(super) fn print(&self, here: bool) {
        if self.0.printed.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut prints = lock(&UNSEEN.get().prints);
        if prints.since.is_none_or(|since| since.elapsed() >= PRINT_PERIOD) {
            (prints.since, prints.count) = (Some(Instant::now()), 0);
        }
        prints.count = prints.count.saturating_add(1);
        let count = prints.count;
        drop(prints);
        let text = match count {
            ..=PRINTS_A_PERIOD => format!("hostline: {:#}\n{}", self.to_error(), self.details()),
            _ if count == PRINTS_A_PERIOD + 1 => {
                "hostline: more calls are failing; hl.check() raises each failure\n".into()
            }
            _ => return,
        };
        let write = move || _ = std::io::stderr().write_all(text.as_bytes());
        if here { write() } else { pool::spawn(write) }
    }

    pub(super) fn is_the_functions_own(&self) -> bool {
        matches!(self.0.reason, Reason::Raised(_))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.reason)?;
        match self.0.later_failures.load(Ordering::Relaxed) {
            0 => Ok(()),
            count => write!(f, " ({count} later failures were not kept)"),
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}

#[derive(Default)]
struct Unseen {
    failures: Mutex<VecDeque<Failure>>,
    prints: Mutex<Prints>,
}

#[derive(Default)]
struct Prints {
    since: Option<Instant>,
    count: u32,
}

static UNSEEN: PerProcess<Unseen> = PerProcess::new();

fn take_unseen(wanted: impl Fn(&Failure) -> bool) -> Option<Failure> {
    let mut unseen = lock(&UNSEEN.get().failures);
    unseen.iter().position(wanted).and_then(|index| unseen.remove(index))
}

fn raise(failure: Option<Failure>) -> Result<()> {
    failure.map_or(Ok(()), |failure| Err(failure.to_error()))
}

/// Returns the oldest failure that nobody has seen. It never waits.
pub fn check() -> Result<()> {
    crate::cuda::collect_failures();
    raise(take_unseen(|_| true))
}

/// At exit: prints what nobody will see, and lets go of it.
pub(super) fn print_unseen() {
    let unseen = std::mem::take(&mut *lock(&UNSEEN.get().failures));
    unseen.iter().for_each(|failure| failure.print(true));
}

/// As [`check`], for one device, or for one stream and the graphs that it may have replayed.
pub(crate) fn raise_unseen(home: usize, lane: Option<&Arc<Lane>>) -> Result<()> {
    raise(take_unseen(|Failure(record)| {
        let on_stream = lane.is_none_or(|lane| Arc::ptr_eq(lane, &record.lane));
        record.lane.home() == home && (on_stream || record.captured.is_some())
    }))
}

pub(super) fn raise_unseen_of(progress: &Progress) -> Result<()> {
    raise(take_unseen(|failure| failure.0.captured == Some(progress.id)))
}

/// The oldest unseen failure of a captured call, left unseen.
pub(super) fn peek_unseen_of(progress: &Progress) -> Option<Failure> {
    let unseen = lock(&UNSEEN.get().failures);
    unseen.iter().find(|failure| failure.0.captured == Some(progress.id)).cloned()
}
