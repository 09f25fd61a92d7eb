//! Turns a tiling into the tiled kernels' plan.

use std::ops::Range;

use super::banks;
use super::params::{
    Cut, Divisor, Loop, LoopNest, MAX_COUNT, MAX_GRID_RANK, SECTOR, TilePlan, VECTOR,
};
use super::problem::Problem;
use super::tiling::{PerAxis, Tiling};

/// Eight neighbouring threads store one 128-byte line.
const LANES: usize = 8;
/// The packed kernel gathers this many bytes at once.
const PACKED_BYTES: usize = 4;
/// The kernel keeps a row's offset in 48 bits.
const MAX_SPAN: isize = 1 << 46;
/// The planner tries this many paddings, each a vector longer, to avoid bank conflicts.
const PADDINGS: usize = 4;

/// Returns the plan, and whether it is for a packed kernel. Returns nothing if the copy's counts or
/// offsets are too large for the kernels.
pub fn plan(problem: &Problem, tiling: &Tiling) -> Option<(TilePlan, bool)> {
    let packed_rows = packed_rows(problem, tiling);
    let mut plan = lay_out_grid(problem, tiling, packed_rows)?;
    let mut best: Option<(u32, TilePlan)> = None;
    for pitches in (0..PADDINGS).map_while(|padding| tiling.pitches(problem, padding)) {
        lay_out_tile(&mut plan, problem, tiling, &pitches);
        let conflicts = banks::choose_swizzle(&mut plan, problem);
        if best.as_ref().is_none_or(|best| conflicts < best.0) {
            best = Some((conflicts, plan));
        }
        if conflicts == 0 || plan.src_rows.count == 1 {
            break;
        }
    }
    Some((best?.1, packed_rows > 1))
}

/// How many destination rows one gather serves. Above 1, they share aligned 32-bit words of the
/// source, are the innermost of the rows, and begin and end their vectors at the same offsets.
fn packed_rows(problem: &Problem, Tiling { extents, src, dst, .. }: &Tiling) -> usize {
    let rows = if problem.converts { 1 } else { (PACKED_BYTES / problem.dst.word).max(1) };
    let boundary = if dst.halo.is_some() { SECTOR } else { VECTOR };
    let mut unaligned = problem.axes.iter().enumerate().filter(|&(index, axis)| {
        let is_inner_row = index >= dst.rank && axis.src == 0;
        extents[index] > 1 && (axis.src % PACKED_BYTES as isize != 0 || is_inner_row)
    });
    let packs = unaligned.next().is_some_and(|(index, axis)| {
        index >= dst.rank
            && axis.src == problem.src.word as isize
            && extents[index].is_multiple_of(rows)
            && axis.dst % boundary as isize == 0
    });
    let others_allow = unaligned.next().is_none() && src.alignment >= PACKED_BYTES;
    if packs && others_allow && !dst.elementwise { rows } else { 1 }
}

/// Fills in all that does not depend on the pitches.
fn lay_out_grid(problem: &Problem, tiling: &Tiling, packed_rows: usize) -> Option<TilePlan> {
    let (axes, Tiling { extents, src, dst, .. }) = (&problem.axes, tiling);
    let tiles = |axis| tiling.tiles(problem, axis);
    let source = source_span(problem, axes.iter().map(|axis| axis.extent));
    let tile = source_span(problem, extents.iter().copied());
    let dst_span: isize = axes.iter().map(|axis| (axis.extent as isize - 1) * axis.dst).sum();

    // Blocks that run together should continue each other's runs, and so share DRAM pages and the
    // sectors at their edges. With the shorter cut first, both sides' neighbours are near in time.
    let (mut cut_axes, mut outer_axes): (PerAxis<_>, PerAxis<_>) =
        (0..axes.len()).filter(|&axis| tiles(axis) > 1).partition(|&axis| extents[axis] > 1);
    cut_axes.sort_by_key(|&axis| tiles(axis));
    outer_axes.sort_by_key(|&axis| axes[axis].src.abs().min(axes[axis].dst));
    let tile_count: usize = (0..axes.len()).map(tiles).product();
    if tile_count > MAX_COUNT
        || outer_axes.len() > MAX_GRID_RANK
        || dst_span.max(source.end - source.start) > MAX_SPAN
    {
        return None;
    }
    let mut cuts = [Cut { tiles: Loop::UNIT, src_back: 0, dst_back: 0 }; 2];
    for (cut, &index) in cuts.iter_mut().zip(&cut_axes) {
        let (axis, step) = (axes[index], tiling.step(index) as isize);
        let back = (tiles(index) as isize - 1) * step - (axis.extent - extents[index]) as isize;
        cut.tiles = Loop::new(tiles(index), step * axis.src, step * axis.dst, 0);
        (cut.src_back, cut.dst_back) = ((back * axis.src) as i64, (back * axis.dst) as i64);
    }
    let mut grid = LoopNest::new();
    outer_axes.iter().for_each(|&axis| grid.push(tiles(axis), axes[axis].src, axes[axis].dst, 0));
    let halo_cut = cut_axes.iter().position(|&axis| dst.halo.is_some() && axis + 1 == dst.rank);

    let length: usize = extents[..dst.rank].iter().product();
    let rows = extents[dst.rank..].iter().product::<usize>() / packed_rows;
    let outer_vectors = length * problem.dst.word / VECTOR;
    let inner_vectors = match dst.halo {
        Some(_) => dst.bytes.next_multiple_of(SECTOR) / VECTOR,
        None => outer_vectors,
    };
    let lanes = match dst.elementwise {
        true => length,
        false if inner_vectors >= 4 * LANES => LANES,
        false => inner_vectors.div_ceil(inner_vectors.div_ceil(LANES)),
    };
    let stores = |vectors: usize| match dst.elementwise {
        true => (rows * length) as u32,
        false => (rows * vectors.next_multiple_of(lanes)) as u32,
    };
    let slack = VECTOR - src.alignment.min(VECTOR);
    let plan = TilePlan {
        src_begin: source.start as i64,
        src_end: source.end as i64,
        tile_begin: (tile.start - src.begin - VECTOR as isize) as i64,
        tile_end: (tile.end - src.begin + VECTOR as isize) as i64,
        cuts,
        grid,
        src_rows: LoopNest::new(),
        dst_rows: LoopNest::new(),
        dst_run: LoopNest::new(),
        src_run_begin: src.begin as i32,
        src_run_bytes: src.bytes as u32,
        src_vectors: Divisor::new((slack + src.bytes).div_ceil(VECTOR)),
        swizzle_shift: 0,
        period: Divisor::new(length / extents[dst.rank - 1]),
        period_shared: 0,
        lanes: Divisor::new(lanes),
        rows: Divisor::new(rows),
        inner_stores: stores(inner_vectors),
        outer_stores: stores(outer_vectors),
        halo_cut: halo_cut.unwrap_or(cuts.len()) as u32,
        step_bytes: dst.bytes as u32,
        ragged: dst.ragged.into(),
        elementwise: dst.elementwise.into(),
        dst_stride: axes[0].dst as i64,
        tiles: Divisor::new(tile_count),
        unused: 0,
    };
    Some(plan)
}

/// The bytes of a box of the source, from its first word.
fn source_span(problem: &Problem, extents: impl Iterator<Item = usize>) -> Range<isize> {
    let reaches = extents.zip(&problem.axes).map(|(extent, axis)| (extent as isize - 1) * axis.src);
    let word = 0..problem.src.word as isize;
    reaches.fold(word, |span, reach| span.start + reach.min(0)..span.end + reach.max(0))
}

fn lay_out_tile(plan: &mut TilePlan, problem: &Problem, tiling: &Tiling, pitches: &[isize]) {
    let strides = |index: usize| {
        let axis = problem.axes[index];
        (tiling.extents[index], axis.src, axis.dst, pitches[index])
    };
    let (rank, run_rank) = (problem.axes.len(), tiling.dst.rank);
    let src_rows = (0..rank).filter(|&axis| tiling.src.has_rows_along(axis, &problem.axes[axis]));
    plan.src_rows = src_rows.map(strides).collect();
    plan.dst_run = (0..run_rank).map(strides).collect();
    plan.period_shared = plan.dst_run.outermost().shared;
    // A warp stores to a few neighbouring rows. Those that lie side by side in shared memory
    // differ in their banks.
    let mut dst_rows: PerAxis<_> = (run_rank..rank).collect();
    dst_rows.sort_by_key(|&axis| pitches[axis].abs());
    plan.dst_rows = dst_rows.into_iter().map(strides).collect();
}

/// Builds a nest from each axis's extent and its strides in the source, the destination and shared
/// memory.
impl<const MAX_RANK: usize> FromIterator<(usize, isize, isize, isize)> for LoopNest<MAX_RANK> {
    fn from_iter<Axes: IntoIterator<Item = (usize, isize, isize, isize)>>(axes: Axes) -> Self {
        let mut loops = LoopNest::new();
        axes.into_iter()
            .for_each(|(extent, src, dst, shared)| loops.push(extent, src, dst, shared));
        loops
    }
}
