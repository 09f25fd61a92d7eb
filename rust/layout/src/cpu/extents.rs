//! Chooses a block's extents, and the axes along which blocks follow the source.

use smallvec::smallvec;

use super::blocks::{Order, source_order};
use super::simd::{LANE, LINE};
use crate::Axis;

/// What a block aims for, in bytes.
#[derive(Clone, Copy)]
pub struct BlockGoal {
    /// A block stops growing at this size once both of its runs are long enough.
    pub smallest: usize,
    /// A block stops growing at this size even if its runs are still short.
    pub largest: usize,
    pub source_run: usize,
    pub destination_run: usize,
    /// Blocks follow the source until they have read a stretch of this length.
    pub source_stretch: usize,
}

/// One side of a growing box.
#[derive(Clone, Copy)]
struct Side {
    /// The first axis in this side's order that the box does not cover yet.
    frontier: usize,
    /// Bytes of the box that lie before that axis.
    inner: usize,
    /// Bytes of the box up to and including that axis.
    run: usize,
    /// Whether a gap has ended the run already, so that growing gains little.
    broken: bool,
}

/// Chooses the extents of boxes.
pub struct BlockSizer<'a> {
    axes: &'a [Axis],
    by_source: Order,
    /// Bytes in an item of the source and of the destination, and the most that one takes between.
    sizes: [usize; 2],
    widest: usize,
}

impl BlockSizer<'_> {
    pub fn new(axes: &[Axis], sizes: [usize; 2], widest: usize) -> BlockSizer<'_> {
        BlockSizer { axes, by_source: source_order(axes), sizes, widest }
    }

    fn side(
        &self,
        itemsize: usize,
        order: impl Iterator<Item = (usize, isize)>,
        extents: &[usize],
    ) -> Option<Side> {
        let (mut inner, mut reach, mut broken) = (itemsize, itemsize, false);
        for (frontier, stride) in order {
            let extent = extents[frontier];
            broken |= stride.unsigned_abs() > reach + LINE;
            if extent < self.axes[frontier].extent {
                return Some(Side { frontier, inner, run: inner * extent, broken });
            }
            inner *= extent;
            reach += stride.unsigned_abs() * (extent - 1);
        }
        None
    }

    fn source(&self, extents: &[usize]) -> Option<Side> {
        self.side(
            self.sizes[0],
            self.by_source.iter().map(|&index| (index, self.axes[index].src)),
            extents,
        )
    }

    fn destination(&self, extents: &[usize]) -> Option<Side> {
        self.side(self.sizes[1], self.axes.iter().map(|axis| axis.dst).enumerate(), extents)
    }

    /// Gives the extents of a block that is a part of the first axis alone.
    pub fn piece(&self, extent: usize) -> Order {
        let mut extents: Order = smallvec![1; self.axes.len()];
        extents[0] = even_out(self.axes[0].extent, extent.min(self.axes[0].extent), 1);
        extents
    }

    /// Doubles the block along whichever side has the shorter run, until it is large enough.
    pub fn block(&self, goal: BlockGoal, budget: usize) -> Order {
        let BlockGoal { smallest, largest, source_run, destination_run, .. } = goal;
        let budget = budget.min(largest);
        // An item of a sparse source takes up more cache than its size.
        let spacing =
            self.by_source.first().map_or(0, |&index| self.axes[index].src.unsigned_abs());
        let footprint = self.sizes[0].max(spacing.min(LINE) / 2);
        let bytes = |extents: &[usize]| {
            let read: usize = self.by_source.iter().map(|&index| extents[index]).product();
            (read * footprint).max(extents.iter().product::<usize>() * self.widest)
        };
        let nearly = |value: usize, wanted: usize| value * 3 > wanted * 2;
        let mut extents: Order = smallvec![1; self.axes.len()];
        while let Some(destination) = self.destination(&extents) {
            // A run that repeats one item is best written whole, and reads nothing more.
            let repeats = self.axes[destination.frontier].src == 0 && destination.frontier == 0;
            let source = self.source(&extents).filter(|source| !source.broken && !repeats);
            let has_long_runs = source.is_none_or(|source| nearly(source.run, source_run))
                && nearly(destination.run, destination_run);
            let enough = if has_long_runs { budget.min(smallest) } else { budget };
            if nearly(bytes(&extents), enough) {
                break;
            }
            let shorter = source.filter(|source| {
                destination.broken || source.run * destination_run < destination.run * source_run
            });
            let axis = shorter.unwrap_or(destination).frontier;
            extents[axis] = self.axes[axis].extent.min(2 * extents[axis]);
        }

        // Cutting a short axis costs more in ragged tiles and lines than a larger block does.
        let take_whole = |extents: &mut Order, side: Side, longest: usize| {
            let (extent, whole) = (extents[side.frontier], self.axes[side.frontier].extent);
            if extent > 1
                && side.inner * whole <= longest
                && bytes(extents) / extent * whole <= budget
            {
                extents[side.frontier] = whole;
            }
        };
        if let Some(side) = self.destination(&extents) {
            let next = side.frontier + 1;
            if extents.get(next).is_some_and(|&extent| extent > 1)
                || self.onward(goal, &extents).contains(&next)
            {
                take_whole(&mut extents, side, 2 * destination_run);
            }
        }
        if let Some(side) = self.source(&extents) {
            take_whole(&mut extents, side, 2 * source_run);
        }
        for side in [self.source(&extents), self.destination(&extents)].into_iter().flatten() {
            let Side { frontier, inner, .. } = side;
            extents[frontier] = even_out(self.axes[frontier].extent, extents[frontier], inner);
        }
        extents
    }

    /// Lists the axes along which blocks follow the source. Following one breaks up the stretches
    /// of the destination, so an axis is taken only while the source's stretch is the shorter of
    /// the two.
    pub fn onward(&self, goal: BlockGoal, block: &Order) -> Order {
        let (mut extents, mut onward) = (block.clone(), Order::new());
        let destination = self.destination(block).map(|side| side.frontier);
        while let Some(Side { frontier, inner, run, broken: false }) = self.source(&extents) {
            let Axis { extent, dst, .. } = self.axes[frontier];
            // Panels advance along the destination's frontier, so the source goes on there anyway.
            let stretch = if Some(frontier) == destination { inner * extent } else { run };
            if stretch >= goal.source_stretch.min(dst as usize * block[frontier]) {
                break;
            }
            extents[frontier] = extent;
            onward.push(frontier);
        }
        onward
    }
}

/// Finds an extent near `wanted` that fills whole vectors, and that leaves the last block little to
/// repeat.
fn even_out(whole: usize, wanted: usize, inner_bytes: usize) -> usize {
    if wanted == 1 {
        return 1;
    }
    let count = (whole + wanted * 3 / 4) / wanted;
    let even = whole.div_ceil(count);
    let rounded = [LINE, LANE].map(|bytes| {
        even.next_multiple_of(bytes >> inner_bytes.trailing_zeros().min(bytes.ilog2())).min(whole)
    });
    let is_good = |&extent: &usize| {
        extent <= whole.min(wanted + wanted / 4)
            && whole.next_multiple_of(extent) - whole <= whole / 12
    };
    [rounded[0], wanted, rounded[1]].into_iter().find(is_good).unwrap_or(even)
}
