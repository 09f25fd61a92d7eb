//! The failures that the program has not seen, and the signals that they must fail.
//!
//! Any thread may call anything here. Nothing blocks, and no failure is dropped under the lock.

use std::collections::{HashMap, HashSet};
use std::mem::{Discriminant, discriminant};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Failure, Record, Severity, Submission, stderr};
use crate::Kind;
use crate::threads::process::{PerProcess, is_exiting};
use crate::threads::streams::{StreamSet, StreamState};
use crate::threads::watchdog::{Alarm, Expire};
use crate::threads::{lock, pool, push_weak, thread_number};

/// Past this many, a failure is only counted, in the newest one of its stream or captured call.
/// The first failure of a stream is kept all the same, until [`Lists::merge_abandoned`].
const MAX_UNSEEN: usize = 1024;
/// How long a task or a semaphore has to raise a failure before it is printed.
const PRINT_DELAY: Duration = Duration::from_millis(900);

#[derive(Default)]
struct Store {
    lists: Mutex<Lists>,
    /// Whether any entry [stops a call](Entry::stops_a_call). Queuing a call reads only this.
    may_stop_a_call: AtomicBool,
}

#[derive(Default)]
struct Lists {
    /// Oldest first.
    unseen: Vec<Entry>,
    /// The failures of queue operations, by their addresses, until they are printed. Only their
    /// semaphores raise them, and keep them from then on.
    unprinted_of_queues: HashMap<usize, Entry>,
    /// The devices, by the id of their streams, whose queues have an unplanned failure to raise. One
    /// that is raised stands for them all, since a semaphore keeps only its first.
    failed_queues: HashSet<u64>,
    /// Failures of replays that another call's exception has counted. Their tasks still raise them.
    kept_for_tasks: Vec<Failure>,
    /// The signals that are queued, and that no failure has reached yet.
    watches: Vec<Weak<Watched>>,
}

struct Entry {
    failure: Failure,
    /// Whether the program holds the task, which would raise the failure.
    is_held: bool,
    /// Prints the failure if it is still listed after [`PRINT_DELAY`].
    reminder: Option<Alarm>,
}

static STORE: PerProcess<Store> = PerProcess::new();
static SIGNALS_QUEUED: AtomicU64 = AtomicU64::new(0);

impl Entry {
    fn submission(&self) -> &Submission {
        &self.failure.0.submission
    }

    /// Whether it is of a call with no `on_error`.
    fn is_fatal(&self) -> bool {
        matches!(self.submission().severity, Severity::Stops { .. })
    }

    fn stops_a_call(&self) -> bool {
        self.is_fatal() && !self.is_held
    }
}

fn with_lists<T>(change: impl FnOnce(&mut Lists) -> T) -> T {
    let store = STORE.get();
    let mut lists = lock(&store.lists);
    let value = change(&mut lists);
    store.may_stop_a_call.store(lists.unseen.iter().any(Entry::stops_a_call), Release);
    value
}

impl Failure {
    /// Adds it to the store. It is printed now, or soon if the program holds its task.
    pub(crate) fn list(&self, is_held: bool) {
        let entry = self.entry(is_held);
        let prints_now = entry.reminder.is_none();
        let _left_over = with_lists(|lists| {
            (lists.fail_watches(&entry), lists.add(entry), lists.merge_abandoned())
        });
        if prints_now {
            // Only a function's own thread can afford to wait: the watchdog and pollers cannot.
            self.0.print(self.is_functions_own() && pool::on_worker());
        }
    }

    /// Adds the failure of a queue operation, which only its semaphores raise.
    pub(crate) fn list_for_semaphores(&self) {
        let (entry, Submission { stream, severity, .. }) = (self.entry(true), &self.0.submission);
        let is_unplanned = *severity != Severity::Planned;
        self.0.is_queues.store(is_unplanned, Relaxed);
        with_lists(|lists| {
            lists.failed_queues.extend(is_unplanned.then_some(stream.set.id));
            lists.unprinted_of_queues.insert(Arc::as_ptr(&self.0).addr(), entry)
        });
    }

    fn entry(&self, is_held: bool) -> Entry {
        let remind = || Alarm::after(PRINT_DELAY, Arc::downgrade(&self.0) as _).ok();
        // A timeout for want of the GIL can say where its holder was only once the GIL is free.
        let can_wait = is_held || self.0.heading.kind == Kind::CallbackTimeout;
        Entry { failure: self.clone(), is_held, reminder: can_wait.then(remind).flatten() }
    }

    pub(crate) fn is_unseen(&self) -> bool {
        with_lists(|lists| lists.unseen.iter().any(|entry| entry.failure.is(self)))
    }

    /// Takes it out of the store, with the failures that it passes on. A binding
    /// calls this for each failure that it raises, so a semaphore's waiter counts as a route too.
    pub fn mark_seen(&self) {
        for failure in self.chain() {
            let _seen = with_lists(|lists| {
                if failure.0.is_queues.swap(false, Relaxed) {
                    lists.failed_queues.remove(&failure.0.submission.stream.set.id);
                }
                (lists.take(|entry| entry.failure.is(failure)), lists.take_of_queue(&failure.0))
            });
        }
    }
}

impl Expire for Record {
    fn expire(&self) {
        self.print(false);
        // The exit names those that the limit on printing has left out.
        let _printed = (!is_exiting()).then(|| with_lists(|lists| lists.take_of_queue(self)));
    }
}

impl Lists {
    /// Gives the entry back if it was only counted, or is listed already.
    fn add(&mut self, entry: Entry) -> Option<Entry> {
        if self.unseen.iter().any(|other| other.failure.is(&entry.failure)) {
            return Some(entry);
        }
        let kind_of = |it: &Entry| {
            let Submission { stream, captured, severity, .. } = it.submission();
            (stream.id, *captured, *severity, it.is_held)
        };
        let is_full = self.unseen.len() >= MAX_UNSEEN;
        let mut newest_first = self.unseen.iter().rev().take_while(|_| is_full);
        if let Some(alike) = newest_first.find(|other| kind_of(other) == kind_of(&entry)) {
            alike.failure.0.not_kept.fetch_add(1, Relaxed);
            return Some(entry);
        }
        self.unseen.push(entry);
        None
    }

    /// Bounds the list for a program that makes a stream for each request and checks none of them.
    ///
    /// A failure on a stream that nothing else refers to is only counted, in an earlier one of the
    /// same device and severity. The oldest and the newest [`MAX_UNSEEN`] are left alone, the latter
    /// because another library's stream can come back. Returns the entries that were taken out.
    fn merge_abandoned(&mut self) -> Vec<Entry> {
        let count = self.unseen.len();
        if count < 3 * MAX_UNSEEN || !count.is_multiple_of(MAX_UNSEEN) {
            return Vec::new();
        }
        let mut listed_handles = HashMap::<u64, usize>::new();
        for stream in self.unseen.iter().flat_map(|entry| entry.submission().streams()) {
            *listed_handles.entry(stream.id).or_default() += 1;
        }
        let is_abandoned = |entry: &Entry| {
            let is_only_listed =
                |it: &Arc<StreamState>| Some(&Arc::strong_count(it)) == listed_handles.get(&it.id);
            let submission = entry.submission();
            !entry.is_held
                && submission.captured.is_none()
                && submission.streams().all(is_only_listed)
        };
        let mut counters = HashMap::<(u64, Discriminant<Severity>), Failure>::new();
        let merge = |entry: &mut Entry| {
            if !is_abandoned(entry) {
                return false;
            }
            let Submission { stream, severity, .. } = entry.submission();
            let kind = (stream.set.id, discriminant(severity));
            let counter = counters.entry(kind).or_insert_with(|| entry.failure.clone());
            let is_merged = !counter.is(&entry.failure);
            if is_merged {
                counter.0.not_kept.fetch_add(1 + entry.failure.0.not_kept.load(Relaxed), Relaxed);
            }
            is_merged
        };
        self.unseen.extract_if(MAX_UNSEEN..count - MAX_UNSEEN, merge).collect()
    }

    fn take(&mut self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        self.unseen.extract_if(.., |entry| is_wanted(entry)).collect()
    }

    fn take_of_queue(&mut self, record: &Record) -> Option<Entry> {
        self.unprinted_of_queues.remove(&std::ptr::from_ref(record).addr())
    }

    /// An eager call's task has its failure itself, but a captured call's task asks the store.
    fn keep_for_its_task(&mut self, counted: &Entry, raised: &Submission) {
        let id = counted.submission().captured;
        let is_new = self.kept_for_tasks.iter().all(|it| it.0.submission.captured != id);
        if counted.is_held && id.is_some() && id != raised.captured && is_new {
            self.kept_for_tasks.push(counted.failure.clone());
        }
    }

    /// Returns the watches that it has touched, for the caller to drop outside the lock.
    fn fail_watches(&mut self, entry: &Entry) -> Vec<Arc<Watched>> {
        // A planned failure fails no signal, and many of them must not each visit every signal.
        if entry.submission().severity == Severity::Planned {
            return Vec::new();
        }
        let live: Vec<_> = self.watches.drain(..).filter_map(|watch| watch.upgrade()).collect();
        let unaffected = live.iter().filter(|watch| !watch.offer(entry));
        self.watches.extend(unaffected.map(Arc::downgrade));
        live
    }
}

/// Once a task is dropped, its unseen failures are printed, and can stop the next call. `failure`
/// is that of an eager call.
pub(crate) fn note_task_dropped(submission: &Submission, failure: Option<&Failure>) {
    if submission.captured.is_none() && failure.is_none() {
        return;
    }
    submission.captured.map(take_kept_for_task);
    let is_its_own = |entry: &&mut Entry| match failure {
        Some(failure) => entry.failure.is(failure),
        None => entry.submission().captured == submission.captured,
    };
    let oldest = with_lists(|lists| {
        let mut oldest = None;
        for entry in lists.unseen.iter_mut().filter(is_its_own).filter(|it| it.is_held) {
            entry.is_held = false;
            oldest.get_or_insert_with(|| entry.failure.clone());
        }
        oldest
    });
    oldest.inspect(|failure| failure.0.print(true));
}

fn take_kept_for_task(id: u64) -> Option<Failure> {
    let is_its_own = |failure: &mut Failure| failure.0.submission.captured == Some(id);
    with_lists(|lists| lists.kept_for_tasks.extract_if(.., is_its_own).next())
}

/// Raises the oldest entry that `is_wanted`. If that one is fatal, the other fatal ones that
/// `goes_with` it are counted in its message, and are seen too.
fn raise_oldest(
    is_wanted: impl Fn(&Entry) -> bool,
    goes_with: impl Fn(&Submission, &Submission) -> bool,
) -> Result<()> {
    let taken = STORE.existing().and_then(|_| {
        with_lists(|lists| {
            let oldest = lists.unseen.remove(lists.unseen.iter().position(&is_wanted)?);
            let others = lists.take(|other| {
                oldest.is_fatal()
                    && other.is_fatal()
                    && goes_with(oldest.submission(), other.submission())
            });
            others.iter().for_each(|other| lists.keep_for_its_task(other, oldest.submission()));
            Some((oldest, others))
        })
    });
    let Some((oldest, others)) = taken else { return Ok(()) };
    if oldest.is_fatal() {
        let not_kept = |entry: &Entry| entry.failure.0.not_kept.load(Relaxed);
        let count = not_kept(&oldest) + others.iter().map(|it| 1 + not_kept(it)).sum::<u64>();
        oldest.failure.0.raised_with.store(count, Relaxed);
    }
    Err(oldest.failure.to_error())
}

fn shares_a_stream(oldest: &Submission, other: &Submission) -> bool {
    other.concerns(&oldest.stream)
}

/// Returns the oldest failure that nobody has seen. It never waits.
pub(crate) fn check() -> Result<()> {
    raise_oldest(|_| true, shares_a_stream)
}

/// As [`check`], for one device.
pub(crate) fn check_device(streams: &StreamSet) -> Result<()> {
    raise_oldest(|entry| entry.submission().stream.set.id == streams.id, shares_a_stream)
}

/// As [`check`], for one stream and the graphs that it may have replayed.
pub(crate) fn check_stream(stream: &StreamState) -> Result<()> {
    raise_oldest(|entry| entry.submission().concerns(stream), |_, other| other.concerns(stream))
}

/// As [`check`], for the replays of one captured call.
pub(crate) fn check_captured(id: u64) -> Result<()> {
    if let Some(failure) = take_kept_for_task(id) {
        return Err(failure.to_error());
    }
    raise_oldest(
        |entry| entry.submission().captured == Some(id),
        |_, other| other.captured == Some(id),
    )
}

/// Whether [`raise_unhandled`] could raise anything, for any stream. It takes no lock.
#[inline]
pub(crate) fn may_stop_a_call() -> bool {
    STORE.existing().is_some_and(|store| store.may_stop_a_call.load(Acquire))
}

/// As [`check_stream`], for the failures that stop this thread's next call on `stream`.
pub(crate) fn raise_unhandled(stream: &StreamState) -> Result<()> {
    let is_this_threads = |submission: &Submission| {
        submission.captured.is_some()
            || submission.severity == Severity::Stops { thread: thread_number() }
    };
    raise_oldest(
        |it| {
            it.stops_a_call()
                && it.submission().concerns(stream)
                && is_this_threads(it.submission())
        },
        |_, other| other.concerns(stream),
    )
    .context("earlier work on this stream has failed")
}

/// Whether the program has yet to see a failure that it has no plan for.
pub(crate) fn has_unplanned() -> bool {
    let is_unplanned = |entry: &Entry| entry.submission().severity != Severity::Planned;
    with_lists(|lists| !lists.failed_queues.is_empty() || lists.unseen.iter().any(is_unplanned))
}

/// At the exit: prints the failures that nobody will see, and lets go of them.
pub(crate) fn print_unseen() {
    let Lists { unseen, unprinted_of_queues, .. } = with_lists(std::mem::take);
    stderr::print_last(
        unseen.iter().chain(unprinted_of_queues.values()).map(|entry| &*entry.failure.0),
    );
}

pub(super) fn signals_queued() -> u64 {
    SIGNALS_QUEUED.load(Relaxed)
}

/// Tells a signal whether work ahead of it on its stream has failed with no plan for that.
///
/// A failure counts if the program had not seen it when the signal was queued. It goes on counting
/// if the program sees it afterwards, since the data that the signal stands for is still missing.
pub(crate) struct FailureWatch(Arc<Watched>);

struct Watched {
    stream: Arc<StreamState>,
    /// How many signals the process had queued before this one.
    signals_before: u64,
    failure: OnceLock<Failure>,
}

impl FailureWatch {
    /// Call it when the signal is queued.
    pub fn begin(stream: &Arc<StreamState>) -> FailureWatch {
        let (stream, signals_before) = (stream.clone(), SIGNALS_QUEUED.fetch_add(1, Relaxed));
        let watch = Arc::new(Watched { stream, signals_before, failure: OnceLock::new() });
        with_lists(|lists| {
            if !lists.unseen.iter().any(|entry| watch.offer(entry)) {
                push_weak(&mut lists.watches, Arc::downgrade(&watch));
            }
        });
        FailureWatch(watch)
    }

    /// The first such failure so far. It takes no lock.
    pub fn failure(&self) -> Option<Failure> {
        self.0.failure.get().cloned()
    }
}

impl Watched {
    /// Keeps the entry's failure if it is one that fails this signal, and says whether it is.
    fn offer(&self, entry: &Entry) -> bool {
        let submission = entry.submission();
        let counts = submission.severity != Severity::Planned
            && submission.is_ahead_of(&self.stream, self.signals_before);
        if counts {
            self.failure.get_or_init(|| entry.failure.clone());
        }
        counts
    }
}
