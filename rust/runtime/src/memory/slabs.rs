//! A pool of temporary blocks, cut from memory that is slow to obtain and to release.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::size_class;
use crate::threads::lock;

/// Smaller pieces are cut from slabs of about this size.
const SLAB_BYTES: usize = 1 << 18;
const DEFAULT_LIMIT: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Class {
    pub nbytes: usize,
    pub pinned: bool,
}

impl Class {
    pub fn of(nbytes: usize, pinned: bool) -> Class {
        Class { nbytes: size_class(nbytes), pinned }
    }
}

pub(crate) struct Piece<Slab> {
    pub slab: Arc<Slab>,
    pub offset: usize,
    class: Class,
}

impl<Slab> Clone for Piece<Slab> {
    fn clone(&self) -> Self {
        Piece { slab: self.slab.clone(), ..*self }
    }
}

pub(crate) struct Slabs<Slab> {
    idle: Mutex<Idle<Slab>>,
    /// The most bytes that idle pieces may take. To stay within it, pieces of other sizes are
    /// dropped.
    limit: usize,
}

struct Idle<Slab> {
    pieces: HashMap<Class, Vec<Piece<Slab>>>,
    nbytes: usize,
}

impl<Slab> Default for Slabs<Slab> {
    fn default() -> Self {
        Slabs::keeping(DEFAULT_LIMIT)
    }
}

impl<Slab> Slabs<Slab> {
    pub fn keeping(limit: usize) -> Self {
        Slabs { idle: Mutex::new(Idle { pieces: HashMap::new(), nbytes: 0 }), limit }
    }

    /// Returns an idle piece. If there is none, it calls `obtain` with the size of a new slab, and
    /// cuts that into pieces.
    pub fn take(
        &self,
        class: Class,
        obtain: impl FnOnce(usize) -> Result<Slab>,
    ) -> Result<Piece<Slab>> {
        let mut idle = lock(&self.idle);
        if let Some(piece) = idle.pieces.get_mut(&class).and_then(Vec::pop) {
            idle.nbytes -= class.nbytes;
            return Ok(piece);
        }
        drop(idle);
        let count = (SLAB_BYTES / class.nbytes).max(1);
        let slab = Arc::new(obtain(count * class.nbytes)?);
        let piece = |at| Piece { slab: slab.clone(), offset: at * class.nbytes, class };
        (1..count).for_each(|at| self.put(piece(at)));
        Ok(piece(0))
    }

    pub fn has_idle(&self, class: Class) -> bool {
        lock(&self.idle).pieces.get(&class).is_some_and(|pieces| !pieces.is_empty())
    }

    pub fn put(&self, piece: Piece<Slab>) {
        let (class, Idle { pieces, nbytes }) = (piece.class, &mut *lock(&self.idle));
        // Sizes that are no longer used must not keep out the ones that are.
        for (other, idle) in
            pieces.iter_mut().filter(|it| *it.0 != class && class.nbytes <= self.limit)
        {
            while *nbytes + class.nbytes > self.limit && idle.pop().is_some() {
                *nbytes -= other.nbytes;
            }
        }
        if *nbytes + class.nbytes <= self.limit {
            *nbytes += class.nbytes;
            pieces.entry(class).or_default().push(piece);
        }
    }

    pub fn clear(&self) {
        *lock(&self.idle) = Idle { pieces: HashMap::new(), nbytes: 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn take(pool: &Slabs<usize>, nbytes: usize) -> Piece<usize> {
        pool.take(Class::of(nbytes, true), Ok).unwrap()
    }

    #[test]
    fn small_pieces_share_a_slab_and_do_not_overlap() {
        let pool = Slabs::default();
        let pieces: Vec<_> = (0..SLAB_BYTES / 1024).map(|_| take(&pool, 1000)).collect();
        let mut offsets: Vec<_> = pieces.iter().map(|piece| piece.offset).collect();
        offsets.sort_unstable();
        assert!(offsets.into_iter().eq((0..SLAB_BYTES).step_by(1024)));
        assert_eq!(Arc::strong_count(&pieces[0].slab), pieces.len());
    }

    #[test]
    fn only_as_much_is_evicted_as_makes_room() {
        let pool = Slabs::keeping(4 * MIB);
        let pieces = [MIB, MIB, MIB, 2 * MIB, 8 * MIB].map(|nbytes| take(&pool, nbytes));
        let slabs = pieces.each_ref().map(|piece| Arc::downgrade(&piece.slab));
        pieces.into_iter().for_each(|piece| pool.put(piece));
        assert_eq!(slabs.each_ref().map(|slab| slab.strong_count()), [1, 1, 0, 1, 0]);
        assert!(Arc::as_ptr(&take(&pool, 2 * MIB).slab) == slabs[3].as_ptr());
    }
}
