//! Which lines of the source to ask for, and when. The hardware cannot guess them: a block is many
//! short runs.

use super::CHUNK;
use crate::cpu::blocks::{copy_offsets, count, source_order};
use crate::cpu::simd::LINE;
use crate::{Axes, Axis};

/// How many lines the prefetches run ahead of the kernel.
const LEAD: usize = 256;
/// Memory answers faster when a few runs take turns.
const RUNS_AT_ONCE: usize = 4;

/// Lines of one block, as offsets from its source.
#[derive(Clone, Copy, Default)]
pub struct Lines<'a> {
    pub source: *const u8,
    pub offsets: &'a [isize],
}

#[derive(Debug)]
pub struct Prefetch {
    /// An offset in every line that a block reads, whatever its alignment, run by run.
    all: Vec<isize>,
    /// The same without each run's first line, for a block that goes on from the one before.
    onward: Vec<isize>,
    /// The lead over the kernel is so many whole blocks, and `fraction` 256ths of another.
    pub blocks: usize,
    fraction: usize,
    /// Lines to ask for in each chunk.
    pub pace: usize,
}

impl Prefetch {
    /// The sizes are of an item in the source and in the destination, whose bytes set the pace.
    pub fn new(axes: &[Axis], [itemsize, dst_size]: [usize; 2]) -> Prefetch {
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
        let pace = (onward.len() * CHUNK).div_ceil(count(axes) * dst_size);
        Prefetch { all, onward, blocks: lead / 256, fraction: lead % 256, pace }
    }

    /// A block's lines, cut where the lead stands when the kernel starts a block.
    #[inline(always)]
    pub fn lines(&self, source: *const u8, goes_on: bool) -> [Lines<'_>; 2] {
        let offsets = if goes_on { &self.onward } else { &self.all };
        let (early, late) = offsets.split_at(offsets.len() * self.fraction / 256);
        [early, late].map(|offsets| Lines { source, offsets })
    }
}
