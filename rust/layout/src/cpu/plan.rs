//! Chooses the blocks and the kernel for a copy.

use smallvec::{SmallVec, smallvec};

use super::Settings;
use super::blocks::{Blocks, PANEL_ROWS, copy_offsets, count, destination_run, source_order};
use super::convert::{BlockConverter, STAGES};
use super::extents::BlockGoal;
use super::kernels::{Flush, Items, Kernel, Prefetch, Target};
use super::simd::{InstructionSet, LANE, LINE};
use crate::{Axis, Layout, Mapping, Offsets};

/// Each thread has this much scratch memory.
pub const SCRATCH_BYTES: usize = (1 + STAGES) * STAGED_BYTES + PANEL_ROWS * LINE;
/// Scratch memory is divided into stages of this size: one for a block, and then those of a
/// conversion. A panel's unfinished lines follow them. The odd number of lines keeps the stages out
/// of each other's cache sets.
pub const STAGED_BYTES: usize = (96 << 10) + 33 * LINE;
// A staged row takes more than a line, so no block that fits has more rows than a panel may.
const _: () = assert!(STAGED_BYTES / LINE <= PANEL_ROWS);

/// A destination of this size would not stay in the shared cache, so it is written past the caches.
const STREAMED_BYTES: usize = 8 << 20;
/// Runs that are contiguous on both sides go straight to the destination from this length on.
const LONG_RUN: usize = 4096;
/// With longer runs than this, the hardware prefetches better alone.
const PREFETCHED_RUN: usize = 256 << 10;
/// Shorter runs of the destination have too few whole lines to stream.
const STREAMED_RUN: usize = 256;
/// A block may come out twice as large as it was meant to be, and a conversion's must fit a stage.
const CONVERTED_BLOCK: usize = STAGED_BYTES / 3;

/// A streamed block shares the first-level cache with its source and with what is prefetched. Its
/// destination needs long runs, since each row has an unfinished line to carry.
const STREAMED: BlockGoal = BlockGoal {
    smallest: 8 << 10,
    largest: 32 << 10,
    source_run: 4 * LINE,
    destination_run: 8 * LINE,
    source_stretch: 4096,
};
/// With items of one or two bytes, a block that had both of those runs would not fit that cache.
const STREAMED_NARROW: BlockGoal =
    BlockGoal { largest: 16 << 10, source_run: 2 * LINE, ..STREAMED };
/// With AVX2, longer runs of the source measure faster, for items of any size.
const STREAMED_AVX2: BlockGoal = BlockGoal { source_run: 8 * LINE, ..STREAMED };
/// In the caches, most of the cost is between blocks and at their ragged edges, so they are larger.
const CACHED: BlockGoal =
    BlockGoal { smallest: 16 << 10, largest: usize::MAX, destination_run: 4 * LINE, ..STREAMED };
/// A conversion has still more work between blocks. Its longer runs go to the side with wider items.
const CONVERTED: BlockGoal = BlockGoal { smallest: CONVERTED_BLOCK, ..CACHED };
const WIDENING: BlockGoal = BlockGoal { source_run: LINE, destination_run: 8 * LINE, ..CONVERTED };
const NARROWING: BlockGoal = BlockGoal { source_run: 2 * LINE, ..CONVERTED };

/// What a plan is made for. The tests set it to reach every path with small arrays.
#[derive(Clone, Copy)]
pub struct Policy {
    pub set: &'static InstructionSet,
    pub block_bytes: usize,
    /// Whether the destination is too large to be worth keeping in the caches.
    pub streams: bool,
    /// How far into a cache line each array's first element lies.
    pub misalignment: [usize; 2],
    /// Tests set this to pick a kernel by its number, in place of the cheapest.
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

    /// Gives the policy's part of a plan's key in the cache. A policy with a test's own choice of
    /// kernel has none, and is never cached.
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
    /// The offsets from each array's first element to the first block.
    pub(super) origin: Offsets,
    pub(super) blocks: Blocks,
    pub(super) panels: usize,
    pub(super) work: BlockWork,
    /// The flush takes each block from its stage to the destination. There is none where the work
    /// writes the destination itself.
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
        let mut goal = match problem.factor_size {
            Some(_) if mapping.src_itemsize > mapping.itemsize => NARROWING,
            Some(_) => WIDENING,
            None if streams && policy.set.name == "avx2" => STREAMED_AVX2,
            None if streams && mapping.itemsize <= 2 => STREAMED_NARROW,
            None if streams || has_long_runs => STREAMED,
            None => CACHED,
        };
        if !policy.streams {
            // In the caches, blocks follow the destination and not the source, so that two threads
            // seldom write the same cache line.
            goal.source_stretch = 0;
        }
        let blocks = Blocks::new(&mapping, widest, goal, budget, misalignment);

        let (work, flush) = if let Some(size) = problem.factor_size {
            let sizes = [mapping.src_itemsize, size, mapping.itemsize];
            let (converter, flush) =
                BlockConverter::new(&blocks.axes, sizes, arrays, streams, policy);
            (BlockWork::Convert(Box::new(converter)), flush)
        } else if has_long_runs {
            let items = Items::new(&blocks.axes, blocks.itemsize, streams);
            (BlockWork::Move(Kernel::Items(items)), None)
        } else if streams && let Some(kernel) = streaming_kernel(&blocks, policy, misalignment[1]) {
            (BlockWork::Move(kernel), None)
        } else {
            let (kernel, flush) = choose_kernel(&blocks, streams, policy);
            (BlockWork::Move(kernel), flush)
        };
        let src_size = if widest.is_some() { mapping.src_itemsize } else { blocks.itemsize };
        // Within the caches, prefetching costs more than it saves.
        let prefetches = match streams {
            true => mapping.itemsize <= PREFETCHED_RUN,
            false => policy.streams && !is_in_order,
        };
        // The kernel reports its progress through the block, and a streaming flush does so again.
        let passes = 1 + usize::from(flush.as_ref().is_some_and(|flush| flush.streams));
        let progress = passes * count(&blocks.axes) * blocks.itemsize;
        let prefetch = prefetches.then(|| Prefetch::new(&blocks.axes, src_size, progress));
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

    /// The bytes that the plan moves, if all of them are one block with no gaps on either side.
    pub(super) fn single_run(&self) -> Option<usize> {
        let is_one_block = self.panels == 1 && self.blocks.along_source.count() == 1;
        let is_a_copy = matches!(self.work, BlockWork::Move(_));
        (is_a_copy && is_one_block && self.blocks.axes.is_empty()).then_some(self.blocks.itemsize)
    }

    pub(super) fn needs_scratch(&self) -> bool {
        self.flush.is_some() || matches!(self.work, BlockWork::Convert(_))
    }
}

/// Finds a kernel that streams straight from its registers. The blocks must be whole lines for it.
fn streaming_kernel(blocks: &Blocks, policy: Policy, misalignment: usize) -> Option<Kernel> {
    if !blocks.are_aligned(misalignment) {
        return None;
    }
    let kernel = Kernel::cheapest(&blocks.axes, blocks.itemsize, Target::Stream, policy).1();
    kernel.streams().then_some(kernel)
}

/// Whether a block's rows crowd one set of the first-level cache, as they do a power of two apart.
/// A line that takes several stores would then be fetched again for each.
fn rows_evict_each_other(axes: &[Axis], itemsize: usize, set: &InstructionSet) -> bool {
    const WAYS: usize = 8;
    let in_row = destination_run(axes, itemsize).0;
    if itemsize >= LINE || in_row == 0 {
        return false;
    }
    // With vectors as wide as a line, a line takes at most two stores, so crowding costs less. For
    // narrow items, whose shuffles take the most time, a stage then pays only with more rows.
    let most_rows = if set.lanes * LANE == LINE { WAYS.max(LINE / itemsize) } else { WAYS };
    let mut rows_in_set = [0; 64];
    for (_, row) in copy_offsets(&axes[in_row..]) {
        rows_in_set[row as usize / LINE % rows_in_set.len()] += 1;
    }
    rows_in_set.iter().any(|&rows| rows > most_rows)
}

/// Chooses a copy's kernel. Blocks go through a stage and a flush if they are streamed, or if that
/// costs less than writing the destination directly.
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
