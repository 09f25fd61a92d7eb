//! A pair that is ready to run: one slice's plan, and the loops over slices around it.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::convert::Converter;
use super::kernels::{PAGE_BYTES, Source};
use super::plan::{Plan, Policy, Problem};
use super::select::Selected;
use super::simd::LINE;
use crate::{Offsets, PlanCache, Strides};

/// Scale or bias in the arithmetic's type, with a stride for each axis of the pair.
pub struct Strided {
    pub source: Source,
    pub strides: Strides,
}

/// What a conversion adds to a copy.
pub struct Arithmetic {
    pub converter: Converter,
    /// The scale and the bias, where they are arrays. The converter holds plain numbers itself.
    pub factors: [Option<Strided>; 2],
}

/// A loop over an axis that either side takes by an index.
struct Loop {
    extent: usize,
    strides: Offsets,
    /// The indices of the source and of the destination. A side that has none is taken in order.
    indices: [Option<Arc<Vec<isize>>>; 2],
}

pub struct Task {
    pub plan: Arc<Plan>,
    pub src: Source,
    pub dst: *mut u8,
    /// Scale and bias, where they are arrays.
    pub factors: [Source; 2],
    pub converter: Option<Converter>,
    loops: SmallVec<[Loop; 1]>,
    pub slices: usize,
    /// The bytes in each slice, where the slices are pages: short runs with no gaps on either side.
    pub page_bytes: Option<usize>,
    /// Whether slices share cache lines, so that a panel is best moved in all of them before the
    /// next is begun.
    interleaves: bool,
    /// The bytes in the source or in the destination, whichever is larger.
    pub nbytes: usize,
    /// The destination's addresses, if the task writes all of them and not in order. New pages
    /// among them are populated first.
    pub scatters: Option<Range<usize>>,
}

// SAFETY: threads share the addresses while the job waits for them. They write different blocks,
// except where a block was moved back. There, each thread's last write to a byte has the same value.
// No result depends on what another thread writes.
unsafe impl Sync for Task {}

impl Task {
    /// The sides have one shape, and are not empty.
    pub fn new(sides: [Selected; 2], arithmetic: Option<Arithmetic>, mut policy: Policy) -> Task {
        static PLANS: PlanCache<Plan> = PlanCache::new();
        let [mut src, mut dst] = sides;
        let nbytes = src.layout.nbytes().max(dst.layout.nbytes());
        let factors = arithmetic.as_ref().map_or(&[None, None], |it| &it.factors);
        let mut loops = SmallVec::<[Loop; 1]>::new();
        let mut axes = [&src, &dst].map(|side| side.indices.as_ref().map(|indices| indices.axis));
        axes[1] = axes[1].filter(|&axis| axes[0] != Some(axis));
        for axis in axes.into_iter().flatten() {
            let [scale, bias] =
                factors.each_ref().map(|it| it.as_ref().map_or(0, |it| it.strides[axis]));
            let (from, to) = (src.layout.strides()[axis], dst.layout.strides()[axis]);
            let extent = dst.layout.shape()[axis];
            let indices = [&mut src, &mut dst].map(|side| {
                side.layout = Cow::Owned(side.layout.first_slice(axis));
                side.indices.take_if(|indices| indices.axis == axis).map(|indices| indices.list)
            });
            loops.push(Loop {
                extent,
                strides: Offsets { src: from, dst: to, scale, bias },
                indices,
            });
        }

        // Small arrays have too few blocks to align, and so need only one plan.
        if dst.layout.nbytes() >= 64 << 10 {
            policy.misalignment = [&src, &dst].map(|side| side.array.address.addr() % LINE);
        }
        let problem = Problem {
            from: &src.layout,
            to: &dst.layout,
            factors: factors.each_ref().map(|it| it.as_ref().map(|it| &it.strides[..])),
            factor_size: arithmetic.as_ref().map(|it| it.converter.factor_size()),
        };
        let plan = || Plan::with_policy(&problem, policy);
        let plan = match policy.key() {
            Some(key) => PLANS.get_by(problem.from, problem.to, &problem.key(key), plan),
            None => Arc::new(plan()),
        };
        let is_short = |stride: isize| stride.unsigned_abs() < LINE;
        let span = dst.layout.span();
        let [start, end] = [span.start, span.end].map(|it| dst.array.address.wrapping_offset(it));
        let is_whole = plan.streams && loops.is_empty() && span.len() == dst.layout.nbytes();
        Task {
            scatters: (is_whole && !plan.blocks.axes.is_empty()).then(|| start.addr()..end.addr()),
            interleaves: !plan.streams
                && loops.iter().any(|it| is_short(it.strides.src) || is_short(it.strides.dst)),
            page_bytes: plan.single_run().filter(|it| !loops.is_empty() && PAGE_BYTES.contains(it)),
            plan,
            src: src.array.into(),
            dst: dst.array.address,
            factors: factors
                .each_ref()
                .map(|it| it.as_ref().map_or(Source::default(), |it| it.source)),
            converter: arithmetic.as_ref().map(|it| it.converter),
            slices: loops.iter().map(|it| it.extent).product(),
            loops,
            nbytes,
        }
    }

    /// Counts the panels of all slices. Threads take ranges of them.
    pub fn panels(&self) -> usize {
        self.slices * self.plan.panels
    }

    /// Which slice one of [`Task::panels`] is in, and which of the plan's panels it is.
    #[inline(always)]
    pub fn panel(&self, index: usize) -> (usize, usize) {
        if self.slices == 1 {
            (0, index)
        } else if self.interleaves {
            (index % self.slices, index / self.slices)
        } else {
            (index / self.plan.panels, index % self.plan.panels)
        }
    }

    /// Where the plan starts in a slice.
    #[inline(always)]
    pub fn slice(&self, index: usize) -> Offsets {
        self.plan.origin
            + match &self.loops[..] {
                [] => Offsets::default(),
                [only] => only.at(index),
                [inner, outer, ..] => {
                    inner.at(index % inner.extent) + outer.at(index / inner.extent)
                }
            }
    }
}

impl Loop {
    #[inline(always)]
    fn at(&self, position: usize) -> Offsets {
        let index = |side: usize| {
            self.indices[side].as_ref().map_or(position as isize, |list| list[position])
        };
        let (src, dst) = (index(0) * self.strides.src, index(1) * self.strides.dst);
        Offsets { src, dst, ..self.strides * position as isize }
    }
}
