//! Cuts a copy into blocks that fit the first-level cache, and orders them for the memory system.
//!
//! Memory serves short scattered writes of whole lines well, and short scattered reads badly. So
//! blocks follow each other along the source, forming a panel, and panels follow each other along
//! the destination. A copy that fits the caches has panels of one block.
//!
//! Both are boxes over several axes. Where an extent does not divide its axis, the last box is
//! moved back to overlap the one before. So all blocks have one shape and share their tables.

use std::ops::Range;

use smallvec::SmallVec;

use super::extents::{BlockGoal, BlockSizer};
use super::simd::LINE;
use crate::{Axes, Axis, Mapping, Offsets};

pub type Order = SmallVec<[usize; 6]>;

/// With fewer boxes along an axis, one more costs more than aligning them saves.
const FEWEST_SHIFTED: usize = 6;

/// An axis along which there are several boxes.
#[derive(Debug)]
struct GridAxis {
    whole: Axis,
    /// A box's extent.
    step: usize,
    /// How far all boxes but the first are moved back, to start on a cache line.
    shift: usize,
    count: usize,
}

impl GridAxis {
    fn new(whole: Axis, step: usize, shift: usize) -> GridAxis {
        GridAxis { whole, step, shift, count: (whole.extent + shift).div_ceil(step) }
    }
}

#[derive(Debug, Default)]
pub struct Grid {
    axes: SmallVec<[GridAxis; 4]>,
}

/// Where a box starts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub at: Offsets,
    /// The box was moved back by this many bytes of the destination, along the grid's first axis.
    pub moved_back: usize,
}

impl Grid {
    /// Shifts the first axis so that boxes start on cache lines of one side, where that aligns all
    /// their runs. It takes one more box, so the axis must have some already.
    fn align(&mut self, all: &[Axis], side: fn(&Axis) -> isize, misalignment: usize) {
        let Some(first) = self.axes.first_mut().filter(|first| first.count >= FEWEST_SHIFTED)
        else {
            return;
        };
        let Ok(stride @ 1..) = usize::try_from(side(&first.whole)) else { return };
        let keeps_alignment = |bytes: usize| bytes <= stride || bytes.is_multiple_of(LINE);
        if keeps_alignment(first.step * stride)
            && all.iter().all(|axis| keeps_alignment(side(axis).unsigned_abs()))
            && misalignment.is_multiple_of(stride)
        {
            *first = GridAxis::new(first.whole, first.step, misalignment / stride % first.step);
        }
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.count).product()
    }

    #[inline]
    pub fn place(&self, mut index: usize) -> Place {
        let mut place = Place::default();
        for (position, axis) in self.axes.iter().enumerate() {
            let nominal = index % axis.count * axis.step;
            index /= axis.count;
            let previous_end = nominal.saturating_sub(axis.shift);
            let start = previous_end.min(axis.whole.extent - axis.step);
            place.at = place.at + axis.whole.strides() * start as isize;
            if position == 0 {
                // The first box is not shifted, and so reaches further than the second expects.
                let previous_end = if nominal == axis.step { nominal } else { previous_end };
                place.moved_back = (previous_end - start) * axis.whole.dst as usize;
            }
        }
        place
    }

    /// Bytes in the destination from one box to the next along the first axis.
    pub fn first_step(&self) -> Option<isize> {
        self.axes.first().map(|axis| axis.step as isize * axis.whole.dst)
    }
}

#[derive(Debug)]
pub struct Blocks {
    /// The axes of one block in the destination's order, each with an extent above 1.
    pub axes: Axes,
    /// The longest run that is contiguous on both sides within a block.
    pub itemsize: usize,
    /// The grid axes along which the source goes on. A panel is a range of these blocks.
    pub along_source: Grid,
    pub panel_length: usize,
    /// The other grid axes, in the destination's order.
    pub across: Grid,
}

/// The most rows of the destination that a panel writes. Each holds a line of scratch memory, and
/// perhaps an entry of the TLB.
pub const PANEL_ROWS: usize = 2048;

impl Blocks {
    /// Cuts a copy into blocks of at most `budget` bytes. `misalignment` is how far into a line the
    /// source and the destination start. For a conversion, `converted` is the most bytes that an
    /// element takes on its way.
    pub fn new(
        mapping: &Mapping,
        converted: Option<usize>,
        goal: BlockGoal,
        budget: usize,
        misalignment: [usize; 2],
    ) -> Blocks {
        let (mut whole, mut sizes) =
            (mapping.axes.clone(), [mapping.src_itemsize, mapping.itemsize]);
        let is_long = mapping.itemsize > budget;
        if is_long {
            whole.insert(0, Axis::new(mapping.itemsize, 1, 1));
            sizes = [1; 2];
        }
        let sizer = BlockSizer::new(&whole, sizes, converted.unwrap_or(sizes[1]));
        // A long run needs no cache, and is cut only to share it between threads.
        let extents = if is_long { sizer.piece(8 * budget) } else { sizer.block(goal, budget) };
        let mut axes: Axes =
            whole.iter().zip(&extents).map(|(&axis, &extent)| Axis { extent, ..axis }).collect();
        axes.retain(|axis| axis.extent > 1);
        let block = Mapping { axes, itemsize: sizes[1], ..Mapping::default() };
        let Mapping { axes, itemsize, .. } =
            if converted.is_some() { block } else { block.with_runs_as_items() };

        let onward = sizer.onward(goal, &extents);
        let cut = |index: usize| GridAxis::new(whole[index], extents[index], 0);
        let mut along_source = Grid { axes: onward.iter().map(|&index| cut(index)).collect() };
        along_source.align(&whole, |axis| axis.src, misalignment[0]);
        let others = (0..whole.len()).filter(|index| !onward.contains(index)).map(cut);
        let mut across = Grid { axes: others.filter(|axis| axis.count > 1).collect() };
        // Where blocks have whole rows of the destination, they follow the source here.
        match across.axes.first().is_some_and(|first| first.whole.dst >= LINE as isize) {
            true => across.align(&whole, |axis| axis.src, misalignment[0]),
            false => across.align(&whole, |axis| axis.dst, misalignment[1]),
        }

        let rows = count(&axes[destination_run(&axes, itemsize).0..]);
        let longest = (PANEL_ROWS / rows).clamp(1, 128);
        let panel_length = along_source.count().div_ceil(along_source.count().div_ceil(longest));
        Blocks { axes, itemsize, along_source, panel_length, across }
    }

    /// Whether all but a few blocks start on a cache line of a destination with this misalignment.
    pub fn are_aligned(&self, misalignment: usize) -> bool {
        let mut grid = self.across.axes.iter().chain(&self.along_source.axes);
        // Of those that are shifted, the first and the last are not aligned.
        let shifted = self.across.axes.first().filter(|first| first.count >= 24);
        let shift = shifted.map_or(0, |first| first.shift * first.whole.dst as usize);
        shift % LINE == misalignment
            && grid.all(|axis| (axis.step * axis.whole.dst as usize).is_multiple_of(LINE))
    }

    pub fn panels(&self) -> usize {
        self.across.count() * self.along_source.count().div_ceil(self.panel_length)
    }

    /// A panel's place, and which blocks along the source it has.
    #[inline]
    pub fn panel(&self, index: usize) -> (Place, Range<usize>) {
        let first = index / self.across.count() * self.panel_length;
        (self.across.place(index), first..self.along_source.count().min(first + self.panel_length))
    }
}

pub fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.extent).product()
}

/// The indices of the axes that move through the source, shortest stride first.
pub fn source_order(axes: &[Axis]) -> Order {
    let mut order: Order = (0..axes.len()).filter(|&index| axes[index].src != 0).collect();
    order.sort_by_key(|&index| axes[index].src.unsigned_abs());
    order
}

/// How many of the leading axes leave no gap in the destination, and the bytes that they cover.
pub fn destination_run(axes: &[Axis], itemsize: usize) -> (usize, usize) {
    let mut bytes = itemsize;
    let gapless = axes.iter().take_while(|axis| {
        let follows = axis.dst == bytes as isize;
        bytes *= if follows { axis.extent } else { 1 };
        follows
    });
    (gapless.count(), bytes)
}

/// The offsets of every index of `axes`, with the first axis fastest.
pub fn offsets(axes: &[Axis]) -> Vec<Offsets> {
    table(axes, |offsets, axis| offsets + axis.strides())
}

/// Gives [`offsets`] for the source and the destination alone, which keeps a copy's tables small.
pub fn copy_offsets(axes: &[Axis]) -> Vec<(isize, isize)> {
    table(axes, |(src, dst), axis| (src + axis.src, dst + axis.dst))
}

fn table<T: Copy + Default>(axes: &[Axis], next: impl Fn(T, &Axis) -> T) -> Vec<T> {
    let mut table = Vec::with_capacity(count(axes));
    table.push(T::default());
    for axis in axes {
        for index in 0..table.len() * (axis.extent - 1) {
            table.push(next(table[index], axis));
        }
    }
    table
}
