//! The one route by which work that fails after it was queued is told of.
//!
//! A [`Failure`] is listed until somebody sees it: through its task, its stream, its device or
//! [`check`]. One that no task stands for is printed too.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::threads::queue::Queue;
use crate::threads::streams::{StreamSet, StreamState};
use crate::threads::wait::spin;
use crate::{Fault, Kind};

/// Past this, a failure is only counted, in the newest one of its stream or captured call.
const MAX_UNSEEN: usize = 1024;
const PRINTS_A_PERIOD: u32 = 5;
const PRINT_PERIOD: Duration = Duration::from_secs(10);
/// Ample for a write to stderr, unless that is a full pipe.
const PRINT_TIME: Duration = Duration::from_millis(20);
/// Past this many texts behind a write that is stuck, the next is dropped.
const MAX_UNWRITTEN: u64 = 64;

/// A function's error with more to print than its message: a traceback, say.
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

/// Says whether it takes a failure, which then counts as seen. It must not block.
pub(crate) type Divert = Arc<dyn Fn(&Failure) -> bool + Send + Sync>;

/// Whose failure it is.
#[derive(Clone)]
pub(crate) struct Origin {
    pub stream: Arc<StreamState>,
    /// Identifies captured work, which may be replayed on any stream of its device.
    pub captured: Option<u64>,
}

/// The failure of one piece of work, or of one replay. The error that raises it downcasts to it.
#[derive(Clone)]
pub struct Failure(Arc<Record>);

struct Record {
    /// What failed, and the kind of error that raises it.
    heading: Fault,
    error: anyhow::Error,
    /// Whether the error is one that the failure is raised from, and not just its explanation.
    is_cause: bool,
    /// Of a call.
    run: Option<u64>,
    origin: Origin,
    later_failures: AtomicU64,
    printed: AtomicBool,
}

/// Lists and prints the error of work that has no task. It never blocks.
pub(crate) fn report(operation: &str, origin: Origin, error: anyhow::Error) {
    let failure = error.downcast_ref::<Failure>().cloned().unwrap_or_else(|| {
        let heading = Fault { kind: Kind::of(&error), message: format!("{operation} failed") };
        Failure::new(heading, error, false, None, origin)
    });
    failure.tell(None);
}

impl Failure {
    pub(crate) fn new(
        heading: Fault,
        error: anyhow::Error,
        is_cause: bool,
        run: Option<u64>,
        origin: Origin,
    ) -> Failure {
        let (later_failures, printed) = Default::default();
        Failure(Arc::new(Record { heading, error, is_cause, run, origin, later_failures, printed }))
    }

    /// Which replay failed, from 0.
    pub fn run(&self) -> u64 {
        self.0.run.unwrap_or(0)
    }

    /// `None` for a transfer, which does not know.
    pub(crate) fn replay(&self) -> Option<u64> {
        self.0.run
    }

    /// A transfer fails as a call does, with `error` as the cause.
    pub(crate) fn of_transfer(message: String, error: anyhow::Error, origin: Origin) -> Failure {
        let heading = Fault { kind: Kind::Callback, message };
        Failure::new(heading, error, true, None, origin)
    }

    /// For a failure that no task stands for. It never blocks.
    pub(crate) fn tell(&self, divert: Option<&Divert>) {
        if !divert.is_some_and(|takes| takes(self)) {
            self.list_as_unseen();
            self.print(false);
        }
    }

    /// The error that a failed call is raised from. A timeout has none.
    pub fn cause(&self) -> Option<&anyhow::Error> {
        let Record { error, is_cause, .. } = &*self.0;
        let cause = || error.downcast_ref::<Report>().map_or(error, |report| &report.error);
        is_cause.then(cause)
    }

    /// The function's traceback, if it has one.
    pub fn details(&self) -> &str {
        self.0.error.downcast_ref::<Report>().map_or("", |report| &report.details)
    }

    pub fn to_error(&self) -> anyhow::Error {
        anyhow::Error::new(self.clone()).context(self.0.heading.clone())
    }

    pub(crate) fn list_as_unseen(&self) {
        let (mut unseen, origin) = (lock(&UNSEEN.get().failures), &self.0.origin);
        let is_alike = |Failure(other): &&Failure| {
            (other.origin.stream.id, other.origin.captured) == (origin.stream.id, origin.captured)
        };
        match (unseen.len() >= MAX_UNSEEN).then(|| unseen.iter().rev().find(is_alike)).flatten() {
            Some(newest) => _ = newest.0.later_failures.fetch_add(1, Ordering::Relaxed),
            None => unseen.push_back(self.clone()),
        }
    }

    pub(crate) fn is_unseen(&self) -> bool {
        lock(&UNSEEN.get().failures).iter().any(|other| Arc::ptr_eq(&other.0, &self.0))
    }

    pub(crate) fn mark_seen(&self) {
        _ = raise_first(|other| std::ptr::eq(other, &*self.0));
    }

    /// Has a worker write it to stderr, a few times a period. With `wait`, it gives that a moment.
    pub(crate) fn print(&self, wait: bool) {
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
            ..=PRINTS_A_PERIOD => format!("{:#}\n{}", self.to_error(), self.details()),
            _ if count == PRINTS_A_PERIOD + 1 => {
                "more calls are failing; hl.check() raises each failure\n".into()
            }
            _ => return,
        };
        print(text, wait);
    }
}

/// As [`Failure::print`], for what has nobody else to tell.
pub(crate) fn print(text: String, wait: bool) {
    static WRITES: PerProcess<Arc<Queue>> = PerProcess::new();
    let writes = WRITES.get_or(Queue::new);
    let ahead = writes.backlog();
    if ahead >= MAX_UNWRITTEN {
        return;
    }
    writes.push(move |_hold| {
        // Not through `Stderr`, whose lock a fork can leave held.
        // SAFETY: the descriptor is only written to, and never closed.
        let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
        _ = stderr.write_all(format!("hostline: {text}").as_bytes());
    });
    if wait && ahead == 0 {
        spin(PRINT_TIME, || writes.backlog() == 0);
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0.error)?;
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

fn raise_first(wanted: impl Fn(&Record) -> bool) -> Result<()> {
    let mut unseen = lock(&UNSEEN.get().failures);
    let found = unseen.iter().position(|it| wanted(&it.0)).and_then(|index| unseen.remove(index));
    drop(unseen);
    found.map_or(Ok(()), |failure| Err(failure.to_error()))
}

/// Returns the oldest failure that nobody has seen. It never waits.
pub(crate) fn check() -> Result<()> {
    raise_first(|_| true)
}

/// As [`check`], for one device.
pub(crate) fn check_device(streams: &StreamSet) -> Result<()> {
    raise_first(|record| record.origin.stream.set.id == streams.id)
}

/// As [`check`], for one stream and the graphs that it may have replayed.
pub(crate) fn check_stream(stream: &StreamState) -> Result<()> {
    raise_first(|Record { origin, .. }| {
        origin.stream.id == stream.id
            || origin.captured.is_some() && origin.stream.set.id == stream.set.id
    })
}

/// As [`check`], for one stream alone.
pub(crate) fn check_eager(stream: &StreamState) -> Result<()> {
    raise_first(|record| record.origin.stream.id == stream.id)
}

/// As [`check`], for one captured call.
pub(crate) fn check_captured(id: u64) -> Result<()> {
    raise_first(|record| record.origin.captured == Some(id))
}

/// The oldest unseen failure of a captured call, left unseen.
pub(crate) fn peek_captured(id: u64) -> Option<Failure> {
    lock(&UNSEEN.get().failures).iter().find(|it| it.0.origin.captured == Some(id)).cloned()
}

/// At exit: prints what nobody will see, and lets go of it.
pub(crate) fn print_unseen() {
    let unseen = std::mem::take(&mut *lock(&UNSEEN.get().failures));
    unseen.iter().for_each(|failure| failure.print(true));
}
