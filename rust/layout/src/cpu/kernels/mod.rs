//! The loops that move one block, each with the tables that it needs and an estimate of its cost.
//!
//! A kernel is planned for the axes of a block, whose destination strides describe either the
//! thread's scratch memory or the destination itself. The vector kernels may read past a run, though
//! never past the source's end.

mod flush;
mod items;
mod pages;
mod prefetch;
mod shuffle;
mod tiles;
mod tiling;

pub use flush::{Flush, RowEnds};
pub use items::Items;
pub use pages::{PAGE_BYTES, move_pages};
pub use prefetch::{Lines, Prefetch, Prefetcher};
use shuffle::Shuffle;
use tiles::Tiles;
use tiling::Tiling;

use super::plan::Policy;
use super::simd::{LINE, Vector};
use crate::{Array, Axis};

/// The most bytes that a loop moves between two reports to the [`Prefetcher`].
pub const CHUNK: usize = 1024;

/// The source of one block.
#[derive(Clone, Copy, Default)]
pub struct Source {
    pub start: *const u8,
    /// One past the last byte of the whole array.
    pub end: *const u8,
}

impl From<Array<'_>> for Source {
    fn from(array: Array) -> Source {
        Source { start: array.address, end: array.address.wrapping_offset(array.layout.span().end) }
    }
}

impl Source {
    #[inline(always)]
    pub fn at(self, offset: isize) -> Source {
        Source { start: self.start.wrapping_offset(offset), ..self }
    }

    /// Whether `count` bytes at `offset` end within the array.
    #[inline(always)]
    fn holds(self, offset: isize, count: usize) -> bool {
        self.start.wrapping_offset(offset).wrapping_add(count) <= self.end
    }

    /// Reads a line's worth of bytes from `offset`, with zeros past the array's end.
    ///
    /// # Safety
    /// `offset` is not before the array's start.
    #[inline(always)]
    unsafe fn padded_line(self, offset: isize) -> [u8; LINE] {
        let (from, mut line) = (self.start.wrapping_offset(offset), [0; LINE]);
        let count = self.end.addr().saturating_sub(from.addr()).min(LINE);
        if count > 0 {
            // SAFETY: these bytes lie between the array's start and its end.
            unsafe { super::simd::move_short(from, line.as_mut_ptr(), count) };
        }
        line
    }
}

/// Where a kernel writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// The kernel writes scratch memory, in which up to a line of garbage may follow each row.
    Stage,
    /// The kernel writes the destination, and nothing but the block's own bytes.
    Destination,
    /// The kernel writes the destination, and whole lines go past the caches.
    Stream,
}

#[derive(Debug)]
pub enum Kernel {
    Items(Items),
    Shuffle(Box<Shuffle>),
    Tiles(Box<Tiles>),
}

enum Candidate {
    Items,
    Shuffle(Box<Shuffle>),
    Tiles(Box<Tiling>),
}

impl Kernel {
    /// Finds the best kernel for a block. Returns its rough cycles, and a function that makes its
    /// tables.
    pub fn cheapest(
        axes: &[Axis],
        itemsize: usize,
        target: Target,
        policy: Policy,
    ) -> (f32, impl FnOnce() -> Kernel) {
        let mut candidates = vec![(Candidate::Items, Items::cost(axes, itemsize))];
        if let Some((shuffle, cost)) = Shuffle::sketch(axes, itemsize, target, policy.set) {
            candidates.push((Candidate::Shuffle(Box::new(shuffle)), cost));
        }
        for (tiling, cost) in Tiling::all(axes, itemsize, target, policy.set) {
            candidates.push((Candidate::Tiles(Box::new(tiling)), cost));
        }
        candidates.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (chosen, cost) = candidates.swap_remove(policy.choice.unwrap_or(0) % candidates.len());
        (cost, move || match chosen {
            Candidate::Items => Kernel::Items(Items::new(axes, itemsize, false)),
            Candidate::Shuffle(shuffle) => Kernel::Shuffle(Box::new(shuffle.with_tables())),
            Candidate::Tiles(tiling) => {
                Kernel::Tiles(Box::new(Tiles::new(*tiling, policy.set.lanes)))
            }
        })
    }

    /// Whether a block that starts on a cache line is streamed, all of it.
    pub fn streams(&self) -> bool {
        match self {
            Kernel::Items(_) => false,
            Kernel::Shuffle(shuffle) => shuffle.streams,
            Kernel::Tiles(tiles) => tiles.streams,
        }
    }

    /// # Safety
    /// The CPU has `V`, the kernel was planned for it, and both pointers start a block of the
    /// planned shape.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self, source: Source, to: *mut u8, prefetcher: &mut Prefetcher) {
        // SAFETY: the caller's conditions are those of every kernel.
        unsafe {
            match self {
                Kernel::Items(items) => items.run::<V>(source, to, prefetcher),
                Kernel::Shuffle(shuffle) => shuffle.run::<V>(source, to, prefetcher),
                Kernel::Tiles(tiles) => tiles.run::<V>(source, to, prefetcher),
            }
        }
    }
}
