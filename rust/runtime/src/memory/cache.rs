//! The allocator's caching layer, which keeps freed blocks for reuse, up to a limit.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use super::{Block, Place};
use crate::threads::lock;
use crate::threads::process::PerProcess;

const SMALLEST_BLOCK: usize = 256;

/// Rounds a size up to one of four steps for each power of two, which wastes at most a fifth of a
/// large block.
pub(crate) fn size_class(nbytes: usize) -> usize {
    nbytes.max(1).next_multiple_of((nbytes.next_power_of_two() / 8).max(SMALLEST_BLOCK))
}

/// The idle blocks of one allocator. A forked child starts with none.
pub(super) struct Cache {
    limit: usize,
    idle: PerProcess<Mutex<Idle>>,
}

#[derive(Default)]
struct Idle {
    /// The blocks of each place and size, oldest first. Each has its number in the order of
    /// arrival.
    bins: BTreeMap<(Place, usize), VecDeque<(u64, Block)>>,
    nbytes: usize,
    arrivals: u64,
}

impl Cache {
    pub const DEFAULT_LIMIT: usize = 1 << 30;

    pub fn new(limit: usize) -> Cache {
        Cache { limit, idle: PerProcess::new() }
    }

    /// The size to allocate for a request of `nbytes`. A block that is too large to be cached is
    /// not rounded up.
    pub fn capacity_for(&self, nbytes: usize) -> usize {
        if self.keeps(nbytes) { size_class(nbytes) } else { nbytes }
    }

    fn keeps(&self, nbytes: usize) -> bool {
        nbytes <= self.limit && size_class(nbytes) <= self.limit
    }

    pub fn take(&self, place: Place, nbytes: usize) -> Option<Block> {
        let mut idle = lock(self.idle.get());
        let (_, block) = idle.bins.get_mut(&(place, self.capacity_for(nbytes)))?.pop_back()?;
        idle.nbytes -= block.capacity;
        Some(block)
    }

    /// Keeps a block that no work uses any more. The blocks that have been idle longest are freed
    /// to make room for it.
    pub fn put(&self, place: Place, block: Block) {
        if !self.keeps(block.capacity) {
            return;
        }
        // This is declared before the guard, so that its blocks are freed after the lock is
        // released.
        let mut evicted = Vec::new();
        let idle = &mut *lock(self.idle.get());
        idle.nbytes += block.capacity;
        idle.arrivals += 1;
        idle.bins.entry((place, block.capacity)).or_default().push_back((idle.arrivals, block));
        while idle.nbytes > self.limit {
            let filled = idle.bins.values_mut().filter(|bin| !bin.is_empty());
            let oldest = filled.min_by_key(|bin| bin[0].0).and_then(VecDeque::pop_front);
            let (_, block) = oldest.expect("idle bytes lie in blocks");
            idle.nbytes -= block.capacity;
            evicted.push(block);
        }
    }

    pub fn clear(&self) {
        let _idle = std::mem::take(&mut *lock(self.idle.get()));
    }
}
