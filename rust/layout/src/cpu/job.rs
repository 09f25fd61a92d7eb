//! Turns pairs into tasks, and shares all of their panels out among threads at once.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;
use std::ptr;

use anyhow::{Context, Result};
use smallvec::SmallVec;

use super::convert::Converter;
use super::memory::{self, HUGE_PAGE};
use super::plan::{Policy, SCRATCH_BYTES};
use super::select::{LastRead, Selected, select};
use super::task::{Arithmetic, Strided, Task};
use super::{HostMemory, Interrupt, burst, pool};
use crate::{Array, Conversion, Convert, Factor, Layout, Pair, Real, Shape, Typed};

/// The least and the most that a thread takes at a time. Between parts, callers take turns with
/// the helpers, and ask whether to stop.
const PART_BYTES: [usize; 2] = [64 << 10, 8 << 20];
/// Clearing fewer new bytes than this at once holds up nobody for long.
const POPULATED_BYTES: usize = 64 << 20;

type Tasks = SmallVec<[Task; 1]>;

/// Work that is checked and has its memory, and of which nothing is written yet.
#[derive(Default)]
pub struct Job {
    /// The phases run one after the other. The first rounds factors into temporaries, the second
    /// reads the sources, and the third writes out the temporaries of pairs that overlap.
    phases: [Tasks; 3],
    temporaries: Vec<HostMemory>,
}

impl Job {
    /// Checks the pairs and plans their tasks. `policy` is given the bytes that the whole job
    /// writes.
    ///
    /// # Safety
    /// As for [`super::copy_pairs`], until the job is dropped.
    pub unsafe fn prepare(
        &mut self,
        pairs: &[Pair],
        policy: impl Fn(usize) -> Policy,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let mut last_read = LastRead::default();
        if let [pair] = pairs {
            // SAFETY: the caller's conditions.
            let sides = unsafe { select(pair, &mut last_read, interrupt) }?;
            let policy = policy(sides[1].layout.nbytes());
            return self.add(pair, sides, policy, interrupt);
        }
        let mut selected = Vec::with_capacity(pairs.len());
        for (position, pair) in pairs.iter().enumerate() {
            // SAFETY: as above.
            let sides = unsafe { select(pair, &mut last_read, interrupt) };
            poll_now_and_then(position, interrupt)?;
            selected.push(sides.with_context(|| format!("pair {position} of the copy"))?);
        }
        let sizes = selected.iter().map(|[_, dst]| dst.layout.nbytes());
        let policy = policy(sizes.fold(0, usize::saturating_add));
        pairs.iter().zip(selected).enumerate().try_for_each(|(position, (pair, sides))| {
            poll_now_and_then(position, interrupt)?;
            self.add(pair, sides, policy, interrupt)
        })
    }

    fn add(
        &mut self,
        pair: &Pair,
        [src, dst]: [Selected; 2],
        policy: Policy,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        if dst.layout.is_empty() {
            return Ok(());
        }
        let convert = pair.convert.filter(|convert| {
            convert.scale.is_some() || convert.bias.is_some() || !convert.conversion.is_identity()
        });
        let arithmetic = convert.map(|it| self.arithmetic(pair, it, policy)).transpose()?;
        if !src.array.may_overlap(dst.array) || src.takes_other_slices_than(&dst, interrupt)? {
            self.phases[1].push(Task::new([src, dst], arithmetic, policy));
            return Ok(());
        }
        let is_in_place = ptr::eq(src.array.address, dst.array.address) && src.layout == dst.layout;
        if is_in_place && arithmetic.is_none() && src.indices.is_none() && dst.indices.is_none() {
            return Ok(());
        }
        let layout = dst.layout.to_dense();
        let between = self
            .temporary(&layout)
            .context("a copy between overlapping arrays needs a temporary")?;
        self.phases[1].push(Task::new([src, Selected::whole(between)], arithmetic, policy));
        self.phases[2].push(Task::new([Selected::whole(between), dst], None, policy));
        Ok(())
    }

    fn arithmetic(&mut self, pair: &Pair, convert: Convert, policy: Policy) -> Result<Arithmetic> {
        let mut factors = [None, None];
        for (strided, factor) in factors.iter_mut().zip([convert.scale, convert.bias]) {
            if let Some(Factor::Array(factor)) = factor {
                *strided =
                    Some(self.factor(pair, factor, convert.conversion.arithmetic(), policy)?);
            }
        }
        Ok(Arithmetic { converter: Converter::new(&convert), factors })
    }

    /// Prepares a scale or bias that is an array. Kernels read it in place, unless it has another
    /// type or the pair writes it.
    fn factor(&mut self, pair: &Pair, factor: Typed, to: Real, policy: Policy) -> Result<Strided> {
        let mut shape = Shape::from_slice(pair.dst.array.layout.shape());
        if let Some(selection) = pair.dst.selection {
            shape[selection.axis] = selection.limit;
        }
        let strided = |array: Array| {
            let strides = array.layout.broadcast_to(&shape)?.strides().into();
            Ok(Strided { source: array.into(), strides })
        };
        let (from, in_place) = (Real::of(factor.dtype)?, strided(factor.array)?);
        if from == to && !factor.array.may_overlap(pair.dst.array) {
            return Ok(in_place);
        }
        let distinct = factor.array.layout.without_repeats();
        let layout = Layout::dense(distinct.shape(), to.size())?;
        let rounded =
            self.temporary(&layout).context("a scale or bias of this type needs a temporary")?;
        let source = Selected { layout: Cow::Borrowed(&distinct), ..Selected::whole(factor.array) };
        let convert = Convert { conversion: Conversion { from, to }, scale: None, bias: None };
        let arithmetic = Arithmetic { converter: Converter::new(&convert), factors: [None, None] };
        let policy = Policy { streams: false, ..policy };
        self.phases[0].push(Task::new(
            [source, Selected::whole(rounded)],
            Some(arithmetic),
            policy,
        ));
        strided(rounded)
    }

    fn temporary<'a>(&mut self, layout: &'a Layout) -> Result<Array<'a>> {
        let memory = HostMemory::new(layout.nbytes(), false)?;
        let address = memory.as_ptr();
        self.temporaries.push(memory);
        Ok(Array { address, layout })
    }

    /// Gives the phases that have tasks, in the order in which they must run.
    pub fn phases(&self) -> impl Iterator<Item = &[Task]> {
        self.phases.iter().map(|tasks| &tasks[..]).filter(|tasks| !tasks.is_empty())
    }

    /// Runs the job. Any failure but an interruption comes before the first write.
    pub fn run(&self, threads: usize, interrupt: &mut Interrupt) -> Result<()> {
        let needs_scratch = self.phases().flatten().any(|task| task.plan.needs_scratch());
        with_scratch(needs_scratch, |scratch| {
            self.phases().try_for_each(|tasks| {
                let nbytes = tasks.iter().map(|task| task.nbytes).fold(0, usize::saturating_add);
                burst::with_threads(nbytes, threads, |threads| {
                    share_out(tasks, nbytes, threads, scratch, interrupt)
                })
            })
        })
    }
}

fn poll_now_and_then(pair: usize, interrupt: &mut Interrupt) -> Result<bool> {
    if pair % 256 == 255 { interrupt.poll() } else { Ok(false) }
}

/// Runs `tasks`, which move `nbytes` in all, on that many `threads`.
fn share_out(
    tasks: &[Task],
    nbytes: usize,
    threads: usize,
    scratch: *mut u8,
    interrupt: &mut Interrupt,
) -> Result<()> {
    // Runs from one cut up to the next.
    let run = |start: Cut, end: Cut, scratch| {
        for (index, task) in tasks.iter().enumerate().take(end.task + 1).skip(start.task) {
            let first = if index == start.task { start.panel } else { 0 };
            let last = if index == end.task { end.panel } else { task.panels() };
            // SAFETY: `prepare`'s caller vouches for the arrays, the task's are apart, its plan is
            // for this CPU, and each thread brings its own scratch.
            unsafe { (task.plan.set.run_blocks)(task, first..last, scratch) };
        }
    };
    if threads == 1 && nbytes <= PART_BYTES[1] {
        run(Cut::default(), Cut { task: tasks.len(), panel: 0 }, scratch);
        return Ok(());
    }
    for task in tasks {
        task.scatters.clone().map_or(Ok(()), |it| populate(it, threads, scratch, interrupt))?;
    }
    let (cuts, bounds) = cuts(tasks, threads);
    let run_part = |part: usize, scratch| run(cuts[part], cuts[part + 1], scratch);
    pool::run(&bounds, scratch, &run_part, interrupt)
}

/// Has the system back a large destination's pages first. One part of a copy may write a little to
/// each of a thousand huge pages, and clearing them all would take too long between two checks for
/// an interruption.
fn populate(
    addresses: Range<usize>,
    threads: usize,
    scratch: *mut u8,
    interrupt: &mut Interrupt,
) -> Result<()> {
    if addresses.len() < POPULATED_BYTES {
        return Ok(());
    }
    let pages = addresses.start.div_ceil(HUGE_PAGE)..addresses.end / HUGE_PAGE;
    let populate = |part: usize, _| memory::populate((pages.start + part) * HUGE_PAGE);
    let bounds = Vec::from_iter((0..=threads).map(|share| share * pages.len() / threads));
    pool::run(&bounds, scratch, &populate, interrupt)
}

/// A place among the panels of all tasks.
#[derive(Clone, Copy, Default)]
struct Cut {
    task: usize,
    panel: usize,
}

impl Cut {
    /// Moves on by whole panels, until it has passed `wanted` bytes or reached the end of the last
    /// task. Returns the bytes that it has passed.
    fn advance(&mut self, tasks: &[Task], wanted: usize) -> usize {
        let mut passed = 0;
        while let Some(task) = tasks.get(self.task).filter(|_| passed < wanted) {
            let panels = (wanted - passed).div_ceil(panel_bytes(task));
            let panels = panels.min(task.panels() - self.panel);
            passed += panels * panel_bytes(task);
            self.panel += panels;
            if self.panel == task.panels() {
                *self = Cut { task: self.task + 1, panel: 0 };
            }
        }
        passed
    }
}

/// What a panel counts as. However few its bytes, it costs a cache miss.
fn panel_bytes(task: &Task) -> usize {
    (task.nbytes / task.panels()).max(64)
}

/// Divides the tasks into an equal share for each thread, and each share into parts. Returns where
/// each part starts and the last ends, and the shares' bounds for [`pool::run`].
///
/// Every cut leaves lines unfinished, so a share's parts are long at first. They then shrink, so
/// that the threads finish together.
fn cuts(tasks: &[Task], threads: usize) -> (Vec<Cut>, Vec<usize>) {
    let sizes = tasks.iter().map(|task| panel_bytes(task) * task.panels());
    let mut left: usize = sizes.sum();
    let (mut cuts, mut bounds, mut at) = (vec![Cut::default()], vec![0], Cut::default());
    for later_shares in (0..threads).rev() {
        let for_later = left / (later_shares + 1) * later_shares;
        while left > for_later {
            let in_share = left - for_later;
            let half = in_share / 2;
            let wanted = if half < PART_BYTES[0] { in_share } else { half.min(PART_BYTES[1]) };
            left -= at.advance(tasks, wanted);
            cuts.push(at);
        }
        bounds.push(cuts.len() - 1);
    }
    (cuts, bounds)
}

/// Lends `work` this thread's scratch memory, or null where none is `needed`.
#[inline]
fn with_scratch(needed: bool, work: impl FnOnce(*mut u8) -> Result<()>) -> Result<()> {
    thread_local!(static SCRATCH: Cell<Option<HostMemory>> = const { Cell::new(None) });
    if !needed {
        return work(ptr::null_mut());
    }
    // A thread that is exiting has lost its own, and gets some for this copy.
    let kept = SCRATCH.try_with(Cell::take).ok().flatten();
    let scratch = kept.map_or_else(|| HostMemory::new(SCRATCH_BYTES, true), Ok)?;
    let result = work(scratch.as_ptr());
    _ = SCRATCH.try_with(|kept| kept.set(Some(scratch)));
    result
}
