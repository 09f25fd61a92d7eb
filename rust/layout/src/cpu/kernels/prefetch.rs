//! Which lines of the source to ask for, and when. The hardware cannot guess them: a block is many
//! short runs.

use std::mem;

use super::CHUNK;
use crate::cpu::blocks::{copy_offsets, source_order};
use crate::cpu::simd::{LINE, Vector};
use crate::{Axes, Axis};

/// How many lines the prefetches run ahead of the kernel.
const LEAD: usize = 384;
/// Memory answers faster when a few runs take turns.
const RUNS_AT_ONCE: usize = 4;
const PACE_BYTES: usize = 4096;

/// Lines of one block, as offsets from its source.
#[derive(Clone, Copy, Default)]
pub struct Lines<'a> {
    pub source: *const u8,
    pub offsets: &'a [isize],
}

#[derive(Debug)]
pub struct Prefetch {
    /// This list has an offset in every line that a block reads, whatever its alignment, run by
    /// run.
    all: Vec<isize>,
    /// This list leaves out each run's first line, for a block that goes on from the one before.
    onward: Vec<isize>,
    /// The lead over the kernel is so many whole blocks, and `fraction` 256ths of another.
    pub blocks: usize,
    fraction: usize,
    /// Lines to ask for in every `PACE_BYTES` that are moved.
    pace: usize,
}

impl Prefetch {
    /// Plans the prefetches for a block with these axes, whose source has items of `itemsize`.
    /// They are spread evenly over `progress`, the bytes that the work on one block will report.
    pub fn new(axes: &[Axis], itemsize: usize, progress: usize) -> Prefetch {
        let (mut start, mut run, mut apart) = (0, itemsize, Axes::new());
        for axis in source_order(axes).into_iter().map(|index| axes[index]) {
            if axis.src.unsigned_abs() < run + LINE {
                start += (axis.extent as isize - 1) * axis.src.min(0);
                run += (axis.extent - 1) * axis.src.unsigned_abs();
            } else {
                apart.push(axis);
            }
        }
        apart.sort_unstable_by_key(|axis| axis.dst);
        let (mut all, mut onward) = (Vec::new(), Vec::new());
        for group in copy_offsets(&apart).chunks(RUNS_AT_ONCE) {
            let at = |byte: usize| group.iter().map(move |first| first.0 + start + byte as isize);
            all.extend(at(0));
            for byte in ((run - 1) % LINE..run).step_by(LINE) {
                all.extend(at(byte));
                onward.extend(at(byte));
            }
        }
        let lead = LEAD * 256 / onward.len();
        let pace = (onward.len() * PACE_BYTES).div_ceil(progress);
        Prefetch { all, onward, blocks: lead / 256, fraction: lead % 256, pace }
    }

    /// Gives a block's lines in two parts. The prefetches are between the two whenever the kernel
    /// starts a block.
    #[inline(always)]
    pub fn lines(&self, source: *const u8, goes_on: bool) -> [Lines<'_>; 2] {
        let offsets = if goes_on { &self.onward } else { &self.all };
        let (early, late) = offsets.split_at(offsets.len() * self.fraction / 256);
        [early, late].map(|offsets| Lines { source, offsets })
    }
}

/// Asks for lines in step with a kernel's progress, so that reading overlaps the work.
#[derive(Default)]
pub struct Prefetcher<'a> {
    /// Lines of coming blocks that have not been asked for, in order.
    pub coming: [Lines<'a>; 2],
    pace: usize,
    /// Bytes that the kernel has moved since lines were last asked for.
    progress: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    pub fn new(prefetch: Option<&Prefetch>) -> Prefetcher<'a> {
        Prefetcher { pace: prefetch.map_or(0, |it| it.pace), ..Prefetcher::default() }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.pace == 0
    }

    /// # Safety
    /// The CPU has `V`.
    #[inline(always)]
    pub unsafe fn advance<V: Vector>(&mut self, moved: usize) {
        if self.is_idle() {
            return;
        }
        self.progress += moved;
        if self.progress >= CHUNK {
            let count = (mem::take(&mut self.progress) * self.pace).div_ceil(PACE_BYTES);
            // SAFETY: the caller's condition.
            unsafe { self.issue::<V>(count) }
        }
    }

    /// # Safety
    /// The CPU has `V`.
    #[inline(always)]
    pub unsafe fn drain<V: Vector>(&mut self) {
        for _ in 0..self.coming.len() {
            // SAFETY: the caller's condition.
            unsafe { self.issue::<V>(usize::MAX) }
        }
    }

    #[inline(always)]
    unsafe fn issue<V: Vector>(&mut self, count: usize) {
        let lines = &mut self.coming[usize::from(self.coming[0].offsets.is_empty())];
        let (now, later) = lines.offsets.split_at(count.min(lines.offsets.len()));
        for &offset in now {
            // SAFETY: the CPU has `V`, and a prefetch takes any address.
            unsafe { V::prefetch(lines.source.wrapping_offset(offset)) };
        }
        lines.offsets = later;
    }
}
