//! What the host keeps for each stream of any device: an identity, and queues of work for workers.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::process::PerProcess;
use super::queue::{Queue, QueueSet};
use super::wait::{Deadline, Notifier};
use super::{callback, lock, unique_id};

/// With this many notifications or bytes of snapshots waiting, the stream waits for room.
const MAX_NOTIFICATIONS: u64 = 65_536;
const MAX_SNAPSHOT_BYTES: u64 = 256 << 20;

/// The streams of one CPU device, or of all devices of one GPU.
pub struct StreamSet {
    pub id: u64,
    work: QueueSet,
    background: QueueSet,
    /// For each background queue that a replay has added to, how far it must run to be past that.
    replayed: PerProcess<Mutex<HashMap<u64, Position>>>,
    cleanups: PerProcess<Cleanups>,
}

/// A queue, and a count of its steps.
type Position = (Arc<Queue>, u64);

#[derive(Default)]
struct Cleanups {
    /// The numbers of those that have not ended, in order.
    open: Mutex<Vec<u64>>,
    begun: AtomicU64,
    ended_up_to: AtomicU64,
    ended: Notifier,
}

/// Held by a thread that is still letting go of what finished work has used.
pub(crate) struct Cleanup(Arc<StreamSet>, u64);

impl Drop for Cleanup {
    fn drop(&mut self) {
        let Cleanups { open, begun, ended_up_to, ended } = self.0.cleanups.get();
        let mut open = lock(open);
        open.retain(|number| *number != self.1);
        ended_up_to.store(open.first().map_or(begun.load(Acquire), |oldest| oldest - 1), Release);
        drop(open);
        ended.notify();
    }
}

impl StreamSet {
    pub(crate) fn new() -> Arc<StreamSet> {
        let (work, background, replayed, cleanups) = Default::default();
        Arc::new(StreamSet { id: unique_id(), work, background, replayed, cleanups })
    }

    /// Call it before the work shows as finished.
    pub(crate) fn begin_cleanup(self: &Arc<Self>) -> Cleanup {
        let Cleanups { open, begun, .. } = self.cleanups.get();
        let mut open = lock(open);
        let number = begun.fetch_add(1, Release) + 1;
        open.push(number);
        Cleanup(self.clone(), number)
    }

    /// Waits until the work that has finished holds nothing. Returns false at the deadline.
    pub(crate) fn wait_for_cleanups(&self, deadline: Deadline) -> Result<bool> {
        let Cleanups { begun, ended_up_to, ended, .. } = self.cleanups.get();
        let begun = begun.load(Acquire);
        let have_ended = || ended_up_to.load(Acquire) >= begun;
        // The callback's own may be among them.
        Ok(callback::in_callback() || ended.wait(deadline, have_ended)?)
    }

    /// Waits for the functions that graphs have left running. The host cannot tell which stream a
    /// graph was replayed on, so every stream waits for them all.
    pub(crate) fn wait_for_replays(&self, deadline: Deadline) -> Result<bool> {
        self.pending_replays()
            .iter()
            .try_fold(true, |done, (queue, steps)| Ok(done && queue.wait_for(*steps, deadline)?))
    }

    /// The queues that have such functions, each with how far it must run to be past them.
    pub(crate) fn pending_replays(&self) -> Vec<(Arc<Queue>, u64)> {
        let mut replayed = lock(self.replayed.get());
        replayed.retain(|_, (queue, steps)| !queue.has_finished(*steps));
        replayed.values().cloned().collect()
    }

    pub(crate) fn add(self: &Arc<Self>) -> Arc<StreamState> {
        let (work, background) = Default::default();
        Arc::new(StreamState { id: unique_id(), set: self.clone(), work, background })
    }

    /// Waits for the host's work on all of them. Returns false at the deadline.
    pub(crate) fn wait(&self, deadline: Deadline) -> Result<bool> {
        Ok(self.work.wait(deadline)?
            && self.background.wait(deadline)?
            && self.wait_for_cleanups(deadline)?)
    }
}

/// A forked child finds its queues empty: what was queued runs in the parent alone.
pub struct StreamState {
    pub id: u64,
    pub set: Arc<StreamSet>,
    work: PerProcess<Arc<Queue>>,
    background: PerProcess<(Arc<Queue>, Mutex<Backlog>)>,
}

/// Notifications since the stream was made.
#[derive(Clone, Copy, Default)]
struct Tally {
    count: u64,
    nbytes: u64,
}

type OnRoom = Box<dyn FnOnce() + Send>;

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
    /// Whether what is left of `added` fills it.
    fn is_filled_by(&self, added: Tally) -> bool {
        added.count >= self.removed.count + MAX_NOTIFICATIONS
            || added.nbytes >= self.removed.nbytes + MAX_SNAPSHOT_BYTES
    }
}

impl StreamState {
    /// The stream's own work, on the CPU device.
    pub fn work(&self) -> &Arc<Queue> {
        self.work.get_or(|| self.set.work.add())
    }

    /// The functions that the stream has passed without waiting for them. They run in order.
    pub fn background(&self) -> &Arc<Queue> {
        &self.background_and_backlog().0
    }

    fn background_and_backlog(&self) -> &(Arc<Queue>, Mutex<Backlog>) {
        self.background.get_or(|| (self.set.background.add(), Mutex::default()))
    }

    /// After a graph that was captured on this stream has added to its background.
    pub(crate) fn note_replay(&self) {
        let queue = self.background();
        lock(self.set.replayed.get()).insert(self.id, (queue.clone(), queue.queued()));
    }

    pub(crate) fn is_backlog_full(&self) -> bool {
        let backlog = lock(&self.background_and_backlog().1);
        backlog.is_filled_by(backlog.added)
    }

    /// Counts a notification, and says whether there is room for it. If not, `on_room` runs later.
    pub(crate) fn add_to_backlog(&self, nbytes: usize, on_room: impl FnOnce() -> OnRoom) -> bool {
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
    pub(crate) fn remove_from_backlog(&self, nbytes: usize) {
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
