//! Converts a block while it is in the first-level cache.
//!
//! The arithmetic works on [`row`]s that are contiguous in every operand. Whichever operand does not
//! have such rows is given them in scratch memory by a copy's own kernels: a transposed source is
//! gathered in its own type, a scale that repeats every few elements is written out, and a
//! destination with gaps is scattered afterwards.

mod codecs;
mod row;
mod table;

use super::blocks::{count, destination_run, offsets};
use super::kernels::{Flush, Items, Kernel, Prefetcher, Source, Target};
use super::plan::{Policy, STAGED_BYTES};
use super::simd::{LINE, Vector};
use crate::{Axes, Axis, Mapping, Offsets};
use codecs::Float;
pub use row::{Converter, narrow_to_halves, widen_halves};
use row::{ROW_LIMIT, RowFactor};
pub use table::Table;

/// Scratch memory for the source, the scale, the bias and the results, in that order.
pub const STAGES: usize = 4;
/// With fewer elements in a row, staging an operand costs less than starting so many rows.
const LONG_ROW: usize = 48;
/// The wider side moves this many bytes between two reports to the prefetcher.
const GROUP_BYTES: usize = 2048;

/// How a row's scale or bias lies.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Spread {
    Number,
    Uniform,
    Each,
}

#[derive(Debug)]
pub struct BlockConverter {
    /// Bytes in an element of the source, of a factor and of the destination.
    sizes: [usize; 3],
    /// These kernels copy the source, the scale and the bias into their stages, where that is
    /// needed.
    gathers: [Option<Kernel>; 3],
    scatter: Option<Items>,
    spreads: [Spread; 2],
    row_length: usize,
    rows: Vec<Offsets>,
    /// Elements between two reports to the prefetcher.
    group: usize,
}

/// What one thread keeps from block to block.
pub struct Stages {
    pub start: *mut u8,
    /// The first three stages were last gathered from these addresses.
    pub holds: [*const u8; 3],
    /// The table of a conversion that looks its results up. The thread makes it at its first block.
    pub table: Option<Table>,
}

/// How many leading axes an operand steps through with `size` bytes for each element.
fn regular_axes(axes: &[Axis], stride: fn(&Axis) -> isize, size: usize) -> usize {
    let own: Axes = axes.iter().map(|axis| Axis { dst: stride(axis), ..*axis }).collect();
    destination_run(&own, size).0
}

/// Strides with no gaps, which stay zero where `moves` is false.
fn packed(
    axes: &[Axis],
    size: usize,
    moves: impl Fn(usize) -> bool,
) -> impl Iterator<Item = isize> {
    axes.iter().enumerate().scan(size, move |step, (position, axis)| {
        let stride = if moves(position) { *step } else { 0 };
        *step *= if moves(position) { axis.extent } else { 1 };
        Some(stride as isize)
    })
}

/// The kernel that copies an operand's elements to a stage, where they lie at `staged`.
fn gather(
    axes: &[Axis],
    stride: fn(&Axis) -> isize,
    staged: &[isize],
    size: usize,
    policy: Policy,
) -> Kernel {
    let moving = axes.iter().zip(staged).filter(|(_, dst)| **dst != 0);
    let axes = moving.map(|(axis, &dst)| Axis::new(axis.extent, stride(axis), dst)).collect();
    let Mapping { axes, itemsize, .. } = Mapping::of_axes(axes, size).with_runs_as_items();
    Kernel::cheapest(&axes, itemsize, Target::Stage, policy).1()
}

impl BlockConverter {
    /// The converter for a block, and its flush if the results are to be streamed from a stage.
    /// `factors` says whether scale and bias are arrays.
    pub fn new(
        block: &[Axis],
        sizes: [usize; 3],
        factors: [bool; 2],
        streams: bool,
        policy: Policy,
    ) -> (BlockConverter, Option<Flush>) {
        let [src_size, factor_size, dst_size] = sizes;
        let (mut axes, mut scatter, mut flush) = (Axes::from_slice(block), None, None);
        let (mut in_row, row_bytes) = destination_run(block, dst_size);
        let (staged, staged_bytes) = Flush::staged_axes(block, dst_size);
        if in_row < block.len() && row_bytes < LONG_ROW * dst_size {
            let mut outward = Axes::new();
            for (axis, stride) in axes.iter_mut().zip(packed(block, dst_size, |_| true)) {
                outward.push(Axis::new(axis.extent, stride, axis.dst));
                axis.dst = stride;
            }
            let Mapping { axes, itemsize, .. } =
                Mapping::of_axes(outward, dst_size).with_runs_as_items();
            (scatter, in_row) = (Some(Items::new(&axes, itemsize, false)), block.len());
        } else if streams && staged_bytes + LINE <= STAGED_BYTES {
            (axes, flush) = (staged, Some(Flush::new(block, dst_size, true)));
        }

        let mut gathers = [None, None, None];
        let mut shorten = |regular: usize| {
            let is_enough = regular >= in_row || count(&block[..regular]) >= LONG_ROW;
            in_row = if is_enough { in_row.min(regular) } else { in_row };
            (is_enough, in_row)
        };
        if let (false, in_row) = shorten(regular_axes(block, |axis| axis.src, src_size)) {
            // Rows lie apart as they do for a flush, where there is room for that.
            let mut own = Axes::from_slice(block);
            for (position, stride) in packed(block, src_size, |_| true).enumerate() {
                own[position].dst = if position < in_row { stride } else { 0 };
            }
            let staged: Vec<_> = match Flush::staged_axes(&own, src_size) {
                (padded, bytes) if bytes + LINE <= STAGED_BYTES => {
                    padded.iter().map(|axis| axis.dst).collect()
                }
                _ => packed(block, src_size, |_| true).collect(),
            };
            gathers[0] = Some(gather(block, |axis| axis.src, &staged, src_size, policy));
            axes.iter_mut().zip(staged).for_each(|(axis, stride)| axis.src = stride);
        }
        let mut spreads = [Spread::Number; 2];
        let strides: [fn(&Axis) -> isize; 2] = [|axis| axis.scale, |axis| axis.bias];
        for (which, stride) in strides.into_iter().enumerate().filter(|it| factors[it.0]) {
            let [uniform, each] = [0, factor_size].map(|size| regular_axes(block, stride, size));
            let (is_regular, in_row) = shorten(uniform.max(each));
            spreads[which] =
                if is_regular && uniform >= each { Spread::Uniform } else { Spread::Each };
            if !is_regular {
                let moves = |position: usize| position < in_row || stride(&block[position]) != 0;
                let staged: Vec<_> = packed(block, factor_size, moves).collect();
                gathers[1 + which] = Some(gather(block, stride, &staged, factor_size, policy));
                for (axis, stride) in axes.iter_mut().zip(staged) {
                    *[&mut axis.scale, &mut axis.bias][which] = stride;
                }
            }
        }
        let (row_length, rows) = (count(&axes[..in_row]), offsets(&axes[in_row..]));
        let group = match policy.streams {
            true => (GROUP_BYTES / src_size.max(dst_size)).min(ROW_LIMIT),
            // Nothing is prefetched, so only the size of a row's buffers limits a group.
            false => ROW_LIMIT,
        };
        (BlockConverter { sizes, gathers, scatter, spreads, row_length, rows, group }, flush)
    }

    /// # Safety
    /// As for [`Kernel::run`], with `factors` at the block's scale and bias where those are arrays.
    /// The converter has the planned sizes, and the stages are this thread's own.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(
        &self,
        converter: &Converter,
        (source, factors): (Source, [Source; 2]),
        to: *mut u8,
        stages: &mut Stages,
        prefetcher: &mut Prefetcher,
    ) {
        let mut operands = [source, factors[0], factors[1]];
        let stage = |number: usize| stages.start.wrapping_add(number * STAGED_BYTES + LINE);
        // SAFETY: the planner keeps a block small enough for a stage in the widest of its types.
        unsafe {
            for (number, gather) in self.gathers.iter().enumerate() {
                let (Some(gather), operand) = (gather, &mut operands[number]) else { continue };
                // Along an axis that it is broadcast on, an operand stays as it was gathered.
                if std::mem::replace(&mut stages.holds[number], operand.start) != operand.start {
                    gather.run::<V>(*operand, stage(number), prefetcher);
                }
                operand.start = stage(number);
            }
            let results = if self.scatter.is_some() { stage(3) } else { to };
            let operands = [operands[0].start, operands[1].start, operands[2].start];
            let looks_up = converter.suits_table() && self.spreads == [Spread::Number; 2];
            match self.sizes[1] {
                4 if looks_up => {
                    let table = stages.table.get_or_insert_with(|| Table::new::<V>(converter));
                    V::enabled(
                        #[inline(always)]
                        || self.look_up_rows::<V>(table, operands[0], results, prefetcher),
                    )
                }
                4 => V::enabled(
                    #[inline(always)]
                    || self.run_rows::<V, f32>(converter, operands, results, prefetcher),
                ),
                _ => V::enabled(
                    #[inline(always)]
                    || self.run_rows::<V, f64>(converter, operands, results, prefetcher),
                ),
            }
            if let Some(scatter) = &self.scatter {
                // With this end, the kernel reads nothing but the results themselves.
                let results = Source { start: results, end: results };
                scatter.run::<V>(results, to, &mut Prefetcher::default());
            }
        }
    }

    #[inline(always)]
    unsafe fn look_up_rows<V: Vector>(
        &self,
        table: &Table,
        src: *const u8,
        dst: *mut u8,
        prefetcher: &mut Prefetcher,
    ) {
        for row in &self.rows {
            for done in (0..self.row_length).step_by(self.group) {
                let count = self.group.min(self.row_length - done);
                // SAFETY: these elements are in a row of the block, which both operands hold.
                unsafe {
                    let (from, to) = (src.offset(row.src), dst.offset(row.dst));
                    V::look_up(table, from.add(done), to.add(2 * done), count);
                    prefetcher.advance::<V>(2 * count);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run_rows<V: Vector, F: Float>(
        &self,
        converter: &Converter,
        [src, scale, bias]: [*const u8; 3],
        dst: *mut u8,
        prefetcher: &mut Prefetcher,
    ) {
        let [src_size, factor_size, dst_size] = self.sizes;
        for row in &self.rows {
            let mut done = 0;
            while done < self.row_length {
                let factor = |spread, first: *const u8| match spread {
                    Spread::Number => RowFactor::Number,
                    Spread::Uniform => RowFactor::Uniform(first),
                    Spread::Each => RowFactor::Each(first.wrapping_add(done * factor_size)),
                };
                let factors = [
                    factor(self.spreads[0], scale.wrapping_offset(row.scale)),
                    factor(self.spreads[1], bias.wrapping_offset(row.bias)),
                ];
                let count = self.group.min(self.row_length - done);
                // SAFETY: these elements are in a row of the block, which every operand holds.
                unsafe {
                    let (from, to) = (src.offset(row.src), dst.offset(row.dst));
                    converter.run::<V, F>(
                        from.add(done * src_size),
                        to.add(done * dst_size),
                        count,
                        factors,
                    );
                    prefetcher.advance::<V>(count * dst_size);
                }
                done += count;
            }
        }
    }
}
