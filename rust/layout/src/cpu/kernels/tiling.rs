//! The ways to see a block as matrices for [`super::Tiles`], and what each costs.
//!
//! The rows are the destination's leading axes, so a column is contiguous there. The
//! columns are the source's leading axes, so a row is contiguous in the source.

use super::Target;
use crate::cpu::blocks::{count, destination_run, source_order};
use crate::cpu::simd::{InstructionSet, LANE};
use crate::{Axes, Axis};

/// How the tiles of one step lie beside each other. A tile is a lane wide.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Loads and stores whole vectors, and transposes their lanes too.
    Square,
    /// Loads whole vectors and stores lanes: for few rows.
    Wide,
    /// Loads lanes and stores whole vectors: for few columns.
    Tall,
}

impl Step {
    /// The steps stand in the order of their discriminants, so that a loop can take one as a
    /// constant.
    pub const ALL: [Step; 3] = [Step::Square, Step::Wide, Step::Tall];

    /// How many tiles it covers, down and across.
    pub const fn tiles(self, lanes: usize) -> (usize, usize) {
        match self {
            Step::Square => (lanes, lanes),
            Step::Wide => (1, lanes),
            Step::Tall => (lanes, 1),
        }
    }

    /// Whether an instruction set has a loop for it. With one lane, all steps are the same. Padded
    /// items must be packed within what is stored, which takes a window of that size.
    pub const fn exists(self, lanes: usize, window: usize, is_padded: bool) -> bool {
        let is_square = lanes > 1 && window == lanes * LANE;
        match self {
            Step::Square => {
                if is_padded {
                    is_square
                } else {
                    lanes > 1
                }
            }
            Step::Wide => !(is_padded && is_square),
            Step::Tall => lanes > 1 && !is_padded,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tiling {
    pub rows: Axes,
    /// The columns' axes are flipped where needed, so that the source rises along them.
    pub columns: Axes,
    pub matrices: Axes,
    /// Offsets of the first column after that flip.
    pub origin: (isize, isize),
    pub itemsize: usize,
    /// Bytes between the columns in the source.
    pub spacing: usize,
    /// Whether garbage may be written past a column's end.
    pub has_room: bool,
    pub target: Target,
    pub step: Step,
}

impl Tiling {
    /// Lists every tiling of a block, each with its rough cycles.
    pub fn all(
        axes: &[Axis],
        itemsize: usize,
        target: Target,
        set: &InstructionSet,
    ) -> Vec<(Tiling, f32)> {
        let (order, mut all) = (source_order(axes), Vec::new());
        let Some(&first) = order.first() else { return all };
        let spacing = axes[first].src.unsigned_abs();
        if !(itemsize..=LANE / 2).contains(&spacing) && [itemsize, spacing] != [LANE; 2] {
            return all;
        }
        let (in_row, _) = destination_run(axes, itemsize);
        for split in 1..=in_row.min(first) {
            let mut tiling = Tiling {
                rows: Axes::from_slice(&axes[..split]),
                columns: Axes::new(),
                matrices: axes[split..].iter().copied().filter(|axis| axis.src == 0).collect(),
                origin: (0, 0),
                itemsize,
                spacing,
                has_room: false,
                target,
                step: Step::Square,
            };
            for &index in order.iter().filter(|&&index| index >= split) {
                tiling.add(axes[index]);
            }
            for step in Step::ALL {
                if step.exists(set.lanes, set.window, tiling.is_padded())
                    && (spacing < LANE || step == Step::Square)
                {
                    tiling.step = step;
                    tiling.has_room = target == Target::Stage
                        && (split == in_row || tiling.writes_in_order(&axes[split..in_row], set));
                    all.push((tiling.clone(), tiling.cost(set)));
                }
            }
        }
        all
    }

    /// Takes the source's next axis as more columns, if it goes on from them.
    fn add(&mut self, axis: Axis) {
        let (Axis { extent, src, dst, .. }, last) = (axis, axis.extent as isize - 1);
        if src.unsigned_abs() != self.spacing * count(&self.columns) {
            self.matrices.push(axis);
        } else if src > 0 {
            self.columns.push(axis);
        } else {
            self.origin = (self.origin.0 + last * src, self.origin.1 + last * dst);
            self.columns.push(Axis::new(extent, -src, -dst));
        }
    }

    /// Whether the columns that share a row of the target, along `beside`, are written from first to
    /// last. Each then overwrites the garbage of those before it.
    fn writes_in_order(&self, beside: &[Axis], set: &InstructionSet) -> bool {
        let is_beside = |axis: &&Axis| beside.iter().any(|it| it.dst == axis.dst.abs());
        let loops = self.columns.iter().chain(&self.matrices).filter(is_beside);
        self.step != Step::Square
            && count(&self.rows) <= self.step_size(set.lanes).0
            && loops.map(|axis| axis.dst).eq(beside.iter().map(|axis| axis.dst))
    }

    /// Whether a last band that would be ragged is moved back, so that it stores whole vectors.
    pub fn moves_back(&self, lanes: usize) -> bool {
        !self.has_room && !self.is_padded() && count(&self.rows) >= self.step_size(lanes).0
    }

    /// Bytes that an item takes in a register.
    pub fn slot(&self) -> usize {
        self.spacing.next_power_of_two()
    }

    /// Items of an odd size, or with gaps, are spread out after a load and packed before a store.
    pub fn is_padded(&self) -> bool {
        self.itemsize != self.slot()
    }

    /// The rows and columns of one step.
    pub fn step_size(&self, lanes: usize) -> (usize, usize) {
        let (side, (down, across)) = (LANE / self.slot(), self.step.tiles(lanes));
        (side * down, side * across)
    }

    fn cost(&self, set: &InstructionSet) -> f32 {
        let (rows, columns) = (count(&self.rows), count(&self.columns));
        let ((height, width), side) = (self.step_size(set.lanes), LANE / self.slot());
        let lanes = set.lanes as f32;
        let zip = (0.25 * lanes).max(0.5);
        let (load, store) = match self.step {
            Step::Square => (0.4 * lanes + zip * lanes.log2(), (0.5 * lanes).max(1.0)),
            Step::Wide => (0.4 * lanes, 1.5),
            Step::Tall => (1.2 * lanes, (0.5 * lanes).max(1.0)),
        };
        let padding = if self.is_padded() { 2.0 * set.shuffle_cost } else { 0.0 };
        let vectors = height * width / (side * set.lanes);
        let step = 8.0 + vectors as f32 * (load + padding + side.ilog2() as f32 * zip);
        let band = columns.div_ceil(width) as f32 * step + columns as f32 * store;
        let is_ragged = !self.has_room && !self.moves_back(set.lanes);
        let partial_stores = if is_ragged { set.partial_store_cost * columns as f32 } else { 0.0 };
        count(&self.matrices) as f32 * (rows.div_ceil(height) as f32 * band + partial_stores)
    }
}
