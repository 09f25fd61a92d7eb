//! Puts the loop over a pair's slices round their plan.

use std::sync::Arc;

use anyhow::Result;
use smallvec::SmallVec;

use super::Options;
use super::convert::Factors;
use super::params::{self, Divisor, Integers, MAX_COUNT, Slices, TASK_WORDS};
use super::plan::{Kernel, Loops, Operation, Part, Plan, plan};
use super::problem::Position;
use crate::{Count, Layout, Pair, Real, Side, Typed};

/// Where the destination has less than this between slices, neighbouring threads take
/// neighbouring slices, so that they share sectors.
const INTERLEAVED_BYTES: usize = 256;

pub type Jobs = SmallVec<[Job; 1]>;

/// One part of a plan, for as many slices as a kernel can number.
pub struct Job {
    pub slices: Slices,
    plan: Arc<Plan>,
    part: usize,
    pub conversion: Option<Box<params::Conversion>>,
}

impl Job {
    pub fn part(&self) -> &Part {
        &self.plan.parts[self.part]
    }

    pub fn kernel(&self) -> Kernel {
        self.part().kernel
    }

    pub fn tasks(&self) -> usize {
        let slices = self.slices.span.value as usize;
        match &self.part().loops {
            Loops::Direct(words) => (slices * words.count as usize).div_ceil(TASK_WORDS),
            Loops::Tiled(plan) => slices * plan.tiles.value as usize,
        }
    }

    /// The most bytes that the job can move.
    pub fn nbytes(&self) -> f32 {
        let problem = &self.part().problem;
        problem.bytes(problem.count()) * self.slices.span.value as f32
    }

    /// Returns the source, the destination and the size, if the job is a plain copy that needs no
    /// kernel.
    pub fn as_plain_copy(&self) -> Option<(usize, usize, usize)> {
        let Slices { src, dst, condition, selected, .. } = &self.slices;
        let nbytes = self.plan.dense.filter(|_| *selected == 0 && condition.address == 0)?;
        Some((src.address as usize, dst.address as usize, nbytes))
    }
}

/// One slice of a pair, or a box of it, with the selected axis left out.
#[derive(Clone)]
pub struct Slice {
    pub src: (Position, Layout),
    pub dst: (Position, Layout),
    pub factors: Option<Factors>,
}

pub fn add(pair: &Pair, options: &Options, jobs: &mut Jobs) -> Result<()> {
    let selection = pair.src.selection.or(pair.dst.selection);
    let (axis, limit) = (selection.map(|it| it.axis), selection.map_or(1, |it| it.limit));
    let is_fixed =
        |side: &Side| matches!(side.selection.and_then(|it| it.count), Some(Count::Fixed(_)));
    let slices = Slices {
        src: side(&pair.src, axis),
        dst: side(&pair.dst, axis),
        condition: options.condition.map(integers).unwrap_or_default(),
        status: options.status as u64,
        limit: limit as i64,
        first: 0,
        span: Divisor::new(1),
        selected: selection.is_some().into(),
        all: (is_fixed(&pair.src) || is_fixed(&pair.dst)).into(),
        inner: Divisor::new(1),
    };
    let placed = |side: &params::Side, layout: &Layout| {
        let position = Position { address: side.address as usize, step: side.stride as usize };
        (position, axis.map_or_else(|| layout.clone(), |axis| layout.without_axis(axis)))
    };
    let src = placed(&slices.src, pair.src.array.layout);
    let dst = placed(&slices.dst, pair.dst.array.layout);
    if dst.1.is_empty() {
        return Ok(());
    }
    let factors =
        pair.convert.map(|it| Factors::new(&it, dst.1.shape(), axis, limit)).transpose()?;
    add_slice(&Slice { src, dst, factors }, &slices, jobs)
}

fn side(side: &Side, axis: Option<usize>) -> params::Side {
    let (layout, selection) = (side.array.layout, side.selection.as_ref());
    let count = match selection.and_then(|it| it.count) {
        Some(Count::Read(count)) => integers(count),
        _ => Integers::default(),
    };
    params::Side {
        address: side.array.address.addr() as u64,
        extent: axis.map_or(1, |axis| layout.shape()[axis] as i64),
        stride: axis.map_or(0, |axis| layout.strides()[axis] as i64),
        index: selection.and_then(|it| it.index).map(integers).unwrap_or_default(),
        count,
    }
}

fn integers(Typed { array, dtype }: Typed) -> Integers {
    Integers {
        address: array.address.addr() as u64,
        stride: array.layout.strides().first().map_or(0, |&stride| stride as i64),
        size: dtype.size() as u32,
        is_signed: matches!(Real::of(dtype), Ok(Real::Int { signed: true, .. })).into(),
    }
}

fn add_slice(slice: &Slice, slices: &Slices, jobs: &mut Jobs) -> Result<()> {
    let Slice { src: (src, from), dst: (dst, to), factors } = slice;
    if factors.as_ref().is_some_and(Factors::vary) && to.count() > MAX_COUNT {
        return slice.halves()?.iter().try_for_each(|half| add_slice(half, slices, jobs));
    }
    let operation = factors.as_ref().map_or(Operation::Copy, Factors::operation);
    let plan = plan((*src, from), (*dst, to), operation);
    for (index, part) in plan.parts.iter().enumerate() {
        let mut slices = *slices;
        slices.src.address = src.address.wrapping_add_signed(part.problem.src.offset) as u64;
        slices.dst.address = dst.address.wrapping_add_signed(part.problem.dst.offset) as u64;
        let units = match &part.loops {
            Loops::Direct(words) => {
                slices.inner = Divisor::new(inner_words(part, slices.dst.stride as isize));
                words.count
            }
            Loops::Tiled(plan) => plan.tiles.value,
        };
        let (limit, most) = (slices.limit as usize, MAX_COUNT / units as usize);
        for first in (0..limit).step_by(most) {
            (slices.first, slices.span) = (first as i64, Divisor::new(most.min(limit - first)));
            let conversion = factors.as_ref().map(|it| Box::new(it.conversion(to, part)));
            jobs.push(Job { slices, plan: plan.clone(), part: index, conversion });
        }
    }
    Ok(())
}

/// How many words a direct kernel goes through before it turns to the next slice.
fn inner_words(part: &Part, step: isize) -> usize {
    let within = |axis: &&crate::Axis| (axis.dst as usize) < step.unsigned_abs();
    match step.unsigned_abs() {
        1..INTERLEAVED_BYTES => {
            part.problem.axes.iter().take_while(within).map(|it| it.extent).product()
        }
        _ => part.problem.count(),
    }
}

impl Slice {
    /// Cuts the longest axis in two.
    fn halves(&self) -> Result<[Slice; 2]> {
        let shape = self.dst.1.shape();
        let axis = (0..shape.len()).max_by_key(|&axis| shape[axis]).expect("it is large");
        let (middle, mut halves) = (shape[axis] / 2, [self.clone(), self.clone()]);
        for (half, range) in halves.iter_mut().zip([0..middle, middle..shape[axis]]) {
            let factors = half.factors.iter_mut().flat_map(Factors::arrays);
            for (position, layout) in [&mut half.src, &mut half.dst].into_iter().chain(factors) {
                let shift = range.start as isize * layout.strides()[axis];
                position.address = position.address.wrapping_add_signed(shift);
                *layout = layout.with_extent(axis, range.len())?;
            }
        }
        Ok(halves)
    }
}
