//! Chooses the blocks and the kernel for a copy.

use smallvec::{SmallVec, smallvec};

use super::Settings;
use super::blocks::{Blocks, PANEL_ROWS, copy_offsets, destination_run, source_order};
use super::convert::{BlockConverter, STAGES};
use super::extents::BlockGoal;
use super::kernels::{Flush, Items, Kernel, Prefetch, Target};
use super::simd::{InstructionSet, LANE, LINE};
use crate::{Axis, Layout, Mapping, Offsets};

/// Scratch memory that each thread has.
pub const SCRATCH_BYTES: usize = (1 + STAGES) * STAGED_BYTES + PANEL_ROWS * LINE;
/// It has one such part for a block, those of a conversion, and then a panel's
/// unfinished lines. The odd lines keep the parts out of each other's cache sets.
pub const STAGED_BYTES: usize = (96 << 10) + 33 * LINE;
// A staged row takes more than a line, so no block that fits has more rows than a panel may.
const _: () = assert!(STAGED_BYTES / LINE <= PANEL_ROWS);

/// From here on, a destination would not stay in the shared cache, so it is written past it.
const STREAMED_BYTES: usize = 8 << 20;
/// Runs that are contiguous on both sides go straight to the destination from this length on.
const LONG_RUN: usize = 4096;
/// With longer runs than this, the hardware prefetches better alone.
const PREFETCHED_RUN: usize = 256 << 10;
/// Shorter runs of the destination have too few whole lines to stream.
const STREAMED_RUN: usize = 256;
/// A block may come out twice as large as it was meant to be, and a conversion's must fit a stage.
const CONVERTED_BLOCK: usize = STAGED_BYTES / 3;

/// A staged block shares the first-level cache with its source. That can have short runs, as the
/// next block goes on with them, while each row of the destination has a line to carry.
const STAGED: BlockGoal = BlockGoal {
    smallest: 8 << 10,
    largest: usize::MAX,
    source_run: LINE,
    destination_run: 8 * LINE,
};
/// With AVX2, this is faster for most shapes.
const LONGER_RUNS: BlockGoal = BlockGoal { largest: 16 << 10, source_run: 4 * LINE, ..STAGED };
/// A conversion has more work between blocks.
const CONVERTED: BlockGoal = BlockGoal { smallest: 16 << 10, ..STAGED };
/// Without a stage, it pays to read few rows of memory at once.
const STREAMED: BlockGoal = BlockGoal { source_run: 4 * LINE, destination_run: 2 * LINE, ..STAGED };
/// In the caches, what counts is the work between blocks and at their ragged edges.
const CACHED: BlockGoal = BlockGoal { smallest: 16 << 10, destination_run: 4 * LINE, ..STREAMED };

/// What a plan is made for. The tests set it to reach every path with small arrays.
#[derive(Clone, Copy)]
pub struct Policy {
    pub set: &'static InstructionSet,
    pub block_bytes: usize,
    /// Whether the destination is too large to be worth keeping in the caches.
    pub streams: bool,
    /// How far into a cache line each array's first element lies.
    pub misalignment: [usize; 2],
    /// Picks a kernel by number, in place of the cheapest.
    pub choice: Option<usize>,
}

impl Policy {
    /// For a job that writes `nbytes` in all.
    pub fn new(set: &'static InstructionSet, nbytes: usize) -> Policy {
        Policy {
            set,
            block_bytes: 32 << 10,
            streams: nbytes >= STREAMED_BYTES,
            misalignment: [0; 2],
            choice: None,
        }
    }

    /// Tells apart the policies of a process, for the cache. A test's own choices have none.
    pub fn key(&self) -> Option<u64> {
        let bytes = [self.streams.into(), self.set.lanes].into_iter().chain(self.misalignment);
        self.choice
            .is_none()
            .then(|| bytes.fold(self.block_bytes, |key, byte| key << 7 | byte) as u64)
    }
}

/// One slice of a pair. The layouts have equal shapes, and are not empty.
pub struct Problem<'a> {
    pub from: &'a Layout,
    pub to: &'a Layout,
    /// The strides of scale and bias, where they are arrays.
    pub factors: [Option<&'a [isize]>; 2],
    /// Bytes in the arithmetic's type, if this is a conversion.
    pub factor_size: Option<usize>,
}

impl Problem<'_> {
    /// What a plan depends on besides the two layouts.
    #[inline]
    pub fn key(&self, policy: u64) -> SmallVec<[u64; 16]> {
        let mut key = smallvec![policy];
        if let Some(size) = self.factor_size {
            key.push(size as u64);
            for strides in self.factors {
                key.push(strides.is_some().into());
                key.extend(strides.into_iter().flatten().map(|&stride| stride as u64));
            }
        }
        key
    }
}

/// What is done with each block.
#[derive(Debug)]
pub enum BlockWork {
    Move(Kernel),
    Convert(Box<BlockConverter>),
}

/// How the CPU copies between two layouts. [`super::copy_pairs`] makes and caches these by itself.
#[derive(Debug)]
pub struct Plan {
    pub(super) set: &'static InstructionSet,
    /// From each array's first element to the first block.
    pub(super) origin: Offsets,
    pub(super) blocks: Blocks,
    pub(super) panels: usize,
    pub(super) work: BlockWork,
    /// `None` where the work writes the destination itself.
    pub(super) flush: Option<Flush>,
    pub(super) prefetch: Option<Prefetch>,
    pub(super) streams: bool,
}

impl Plan {
    /// The layouts have equal shapes and item sizes, and are not empty. `misalignment` is how far
    /// into a cache line each array's first element lies; a wrong one only costs speed.
    pub fn new(from: &Layout, to: &Layout, settings: &Settings, misalignment: [usize; 2]) -> Plan {
        let policy = Policy { misalignment, ..Policy::new(settings.set, to.nbytes()) };
        Plan::with_policy(&Problem { from, to, factors: [None; 2], factor_size: None }, policy)
    }

    pub(super) fn with_policy(problem: &Problem, policy: Policy) -> Plan {
        let mut mapping = Mapping::with_factors(problem.from, problem.to, problem.factors);
        let (arrays, mut budget) = (problem.factors.map(|it| it.is_some()), policy.block_bytes);
        match problem.factor_size {
            Some(_) => budget = budget.min(CONVERTED_BLOCK),
            None => mapping = mapping.with_runs_as_items(),
        }
        let widest = problem.factor_size.map(|size| {
            mapping.itemsize.max(mapping.src_itemsize).max(if arrays == [false; 2] {
                0
            } else {
                size
            })
        });
        let offsets = [mapping.src_offset, mapping.dst_offset];
        let misalignment =
            [0, 1].map(|side| policy.misalignment[side].wrapping_add_signed(offsets[side]) % LINE);
        let has_long_runs = mapping.itemsize >= LONG_RUN.min(budget + 1);
        let streams =
            policy.streams && destination_run(&mapping.axes, mapping.itemsize).1 >= STREAMED_RUN;
        let is_in_order = source_order(&mapping.axes).is_sorted();
        let cut = |goal| Blocks::new(&mapping, widest, goal, budget, misalignment);

        let (blocks, work, flush) = if let Some(size) = problem.factor_size {
            let (blocks, sizes) = (cut(CONVERTED), [mapping.src_itemsize, size, mapping.itemsize]);
            let (converter, flush) =
                BlockConverter::new(&blocks.axes, sizes, arrays, streams, policy);
            (blocks, BlockWork::Convert(Box::new(converter)), flush)
        } else if has_long_runs {
            let blocks = cut(STREAMED);
            let items = Items::new(&blocks.axes, blocks.itemsize, streams);
            (blocks, BlockWork::Move(Kernel::Items(items)), None)
        } else if streams
            && let Some((blocks, kernel)) = streaming(cut(STREAMED), policy, misalignment[1])
        {
            (blocks, BlockWork::Move(kernel), None)
        } else {
            let blocks = cut(match streams {
                true if policy.set.lanes == 2 && wants_longer_runs(&mapping) => LONGER_RUNS,
                true => STAGED,
                false => CACHED,
            });
            let (kernel, flush) = choose_kernel(&blocks, streams, policy);
            (blocks, BlockWork::Move(kernel), flush)
        };
        let src_size = if widest.is_some() { mapping.src_itemsize } else { blocks.itemsize };
        // Within the caches, prefetching costs more than it saves.
        let prefetches = match streams {
            true => mapping.itemsize <= PREFETCHED_RUN,
            false => policy.streams && !is_in_order,
        };
        let prefetch = prefetches.then(|| Prefetch::new(&blocks.axes, [src_size, blocks.itemsize]));
        Plan {
            set: policy.set,
            origin: mapping.origin(),
            panels: blocks.panels(),
            work,
            flush,
            streams,
            prefetch,
            blocks,
        }
    }

    pub(super) fn needs_scratch(&self) -> bool {
        self.flush.is_some() || matches!(self.work, BlockWork::Convert(_))
    }
}

/// Not where small items would leave a block too few rows, nor where long rows lie whole pages
/// apart, and so compete for the same sets of the caches.
fn wants_longer_runs(Mapping { axes, itemsize, .. }: &Mapping) -> bool {
    const PAGE: usize = 4096;
    let is_long = |axis: &Axis| axis.src == *itemsize as isize && axis.extent * itemsize >= PAGE;
    let are_aliased = axes.first().is_some_and(|rows| rows.src % PAGE as isize == 0);
    *itemsize >= 4 && !(are_aliased && axes.iter().any(is_long))
}

/// A kernel that streams straight from its registers, where the blocks are whole lines.
fn streaming(blocks: Blocks, policy: Policy, misalignment: usize) -> Option<(Blocks, Kernel)> {
    if !blocks.are_aligned(misalignment) {
        return None;
    }
    let kernel = Kernel::cheapest(&blocks.axes, blocks.itemsize, Target::Stream, policy).1();
    kernel.streams().then_some((blocks, kernel))
}

/// Whether a block's rows crowd one set of the first-level cache, as they do a power of two apart.
/// A line that takes several stores would then be fetched again for each.
fn rows_evict_each_other(axes: &[Axis], itemsize: usize, set: &InstructionSet) -> bool {
    const WAYS: usize = 8;
    let in_row = destination_run(axes, itemsize).0;
    if (set.lanes * LANE).max(itemsize) >= LINE || in_row == 0 {
        return false;
    }
    let mut rows_in_set = [0; 64];
    for (_, row) in copy_offsets(&axes[in_row..]) {
        rows_in_set[row as usize / LINE % rows_in_set.len()] += 1;
    }
    rows_in_set.iter().any(|&rows| rows > WAYS)
}

/// A copy's blocks are staged and flushed to stream them, or where that costs less.
fn choose_kernel(blocks: &Blocks, streams: bool, policy: Policy) -> (Kernel, Option<Flush>) {
    let (axes, itemsize) = (&blocks.axes[..], blocks.itemsize);
    let (direct_cost, direct) = Kernel::cheapest(axes, itemsize, Target::Destination, policy);
    let (staged, scratch_bytes) = Flush::staged_axes(axes, itemsize);
    if scratch_bytes + LINE <= STAGED_BYTES {
        let (cost, kernel) = Kernel::cheapest(&staged, itemsize, Target::Stage, policy);
        let is_better = streams
            || rows_evict_each_other(axes, itemsize, policy.set)
            || cost + Flush::cost(axes, itemsize) < direct_cost;
        if policy.choice.map_or(is_better, |choice| choice % 7 > 2) {
            return (kernel(), Some(Flush::new(axes, itemsize, streams)));
        }
    }
    (direct(), None)
}
