//! Runs a range of a task's panels on one thread.

use std::iter::Enumerate;
use std::ops::Range;
use std::{mem, ptr};

use super::blocks::Place;
use super::convert::{STAGES, Stages};
use super::kernels::{Lines, Prefetcher, RowEnds, move_pages};
use super::plan::{BlockWork, Plan, STAGED_BYTES};
use super::simd::{LINE, Vector};
use super::task::Task;
use crate::Offsets;

/// # Safety
/// The CPU has `V`, and the task's plan was made for it. The task's arrays are valid, and what it
/// writes is apart from what it reads. `scratch` is this thread's own `SCRATCH_BYTES`, or anything
/// if the plan needs none.
pub unsafe fn run_blocks<V: Vector>(task: &Task, panels: Range<usize>, scratch: *mut u8) {
    // SAFETY: the caller's conditions.
    unsafe {
        match task.page_bytes {
            Some(size) => V::enabled(
                #[inline(always)]
                move || run_pages::<V>(task, panels, size),
            ),
            None => V::enabled(
                #[inline(always)]
                move || run_panels::<V>(task, panels, scratch),
            ),
        }
        if task.plan.streams {
            V::fence();
        }
    }
}

/// Runs a task whose slices are pages. Each slice has one panel, so the two have the same numbers.
#[inline(always)]
unsafe fn run_pages<V: Vector>(task: &Task, slices: Range<usize>, size: usize) {
    // SAFETY: the conditions of `run_blocks`, and the task says that each slice is such a run.
    unsafe {
        move_pages::<V>(
            task.src,
            slices,
            #[inline(always)]
            |slice| {
                let at = task.slice(slice);
                (task.src.at(at.src).start, task.dst.wrapping_offset(at.dst))
            },
            size,
            task.plan.streams,
        )
    }
}

#[inline(always)]
unsafe fn run_panels<V: Vector>(task: &Task, panels: Range<usize>, scratch: *mut u8) {
    let plan = &*task.plan;
    // What the stage holds is known by the place of its inputs.
    let (stage, mut staged) = (scratch.wrapping_add(LINE), None);
    let mut operands =
        Stages { start: scratch.wrapping_add(STAGED_BYTES), holds: [ptr::null(); 3], table: None };
    let carry = scratch.wrapping_add((1 + STAGES) * STAGED_BYTES);
    let walk = Walk::new(task, panels);
    let mut lead = plan.prefetch.as_ref().map(|prefetch| {
        let lines = |block: Block| prefetch.lines(task.src.at(block.at.src).start, block.slot > 0);
        let mut coming = walk.clone().skip(prefetch.blocks).map(lines);
        (coming.next().unwrap_or_default()[1], coming)
    });
    let mut prefetcher = Prefetcher::new(plan.prefetch.as_ref());
    for Block { at, slot, ends } in walk {
        if let Some((begun, coming)) = &mut lead {
            let [early, late]: [Lines; 2] = coming.next().unwrap_or_default();
            prefetcher.coming = [mem::replace(begun, late), early];
        }
        let (source, to) = (task.src.at(at.src), task.dst.wrapping_offset(at.dst));
        let (mut target, mut is_staged) = (to, false);
        if let Some(flush) = &plan.flush {
            flush.prefetch_ends::<V>(to, ends);
            // The blocks along an axis on which all inputs are broadcast are alike.
            let inputs = Offsets { dst: 0, ..at };
            (target, is_staged) = (stage, staged.replace(inputs) == Some(inputs));
        }
        // SAFETY: this is a block of the plan, which fits a stage if it is staged.
        // Scratch memory has a carried line for each row of a panel.
        unsafe {
            match (&plan.work, &task.converter) {
                _ if is_staged => {}
                (BlockWork::Move(kernel), _) => kernel.run::<V>(source, target, &mut prefetcher),
                (BlockWork::Convert(block), Some(converter)) => {
                    let factors = [task.factors[0].at(at.scale), task.factors[1].at(at.bias)];
                    block.run::<V>(
                        converter,
                        (source, factors),
                        target,
                        &mut operands,
                        &mut prefetcher,
                    )
                }
                (BlockWork::Convert(_), None) => unreachable!("the plan is for its task"),
            }
            if let Some(flush) = &plan.flush {
                let carry = carry.add(slot * flush.carry_bytes());
                flush.run::<V>(stage, carry, to, ends, &mut prefetcher);
            }
            prefetcher.drain::<V>();
        }
    }
}

struct Block {
    at: Offsets,
    /// The block's number within its panel.
    slot: usize,
    ends: RowEnds,
}

#[derive(Clone, Default)]
struct Panel {
    slice: usize,
    place: Place,
    /// The panel has these blocks, by their numbers along the source.
    blocks: Range<usize>,
}

/// The blocks of a range of panels, in order.
#[derive(Clone)]
struct Walk<'a> {
    task: &'a Task,
    /// The panels after the one in `upcoming`.
    panels: Range<usize>,
    upcoming: Option<Panel>,
    /// The current panel's place, the rest of its blocks, and their ends.
    at: Offsets,
    blocks: Enumerate<Range<usize>>,
    ends: RowEnds,
}

impl Walk<'_> {
    #[inline(always)]
    fn new(task: &Task, panels: Range<usize>) -> Walk<'_> {
        let (at, ends) = Default::default();
        let mut walk = Walk { task, panels, upcoming: None, at, blocks: (0..0).enumerate(), ends };
        walk.upcoming = walk.next_panel();
        walk
    }

    #[inline(always)]
    fn next_panel(&mut self) -> Option<Panel> {
        let (slice, index) = self.task.panel(self.panels.next()?);
        let (mut place, blocks) = self.task.plan.blocks.panel(index);
        place.at = place.at + self.task.slice(slice);
        Some(Panel { slice, place, blocks })
    }
}

impl Iterator for Walk<'_> {
    type Item = Block;

    #[inline(always)]
    fn next(&mut self) -> Option<Block> {
        let plan = &*self.task.plan;
        if self.blocks.len() == 0 {
            let panel = self.upcoming.take()?;
            self.upcoming = self.next_panel();
            let next = self.upcoming.as_ref().filter(|next| next.slice == panel.slice);
            self.ends =
                row_ends(plan, panel.place, next.map(|next| next.place), self.ends.is_continued);
            (self.at, self.blocks) = (panel.place.at, panel.blocks.enumerate());
        }
        let (slot, index) = self.blocks.next()?;
        Some(Block {
            at: self.at + plan.blocks.along_source.place(index).at,
            slot,
            ends: self.ends,
        })
    }
}

#[inline(always)]
fn row_ends(plan: &Plan, panel: Place, next: Option<Place>, continues: bool) -> RowEnds {
    let row_bytes = match &plan.flush {
        Some(flush) if flush.streams => flush.row_bytes,
        _ => return RowEnds::default(),
    };
    if plan.blocks.across.first_step() != Some(row_bytes as isize) {
        return RowEnds::default();
    }
    let follows =
        |next: Place| next.at.dst + next.moved_back as isize == panel.at.dst + row_bytes as isize;
    // A row that began in the middle of a line must have reached the end of it.
    let is_aligned = continues || row_bytes - panel.moved_back >= LINE;
    RowEnds {
        repeated: panel.moved_back,
        continues,
        is_continued: is_aligned && next.is_some_and(follows),
    }
}
