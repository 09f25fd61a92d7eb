//! The host's side of the board and of a mailbox. It starts no thread and calls no driver, so the
//! model checker can drive it.

use std::collections::{HashMap, VecDeque};
use std::sync::PoisonError;

use crate::threads::sync::{AtomicU64, Condvar, MutexGuard, Ordering};

/// From its top, a slot holds the call's key (32 bits), the low 16 bits of the run's number, the kind
/// of ring (1 bit), and a *stamp*: this many low bits of the serial plus one. The stamp tells a new
/// ring from what the slot held before.
const STAMP_BITS: u32 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ring {
    /// A stream has reached the call, with these low bits of the run's number.
    Arrived(u16),
    /// A stream has reached the join, and found no answer.
    Joining,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    SnapshotTaken,
    Succeeded,
    Failed,
    NeverJoined,
}

/// Writes the reply to run `index`. Replies only rise, so a late one to an earlier run is ignored.
pub fn reply(mailbox: &AtomicU64, index: u64, status: Status) {
    mailbox.fetch_max((index + 1) << 2 | status as u64, Ordering::Release);
}

/// A circular queue of rings. A ring's serial number picks its slot. The host reads the slots in
/// that order, and writes in `taken` how many it has read.
#[derive(Clone, Copy)]
pub struct Board<'a> {
    pub slots: &'a [AtomicU64],
    pub taken: &'a AtomicU64,
}

impl Board<'_> {
    fn read(self, serial: u64) -> Option<(u32, Ring)> {
        let word = self.slots[serial as usize % self.slots.len()].load(Ordering::Acquire);
        let ring = if word >> STAMP_BITS & 1 == 0 {
            Ring::Arrived((word >> 16) as u16)
        } else {
            Ring::Joining
        };
        (word ^ (serial + 1)).is_multiple_of(1 << STAMP_BITS).then_some(((word >> 32) as u32, ring))
    }

    pub fn taken(self) -> u64 {
        self.taken.load(Ordering::Acquire)
    }

    pub fn is_rung(self) -> bool {
        self.read(self.taken()).is_some()
    }

    /// Returns the value that `taken` must reach to cover all rings so far. A later serial can be
    /// written before an earlier one, so this looks past gaps.
    pub fn horizon(self) -> u64 {
        let taken = self.taken();
        let newest = (taken..taken + self.slots.len() as u64).rfind(|at| self.read(*at).is_some());
        // A slot that was reused during the scan has been taken, which the second load sees.
        newest.map_or(0, |serial| serial + 1).max(self.taken())
    }
}

/// The calls that can ring, by key. Keep it under a lock, so that the board has one reader at a time.
pub struct Directory<Entry> {
    entries: HashMap<u32, Entry>,
    next_key: u32,
    /// Keys that ring no more, each with the horizon that covers its last ring.
    leaving: VecDeque<(u32, u64)>,
    has_sleeper: bool,
}

impl<Entry> Directory<Entry> {
    pub fn new() -> Self {
        Directory {
            entries: HashMap::new(),
            next_key: 0,
            leaving: VecDeque::new(),
            has_sleeper: false,
        }
    }

    /// Adds a call and returns its key. Do so before any kernel that rings with the key is queued.
    pub fn add(&mut self, entry: Entry, has_entries: &Condvar) -> u32 {
        if std::mem::take(&mut self.has_sleeper) {
            has_entries.notify_one();
        }
        self.next_key = self.next_key.wrapping_add(1);
        while self.entries.contains_key(&self.next_key) {
            self.next_key = self.next_key.wrapping_add(1);
        }
        self.entries.insert(self.next_key, entry);
        self.next_key
    }

    /// Sleeps while the directory is empty. `within` finds the directory in what `guard` locks.
    pub fn park<'a, T>(
        mut guard: MutexGuard<'a, T>,
        within: fn(&mut T) -> &mut Self,
        has_entries: &Condvar,
    ) -> MutexGuard<'a, T> {
        while within(&mut guard).is_empty() {
            within(&mut guard).has_sleeper = true;
            guard = has_entries.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        guard
    }

    /// Marks a call for removal, once every kernel with its key has ended. Its entry stays until
    /// the host has taken its rings.
    pub fn retire(&mut self, board: Board, key: u32) {
        self.leaving.push_back((key, board.horizon()));
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&mut self, key: u32) -> Option<&mut Entry> {
        self.entries.get_mut(&key)
    }

    pub fn entries(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.entries.values_mut()
    }

    /// Hands over the rings in order, and frees each slot only once its ring has been acted on.
    pub fn take_rings(&mut self, board: Board, mut act: impl FnMut(&mut Entry, Ring)) {
        let first = board.taken();
        for serial in first..first + board.slots.len() as u64 {
            let Some((key, ring)) = board.read(serial) else { return };
            if let Some(entry) = self.entries.get_mut(&key) {
                act(entry, ring);
            }
            board.taken.store(serial + 1, Ordering::Release);
        }
    }

    /// Removes one retired entry whose rings have all been taken.
    pub fn remove_retired(&mut self, board: Board) -> Option<Entry> {
        let (key, _) = self.leaving.pop_front_if(|(_, horizon)| *horizon <= board.taken())?;
        self.entries.remove(&key)
    }
}
