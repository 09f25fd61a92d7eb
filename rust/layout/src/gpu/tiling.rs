//! Chooses a tile: a box over several axes that has long runs on both sides and fits a block.
//!
//! A side's *reach* is its innermost axes whole and a part of the next. The tile is the smallest
//! box that holds one reach of each side, so at most two axes are cut.

use smallvec::{SmallVec, smallvec};

use super::params::{MAX_PERIOD, MAX_ROWS, SECTOR, TILE_BYTES, VECTOR};
use super::problem::{Operand, Problem, alignment, read_end_cost, write_end_cost};
use crate::Axis;

/// The run lengths worth trying, in bytes.
const RUN_BYTES: [usize; 16] =
    [32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 3072, 4096, 8192, 12288, 16384, 24576];
/// What it costs to start a block and fill its tables, in bytes copied.
const BLOCK_COST: f32 = 1000.0;
/// The share of a full copy's time that it takes to move bytes again, through the L2 cache.
const REPEAT_COST: f32 = 0.5;
/// Small arrays get smaller tiles, so that every multiprocessor has some.
const FEWEST_TILES: usize = 256;
const SMALLEST_TILE: usize = 4096;

pub type PerAxis<T> = SmallVec<[T; 8]>;

#[derive(Clone)]
pub struct Tiling {
    /// The tile's extent along each axis.
    pub extents: PerAxis<usize>,
    pub src: SourceRuns,
    pub dst: DestinationRuns,
    pub cost: f32,
}

#[derive(Clone, Copy)]
pub struct SourceRuns {
    /// This mask has a bit for each axis of a run. The tile's other axes number the rows, unless
    /// they broadcast.
    axes: u64,
    /// `begin` is the offset of a run's lowest byte from its first element. `bytes` reaches from
    /// there to the run's end, gaps included.
    pub begin: isize,
    pub bytes: usize,
    /// Every run's lowest byte has this alignment.
    pub alignment: usize,
}

#[derive(Clone, Copy)]
pub struct DestinationRuns {
    /// A run is this many of the innermost axes, and `bytes` without its gaps.
    pub rank: usize,
    pub bytes: usize,
    /// Tiles overlap by this many elements along a run's last axis, so that each can end at a
    /// sector.
    pub halo: Option<usize>,
    /// The runs' starts have this alignment, except in a tile that is moved back.
    alignment: usize,
    pub ragged: bool,
    pub elementwise: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Reach {
    whole_axes: usize,
    part: usize,
}

impl Tiling {
    pub fn best(problem: &Problem) -> Option<Tiling> {
        let axes = &problem.axes;
        let dst_order: PerAxis<usize> = (0..axes.len()).collect();
        let mut src_order = dst_order.clone();
        src_order.retain(|&mut axis| axes[axis].src != 0);
        src_order.sort_by_key(|&axis| axes[axis].src.unsigned_abs());
        let most_bytes = (problem.count() * problem.src.word / FEWEST_TILES).max(SMALLEST_TILE);

        let dst_reaches = reaches(problem, &dst_order, &problem.dst, |axis| axis.dst);
        let mut best: Option<Tiling> = None;
        for src_reach in reaches(problem, &src_order, &problem.src, |axis| axis.src) {
            let mut extents: PerAxis<usize> = smallvec![1; axes.len()];
            src_reach.widen(&mut extents, problem, &src_order);
            let mut last_words = 0;
            for dst_reach in &dst_reaches {
                dst_reach.widen(&mut extents, problem, &dst_order);
                let words = extents.iter().product::<usize>();
                if words * problem.src.word > most_bytes.min(TILE_BYTES) {
                    break;
                }
                let bar = best.as_ref().map_or(f32::INFINITY, |best| best.cost);
                if words > last_words && 1.0 + BLOCK_COST / problem.bytes(words) < bar {
                    let tiling = Tiling::new(problem, extents.clone(), &src_order);
                    best = tiling.filter(|tiling| tiling.cost < bar).or(best);
                }
                last_words = words;
            }
        }
        best
    }

    /// Returns nothing if the tile does not fit a block.
    fn new(problem: &Problem, mut extents: PerAxis<usize>, src_order: &[usize]) -> Option<Tiling> {
        let bytes = problem.bytes(extents.iter().product());
        let dst = DestinationRuns::new(problem, &extents);
        extents[dst.rank - 1] += dst.halo.unwrap_or(0);
        let src = SourceRuns::new(problem, &extents, &dst, src_order);
        let mut tiling = Tiling { extents, src, dst, cost: 0.0 };

        let (mut src_rows, mut dst_rows, mut repeats) = (1, 1, 1.0);
        for (index, (axis, &extent)) in problem.axes.iter().zip(&tiling.extents).enumerate() {
            src_rows *= if src.has_rows_along(index, axis) { extent } else { 1 };
            dst_rows *= if index >= dst.rank { extent } else { 1 };
            if 1 < extent && extent < axis.extent {
                let covered = (tiling.tiles(problem, index) - 1) * tiling.step(index) + extent;
                repeats *= covered as f32 / axis.extent as f32;
            }
        }
        if src_rows.max(dst_rows) > MAX_ROWS {
            return None;
        }
        tiling.pitches(problem, 0)?;

        let reads = src_rows as f32 * read_end_cost(src.alignment);
        let writes = dst_rows as f32 * dst.end_cost(problem);
        let memory = 1.0 + (reads + writes + BLOCK_COST) / bytes;
        let instructions = if dst.elementwise { problem.instruction_cost(30) } else { 0.0 };
        tiling.cost = memory.max(instructions) * (1.0 + REPEAT_COST * (repeats - 1.0));
        Some(tiling)
    }

    /// How far apart tiles are along an axis.
    pub fn step(&self, axis: usize) -> usize {
        self.dst.step(&self.extents, axis)
    }

    pub fn tiles(&self, problem: &Problem, axis: usize) -> usize {
        (problem.axes[axis].extent - self.extents[axis]).div_ceil(self.step(axis)) + 1
    }

    /// Each axis's stride in shared memory, with `padding` more vectors after each source run.
    /// It equals the source's stride modulo a vector, and no two runs share a vector. Returns
    /// nothing if the tile does not fit.
    pub fn pitches(&self, problem: &Problem, mut padding: usize) -> Option<PerAxis<isize>> {
        let alignment = self.src.alignment.min(VECTOR);
        let mut span = self.src.bytes.next_multiple_of(alignment) + VECTOR - alignment;
        let mut pitches = PerAxis::new();
        for (index, (axis, &extent)) in problem.axes.iter().zip(&self.extents).enumerate() {
            if extent > 1 && self.src.has_rows_along(index, axis) {
                let pitch = span + (axis.src as usize).wrapping_sub(span) % VECTOR;
                let pitch = pitch + std::mem::take(&mut padding) * VECTOR;
                span += (extent - 1) * pitch;
                pitches.push(pitch as isize);
            } else {
                pitches.push(if extent > 1 { axis.src } else { 0 });
            }
        }
        (span <= TILE_BYTES).then_some(pitches)
    }
}

impl SourceRuns {
    fn new(problem: &Problem, extents: &[usize], dst: &DestinationRuns, order: &[usize]) -> Self {
        let mut runs = SourceRuns { axes: 0, begin: 0, bytes: problem.src.word, alignment: 0 };
        let mut starts = problem.src.step as isize;
        for &index in order {
            let (axis, extent) = (problem.axes[index], extents[index]);
            // A gap that is shorter than a sector is fetched from memory anyway.
            if extent == 1 || axis.src.unsigned_abs() >= runs.bytes + SECTOR {
                starts |= axis.src;
                continue;
            }
            let reach = (extent as isize - 1) * axis.src;
            runs.axes |= 1 << index;
            runs.begin += reach.min(0);
            runs.bytes += reach.unsigned_abs();
            if extent < axis.extent {
                starts |= (dst.step(extents, index) | (axis.extent - extent)) as isize * axis.src;
            }
        }
        runs.alignment =
            alignment(problem.src.address.wrapping_add_signed(runs.begin) | starts as usize);
        runs
    }

    pub fn has_rows_along(&self, index: usize, axis: &Axis) -> bool {
        self.axes & 1 << index == 0 && axis.src != 0
    }
}

impl DestinationRuns {
    fn new(problem: &Problem, extents: &[usize]) -> Self {
        let axes = &problem.axes;
        let (mut rank, mut count) = (1, extents[0]);
        while rank < axes.len()
            && extents[rank] > 1
            && extents[rank - 1] == axes[rank - 1].extent
            && axes[0].dst.checked_mul(count as isize) == Some(axes[rank].dst)
            && count <= MAX_PERIOD
        {
            count *= extents[rank];
            rank += 1;
        }
        let bytes = count * problem.dst.word;
        let elementwise = bytes < SECTOR || axes[0].dst != problem.dst.word as isize;
        let (last, extent) = (axes[rank - 1], extents[rank - 1]);
        let (stride, rest) = (last.dst as usize, last.extent - extent);
        let starts =
            axes[rank..].iter().fold(problem.dst.starts(), |bits, axis| bits | axis.dst as usize);
        let alignment = alignment(starts | if rest > 0 { bytes } else { 0 });

        let halo = (SECTOR - alignment).div_ceil(stride);
        let pays = halo < rest && 2 * halo <= extent && halo * stride <= 4 * SECTOR;
        let halo = (pays && !elementwise).then_some(halo);
        let ends = alignment | bytes | (rest * stride) | (halo.unwrap_or(0) * stride);
        let ragged = !ends.is_multiple_of(VECTOR);
        DestinationRuns { rank, bytes, halo, alignment, ragged, elementwise }
    }

    fn step(&self, extents: &[usize], axis: usize) -> usize {
        extents[axis] - self.halo.filter(|_| axis + 1 == self.rank).unwrap_or(0)
    }

    fn end_cost(&self, problem: &Problem) -> f32 {
        match self.halo {
            Some(halo) => {
                let halo_bytes = halo * problem.axes[self.rank - 1].dst as usize;
                write_end_cost(SECTOR) + REPEAT_COST / 2.0 * halo_bytes as f32
            }
            None if self.ragged && !self.elementwise => {
                write_end_cost(self.alignment) + (4 * VECTOR / problem.dst.word) as f32
            }
            None => write_end_cost(self.alignment),
        }
    }
}

impl Reach {
    fn widen(&self, extents: &mut [usize], problem: &Problem, order: &[usize]) {
        for (depth, &axis) in order.iter().enumerate().take(self.whole_axes + 1) {
            let whole = depth < self.whole_axes;
            let extent = if whole { problem.axes[axis].extent } else { self.part };
            extents[axis] = extents[axis].max(extent);
        }
    }
}

/// Lists a side's reaches, from short to long.
fn reaches(
    problem: &Problem,
    order: &[usize],
    array: &Operand,
    stride: fn(&Axis) -> isize,
) -> SmallVec<[Reach; RUN_BYTES.len()]> {
    let mut reaches = SmallVec::new();
    let (mut whole_axes, mut inner_bytes) = (0, array.word);
    for bytes in RUN_BYTES {
        let extent_at = |depth: usize| order.get(depth).map(|&axis| problem.axes[axis].extent);
        while let Some(extent) = extent_at(whole_axes).filter(|it| it * inner_bytes <= bytes) {
            inner_bytes *= extent;
            whole_axes += 1;
        }
        // Even parts leave the least for the last tile to do again.
        let extent = extent_at(whole_axes).unwrap_or(1);
        let mut part = extent.div_ceil(extent.div_ceil(bytes / inner_bytes));
        let outer_axes = order.iter().skip(whole_axes + 1).map(|&axis| &problem.axes[axis]);
        let starts = outer_axes.fold(array.starts(), |bits, axis| bits | stride(axis) as usize);
        let keeps_alignment = (alignment(starts) / alignment(inner_bytes)).max(1);
        if keeps_alignment <= part {
            part = part.next_multiple_of(keeps_alignment).min(extent);
        }
        reaches.push(Reach { whole_axes, part });
    }
    reaches.dedup();
    reaches
}
