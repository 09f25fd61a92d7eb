//! What the host keeps for each stream of any device.
//!
//! A function can outlast its place in the stream. That is so for a notification, for a call with
//! `join=False`, and on a GPU for any function that has answered and not yet returned. So a stream
//! has three timelines, and shares a fourth with the other streams of its GPU.
//!
//! | Timeline | Counts | From when | Who waits for it |
//! |---|---|---|---|
//! | `work`, or `on_gpu` | The steps of a [`Queue`], or the events recorded on a GPU | They are queued | Every wait |
//! | `calls` | The calls whose functions can outlast their places | They are queued | The stream's `synchronize` |
//! | `background` | The functions of those calls | The stream reaches them | Signals, the device's `synchronize` and the exit |
//! | `replays` | Such functions of a GPU's graphs, whose launches the host does not see | A replay reaches them | All of these |
//!
//! A stream's `synchronize` cannot use `background`. By the time that it sees the stream's work end,
//! the stream may have reached later functions, and one of those may be waiting for its caller.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::process::PerProcess;
use crate::queue::Queue;
use crate::timeline::{Ticket, Timeline, TimelineSet, Timepoint, wait_for_all};
use crate::wait::Deadline;
use crate::{lock, unique_id};

/// With this many notifications or bytes of snapshots waiting, the stream waits for room.
const MAX_NOTIFICATIONS: u64 = 65_536;
const MAX_SNAPSHOT_BYTES: u64 = 256 << 20;

/// Timelines of work that the host does.
#[derive(Default)]
struct OnHost {
    /// The work of CPU streams, and the queue operations whose waits are over.
    work: TimelineSet,
    /// The functions that streams have passed without waiting for them.
    background: TimelineSet,
}

static ALL: OnHost = OnHost { work: TimelineSet::new(), background: TimelineSet::new() };
/// Work that may never run, such as a queue operation that waits for a signal.
static ONLY_AT_EXIT: TimelineSet = TimelineSet::new();

/// The latest timepoint of every stream and queue that has unfinished work on the host.
pub fn unfinished_on_host() -> Vec<Timepoint> {
    [ALL.work.unfinished(), ALL.background.unfinished()].concat()
}

/// The part of [`unfinished_on_host`] that streams have passed without waiting for it.
pub fn unfinished_in_background() -> Vec<Timepoint> {
    ALL.background.unfinished()
}

/// As [`unfinished_on_host`], with the work that only the exit waits for.
pub fn unfinished_at_exit() -> Vec<Timepoint> {
    [unfinished_on_host(), ONLY_AT_EXIT.unfinished()].concat()
}

/// A new timeline that only the exit waits for.
pub fn add_exit_timeline() -> Arc<Timeline> {
    timeline_in([&ONLY_AT_EXIT])
}

fn timeline_in<const N: usize>(sets: [&TimelineSet; N]) -> Arc<Timeline> {
    let timeline = Timeline::new();
    sets.iter().for_each(|set| set.insert(&timeline));
    timeline
}

/// The streams of one CPU device, or of all devices of one GPU.
pub struct StreamSet {
    pub id: u64,
    on_host: OnHost,
    on_gpu: TimelineSet,
    /// The functions that graphs have left running. The host cannot tell which stream a graph was
    /// replayed on, so every stream waits for them all.
    replays: PerProcess<Arc<Timeline>>,
}

impl StreamSet {
    pub fn new() -> Arc<StreamSet> {
        let (on_host, on_gpu, replays) = Default::default();
        Arc::new(StreamSet { id: unique_id(), on_host, on_gpu, replays })
    }

    pub fn add(self: &Arc<Self>) -> Arc<StreamState> {
        let (work, calls, background) = Default::default();
        let (id, set, on_gpu) = (unique_id(), self.clone(), timeline_in([&self.on_gpu]));
        Arc::new(StreamState { id, set, work, on_gpu, calls, background })
    }

    /// A new timeline of host work, which `Device.synchronize` and the exit wait for.
    pub fn add_timeline(&self) -> Arc<Timeline> {
        timeline_in([&self.on_host.work, &ALL.work])
    }

    fn add_background_timeline(&self) -> Arc<Timeline> {
        timeline_in([&self.on_host.background, &ALL.background])
    }

    fn replays(&self) -> &Arc<Timeline> {
        self.replays.get_or(|| self.add_background_timeline())
    }

    /// The end of the functions that graphs have left running so far.
    pub fn end_of_replays(&self) -> Timepoint {
        self.replays().latest()
    }

    /// The latest timepoint of each stream that has unfinished work on the GPU.
    pub fn unfinished_on_gpu(&self) -> Vec<Timepoint> {
        self.on_gpu.unfinished()
    }

    /// Waits for the host's work on all of them. Returns false at the deadline.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        // The background is read second, since the streams add to it as they pass notifications.
        Ok(wait_for_all(&self.on_host.work.unfinished(), deadline)?
            && wait_for_all(&self.on_host.background.unfinished(), deadline)?)
    }
}

/// A forked child finds its queues empty: what was queued runs in the parent alone.
pub struct StreamState {
    pub id: u64,
    pub set: Arc<StreamSet>,
    work: PerProcess<Arc<Queue>>,
    /// The work that hostline has queued on a GPU's stream. The watcher of events finishes it.
    pub on_gpu: Arc<Timeline>,
    calls: PerProcess<Arc<Timeline>>,
    background: PerProcess<(Arc<Queue>, Mutex<Backlog>)>,
}

/// A count of notifications and of the bytes of their snapshots, since the stream was made.
#[derive(Clone, Copy, Default)]
struct Tally {
    count: u64,
    nbytes: u64,
}

type OnRoom = Box<dyn FnOnce() + Send>;

/// Keeps a stream from running too far ahead of its notifications.
#[derive(Default)]
struct Backlog {
    added: Tally,
    removed: Tally,
    /// Notifications that hold their stream, each with what had been added before it.
    stalled: VecDeque<(Tally, OnRoom)>,
}

impl Tally {
    fn add(&mut self, nbytes: usize) {
        self.count += 1;
        self.nbytes += nbytes as u64;
    }
}

impl Backlog {
    /// Whether the notifications of `added` that have yet to run leave no room for another.
    fn is_filled_by(&self, added: Tally) -> bool {
        added.count >= self.removed.count + MAX_NOTIFICATIONS
            || added.nbytes >= self.removed.nbytes + MAX_SNAPSHOT_BYTES
    }
}

impl StreamState {
    /// The stream's own work, on the CPU device.
    pub fn work(&self) -> &Arc<Queue> {
        self.work.get_or(|| Queue::on(self.set.add_timeline()))
    }

    /// The calls whose functions can outlast their places in the stream. Each takes its ticket when
    /// it is queued, and drops it when its run has ended.
    pub fn calls(&self) -> &Arc<Timeline> {
        self.calls.get_or(Timeline::new)
    }

    /// The functions that the stream has passed without waiting for them. They run in order.
    pub fn background(&self) -> &Arc<Queue> {
        &self.background_and_backlog().0
    }

    fn background_and_backlog(&self) -> &(Arc<Queue>, Mutex<Backlog>) {
        self.background.get_or(|| (Queue::on(self.set.add_background_timeline()), Mutex::default()))
    }

    /// Counts a function that the stream has reached, and does not wait for or no longer waits for.
    /// Take the ticket before the stream is released.
    pub fn background_ticket(&self, is_replay: bool) -> Ticket {
        if is_replay { self.set.replays().issue() } else { self.background().timeline().issue() }
    }

    /// The end of the functions that this stream, or a graph that it may have replayed, has passed.
    pub fn background_timepoints(&self) -> [Timepoint; 2] {
        [self.background().timeline().latest(), self.set.end_of_replays()]
    }

    pub fn is_backlog_full(&self) -> bool {
        let backlog = lock(&self.background_and_backlog().1);
        backlog.is_filled_by(backlog.added)
    }

    /// Counts a notification, and says whether there is room for it. If not, `on_room` runs later.
    pub fn add_to_backlog(&self, nbytes: usize, on_room: impl FnOnce() -> OnRoom) -> bool {
        let mut backlog = lock(&self.background_and_backlog().1);
        let ahead = backlog.added;
        let has_room = !backlog.is_filled_by(ahead);
        if !has_room {
            backlog.stalled.push_back((ahead, on_room()));
        }
        backlog.added.add(nbytes);
        has_room
    }

    /// Makes room after a notification has run.
    pub fn remove_from_backlog(&self, nbytes: usize) {
        let mut admitted = Vec::new();
        let mut backlog = lock(&self.background_and_backlog().1);
        backlog.removed.add(nbytes);
        while backlog.stalled.front().is_some_and(|(ahead, _)| !backlog.is_filled_by(*ahead)) {
            admitted.extend(backlog.stalled.pop_front());
        }
        drop(backlog);
        admitted.into_iter().for_each(|(_, on_room)| on_room());
    }
}
