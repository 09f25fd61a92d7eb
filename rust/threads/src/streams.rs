//! What the host keeps for each stream of any device.
//!
//! A function can outlast its place in the stream. That is so for a notification, for a call with
//! `join=False`, and on a GPU for any function that has answered and not yet returned. So a stream
//! has three timelines, and shares a fourth with the other streams of its GPU.
//!
//! | Timeline | Counts | From when | Who waits for it |
//! |---|---|---|---|
//! | `work`, or `on_gpu` | The steps of a [`Queue`], or the events recorded on a GPU | They are queued | Every wait |
//! | `calls` | The calls whose functions can outlast their places, and the signals that such a function can still fail | They are queued | `synchronize`, and queue operations |
//! | `background` | The functions of those calls | The stream passes them | The exit. A signal only watches it, for late failures |
//! | `replays` | The notifications and unjoined calls of a GPU's graphs | A replay reaches them | All who wait for `calls` or `background` |
//!
//! `synchronize` reads `calls` before it waits for anything. By the time that it sees the stream's
//! work end, the stream may have reached later functions, and one of those may be waiting for its
//! caller. Only `replays` must be read afterwards, because the host does not see a graph's launch.
//! So a wait can include the functions of a graph that was launched after the wait began.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use crate::process::PerProcess;
use crate::queue::Queue;
use crate::timeline::{Ticket, Timeline, TimelineSet, Timepoint};
use crate::{lock, unique_id};

/// With this many notifications or bytes of snapshots waiting, the stream waits for room.
const MAX_NOTIFICATIONS: u64 = 65_536;
const MAX_SNAPSHOT_BYTES: u64 = 256 << 20;

/// The work of CPU streams, and the queue operations whose waits are over.
static WORK: TimelineSet = TimelineSet::new();
/// The functions that streams have passed without waiting for them.
static BACKGROUND: TimelineSet = TimelineSet::new();
/// Work that may never run, such as a queue operation that waits for a signal.
static ONLY_AT_EXIT: TimelineSet = TimelineSet::new();

/// The latest timepoint of every stream and queue that has unfinished work on the host.
pub fn unfinished_on_host() -> Vec<Timepoint> {
    [WORK.unfinished(), BACKGROUND.unfinished()].concat()
}

/// The part of [`unfinished_on_host`] that streams have passed without waiting for it.
pub fn unfinished_in_background() -> Vec<Timepoint> {
    BACKGROUND.unfinished()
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
    /// The timelines of the host's work, and each stream's `calls`.
    work_and_calls: TimelineSet,
    on_gpu: TimelineSet,
    /// The functions that graphs have left running. The host cannot tell which stream a graph was
    /// replayed on, so every stream waits for them all.
    replays: PerProcess<Arc<Timeline>>,
}

impl StreamSet {
    pub fn new() -> Arc<StreamSet> {
        let (work_and_calls, on_gpu, replays) = Default::default();
        Arc::new(StreamSet { id: unique_id(), work_and_calls, on_gpu, replays })
    }

    pub fn add(self: &Arc<Self>) -> Arc<StreamState> {
        let (work, calls, background) = Default::default();
        let (id, set, on_gpu) = (unique_id(), self.clone(), timeline_in([&self.on_gpu]));
        Arc::new(StreamState { id, set, work, on_gpu, calls, background })
    }

    /// A new timeline of host work, which `Device.synchronize` and the exit wait for.
    pub fn add_timeline(&self) -> Arc<Timeline> {
        timeline_in([&self.work_and_calls, &WORK])
    }

    fn replays(&self) -> &Arc<Timeline> {
        self.replays.get_or(|| timeline_in([&BACKGROUND]))
    }

    /// The end of the functions that graphs have left running so far.
    pub fn end_of_replays(&self) -> Timepoint {
        self.replays().latest()
    }

    /// The latest timepoint of each stream that has unfinished work on the GPU.
    pub fn unfinished_on_gpu(&self) -> Vec<Timepoint> {
        self.on_gpu.unfinished()
    }

    /// The ends of the host's work and of the calls that are queued so far, outside graphs.
    pub fn unfinished_work_and_calls(&self) -> Vec<Timepoint> {
        self.work_and_calls.unfinished()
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

/// A ticket on a stream's `calls` timeline, for a call, a join or a signal. It is finished once every
/// clone is dropped. The work gets its clone before it is queued, and so before the ticket is issued.
#[derive(Clone, Default)]
pub struct CallTicket(Arc<OnceLock<Ticket>>);

impl CallTicket {
    /// Call it once the call has its place in the stream. Any sooner, and another thread's wait
    /// could count a call that then lands behind that wait, and behind work that needs it to end.
    pub fn issue(self, stream: &StreamState) {
        _ = self.0.set(stream.calls().issue());
    }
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

    fn calls(&self) -> &Arc<Timeline> {
        self.calls.get_or(|| timeline_in([&self.set.work_and_calls]))
    }

    /// The timepoint at which every [`CallTicket`] issued so far on this stream is finished.
    pub fn end_of_calls(&self) -> Timepoint {
        self.calls().latest()
    }

    /// The functions that the stream has passed without waiting for them. They run in order.
    pub fn background(&self) -> &Arc<Queue> {
        &self.background_and_backlog().0
    }

    fn background_and_backlog(&self) -> &(Arc<Queue>, Mutex<Backlog>) {
        self.background.get_or(|| (Queue::on(timeline_in([&BACKGROUND])), Mutex::default()))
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
