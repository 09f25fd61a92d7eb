//! Chooses the kernels for one slice of a copy. A plan holds no address, so it serves every slice
//! of every pair that has the same layouts and alignments.

use std::sync::Arc;

use super::params::{Argument, DirectPlan, GROUP, MAX_COUNT, SECTOR, TilePlan};
use super::problem::{Position, Problem, alignment};
use super::tile;
use super::tiling::Tiling;
use crate::{Layout, Mapping, PlanCache};

/// Up to this many words, a direct kernel's few blocks end before a tile has crossed its barriers.
const SMALL: usize = 4096;
/// A tile's elements are gathered one by one, which costs a conversion more than the model says.
const TILED_CONVERSION_COST: f32 = 1.25;

/// A kernel's name, and the name of its version for batches. Conversions have no such version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kernel {
    pub single: &'static str,
    pub batch: Option<&'static str>,
}

macro_rules! copy_kernels {
    ($($name:literal),*) => {
        [$(Kernel {
            single: concat!("hostline_copy_", $name),
            batch: Some(concat!("hostline_copy_", $name, "_batch")),
        }),*]
    };
}

macro_rules! convert_kernel {
    ($name:literal) => {
        Kernel { single: concat!("hostline_convert_", $name), batch: None }
    };
}

/// Each list is indexed by the base-2 logarithm of the bytes in a word.
const DIRECT: [Kernel; 5] =
    copy_kernels!["direct_1", "direct_2", "direct_4", "direct_8", "direct_16"];
const TILED: [Kernel; 5] = copy_kernels!["tiled_1", "tiled_2", "tiled_4", "tiled_8", "tiled_16"];
const PACKED: [Kernel; 2] = copy_kernels!["packed_1", "packed_2"];
const CONVERT_TILED: [Kernel; 3] =
    [convert_kernel!("tiled_1"), convert_kernel!("tiled_2"), convert_kernel!("tiled_4")];

/// What a copy does to its elements, as far as that decides the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Copy,
    Convert,
    /// A conversion whose scale or bias varies within a slice. Such a slice has fewer than 2^31
    /// elements.
    ConvertVarying,
    /// A conversion whose arithmetic is float64.
    ConvertWide,
}

#[derive(Debug)]
pub struct Plan {
    /// If the slice is one plain copy, this is its size. It starts at the offsets of the first
    /// part.
    pub dense: Option<usize>,
    /// The parts may be launched in any order. A plan has several only if the slice has 2^31 words,
    /// or if some elements do not fill a group.
    pub parts: Vec<Part>,
}

#[derive(Debug)]
pub struct Part {
    pub kernel: Kernel,
    pub problem: Problem,
    /// Where factors vary, this numbers the part's first element in the destination's order.
    pub first: usize,
    pub loops: Loops,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is made once, and lives on the heap")]
pub enum Loops {
    Direct(DirectPlan),
    Tiled(TilePlan),
}

impl Loops {
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Loops::Direct(plan) => plan.as_bytes(),
            Loops::Tiled(plan) => plan.as_bytes(),
        }
    }
}

/// Returns the plan for a slice, from the cache if it is there. The layouts must have equal shapes
/// and not be empty, and `to` must not overlap itself.
pub fn plan(
    (src, from): (Position, &Layout),
    (dst, to): (Position, &Layout),
    operation: Operation,
) -> Arc<Plan> {
    static PLANS: PlanCache<Plan> = PlanCache::new();
    let [src, dst] =
        [src, dst].map(|it| Position { address: it.address % SECTOR, step: alignment(it.step) });
    let variant = [src.address, src.step, dst.address, dst.step, operation as usize];
    let variant = variant.into_iter().fold(0, |variant, part| variant << 8 | part as u64);
    PLANS.get(from, to, variant, || Plan::new(Mapping::new(from, to), src, dst, operation))
}

impl Plan {
    fn new(mapping: Mapping, src: Position, dst: Position, operation: Operation) -> Plan {
        let mut plan = Plan { dense: None, parts: Vec::new() };
        if operation == Operation::Copy {
            let mapping = mapping.with_runs_as_items();
            plan.dense = mapping.axes.is_empty().then_some(mapping.itemsize);
            plan.copy(Problem::copying(mapping, src, dst));
        } else {
            plan.convert(Problem::converting(mapping, src, dst), operation);
        }
        plan
    }

    fn copy(&mut self, problem: Problem) {
        let word = problem.dst.word.ilog2() as usize;
        match tile(&problem, || problem.direct_cost()) {
            Some((loops, packed)) => {
                let kernel = if packed { PACKED[word] } else { TILED[word] };
                self.parts.push(Part { kernel, problem, first: 0, loops: Loops::Tiled(loops) });
            }
            None => self.directly(DIRECT[word], problem, 0),
        }
    }

    fn convert(&mut self, problem: Problem, operation: Operation) {
        const GROUPS: Kernel = convert_kernel!("groups");
        const ELEMENTS: Kernel = convert_kernel!("elements");
        if operation == Operation::ConvertWide {
            return self.directly(convert_kernel!("wide"), problem, 0);
        }
        let count = problem.count();
        if problem.axes.len() == 1 && count > SMALL && !count.is_multiple_of(GROUP) {
            let [most, rest] = problem.split(count - count % GROUP);
            if let Some(groups) = most.in_groups() {
                self.directly(GROUPS, groups, 0);
                return self.directly(ELEMENTS, rest, most.count());
            }
        }
        let groups = problem.in_groups();
        let dst_span: isize = problem.axes.iter().map(|it| (it.extent as isize - 1) * it.dst).sum();
        let has_gaps = dst_span as usize != (count - 1) * problem.dst.word;
        let may_tile =
            problem.is_aligned() && !(operation == Operation::ConvertVarying && has_gaps);
        let to_beat = || groups.as_ref().unwrap_or(&problem).direct_cost() / TILED_CONVERSION_COST;
        match (may_tile.then(|| tile(&problem, to_beat)).flatten(), groups) {
            (Some((loops, _)), _) => {
                let kernel = CONVERT_TILED[problem.dst.word.ilog2() as usize];
                self.parts.push(Part { kernel, problem, first: 0, loops: Loops::Tiled(loops) });
            }
            (None, Some(groups)) => self.directly(GROUPS, groups, 0),
            (None, None) => self.directly(ELEMENTS, problem, 0),
        }
    }

    /// Halves the outermost axis until each part can number its words in 31 bits.
    fn directly(&mut self, kernel: Kernel, problem: Problem, first: usize) {
        if problem.count() > MAX_COUNT {
            let halves = problem.split(problem.outermost().extent / 2);
            return halves.into_iter().for_each(|half| self.directly(kernel, half, 0));
        }
        let loops = problem.axes.iter().map(|axis| (axis.extent, axis.src, axis.dst, 0)).collect();
        self.parts.push(Part { kernel, problem, first, loops: Loops::Direct(loops) });
    }
}

/// Returns the best tiled plan, if it costs less than `to_beat`.
fn tile(problem: &Problem, to_beat: impl FnOnce() -> f32) -> Option<(TilePlan, bool)> {
    let tiling = (problem.count() > SMALL).then(|| Tiling::best(problem))??;
    (tiling.cost < to_beat()).then(|| tile::plan(problem, &tiling))?
}
