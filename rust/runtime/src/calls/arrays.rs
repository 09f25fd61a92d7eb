//! The arrays of one run: selections read, snapshots taken, and results written.

use std::borrow::Cow;
use std::fmt;

use anyhow::Result;
use hostline_layout::{cpu, may_share_bytes};
use smallvec::SmallVec;

use super::site::{Site, Source};
use super::{Mode, Output, scratch};
use crate::backend::cpu::{copy_on_host, run_pairs};
use crate::threads::lock;
use crate::transfer::{Pair, side};
use crate::{Backed, DType, Fault, Kind, Layout, Operand, Transfer, Tuple, View, require};

/// A dense copy up to this size is one `memmove`.
const UNPLANNED_BYTES: usize = 64 << 10;

/// The arrays of one side of a call.
pub type Views = SmallVec<[View; 2]>;

/// What a run's function reads.
#[derive(Clone, Default)]
pub(super) struct Args {
    pub views: Views,
    /// For each argument, whether it lies in the pinned staging to which a GPU has copied it.
    is_staged: SmallVec<[bool; 16]>,
}

/// Where a run's results go.
#[derive(Default)]
pub(super) struct Outputs {
    /// They have the results' shapes and types. In place or buffered, they are dense and writable.
    pub views: Views,
    /// `None` for an output that cannot be written at all.
    targets: SmallVec<[Option<Target>; 2]>,
}

struct Target {
    /// The slices that the result goes to, whose index cannot change. Without them it goes to its
    /// entry in `views`, or if that is a buffer, from there to the call's whole output.
    operand: Option<Box<Operand>>,
    /// Whether the result waits in `views` until the run has succeeded.
    is_buffered: bool,
}

impl Target {
    /// For a selection with a bad index, whose other slices still get `on_error`. A join writes
    /// that later, so the index and the count are copied now.
    fn out_of_range(selected: &Operand) -> Option<Target> {
        let selected = Backed::new(Cow::Borrowed(selected)).ok()?;
        let snapshot = selected.map_controls(&mut |control| duplicate(control, None)).ok()?;
        Some(Target { operand: Some(Box::new(snapshot)), is_buffered: false })
    }
}

/// Marks the error of an index or a count that is out of range.
#[derive(Debug)]
pub(super) struct BadSelection;

impl fmt::Display for BadSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the function was not run")
    }
}

impl std::error::Error for BadSelection {}

impl Args {
    /// Reads the arguments at the call's point in the stream.
    pub fn read(&mut self, site: &Site) -> Result<()> {
        let (mode, is_captured) = (site.options.mode, site.task.is_captured);
        for (arg, source) in lock(&site.args).iter() {
            let is_staged = *source != Source::Itself;
            // Unless the stream waits, its later work or the next replay can change the argument.
            let may_change = match mode {
                Mode::Blocking => false,
                Mode::JoinLater => !is_staged,
                Mode::Notify => !is_staged || is_captured,
            };
            if is_plain(arg) && !may_change {
                self.views.push(arg.view.clone().with_readonly(true));
                self.is_staged.push(is_staged);
                continue;
            }
            let slices = read_selection(arg, *source)?;
            let is_scattered = arg.selection.is_some()
                && (slices.selection.is_some() || !slices.view.layout().is_dense());
            let is_copied = may_change || is_scattered;
            let view = if is_copied { gather(slices, site.threads)? } else { slices.view };
            self.views.push(view.with_readonly(true));
            self.is_staged.push(is_staged && !is_copied);
        }
        Ok(())
    }

    /// Replaces the arguments that lie in staging with copies in ordinary memory.
    ///
    /// Staging cannot be given to a function that may keep it. A graph's next replay overwrites it,
    /// it counts towards the limit on pinned memory, and an upload from it could still be under way
    /// when another call gets it.
    pub fn copy_out_of_staging(&mut self, threads: Option<usize>) -> Result<()> {
        for (view, is_staged) in self.views.iter_mut().zip(&mut self.is_staged) {
            if std::mem::take(is_staged) {
                *view = duplicate(view, threads)?.with_readonly(true);
            }
        }
        Ok(())
    }
}

impl Outputs {
    /// Reads the outputs' selections at the call's point in the stream. After an error, the result
    /// can still be used to write `on_error`.
    pub fn read(site: &Site) -> (Outputs, Result<()>) {
        let (mut outputs, mut outcome) = (Outputs::default(), Ok(()));
        for (out, source) in &site.outs {
            let target = outputs.add_out(site, out, *source);
            if target.is_err() {
                outputs.views.push(out.operand.view.clone());
            }
            outputs.targets.push(target.map(Some).unwrap_or_else(|error| {
                outcome = Err(error);
                Target::out_of_range(&out.operand)
            }));
        }
        (outputs, outcome)
    }

    /// Zeroes the memory that a function in place is about to be given. It comes from a pool, so
    /// whatever the function left unwritten would otherwise show another call's bytes.
    pub fn clear(&self) {
        for view in self.views.iter().filter(|view| view.nbytes() > 0) {
            assert!(view.is_host() && view.layout().is_dense());
            // SAFETY: the view is dense host memory that only this run uses, and its function has
            // not started.
            unsafe { std::ptr::write_bytes(view.address() as *mut u8, 0, view.nbytes()) };
        }
    }

    fn add_out(&mut self, site: &Site, out: &Output, source: Source) -> Result<Target> {
        let in_place = site.options.in_place;
        let waits = source == Source::Itself && (in_place || site.options.mode == Mode::JoinLater);
        if is_plain(&out.operand) {
            let view = &out.operand.view;
            self.views.push(if waits {
                buffer(site, view.shape(), view.dtype())?
            } else {
                view.clone()
            });
            return Ok(Target { operand: None, is_buffered: waits });
        }
        let slices = read_selection(&out.operand, source)?;
        let is_buffered = waits || in_place && !slices.view.layout().is_dense();
        if !is_buffered && slices.selection.is_none() {
            self.views.push(slices.view);
            return Ok(Target { operand: None, is_buffered });
        }
        self.views.push(if is_buffered {
            buffer(site, &slices.shape(), slices.dtype())?
        } else {
            let layout = Layout::dense(&slices.shape(), slices.dtype().size())?;
            slices.view.with_layout(0, layout.to_broadcast())?.with_readonly(true)
        });
        Ok(Target { operand: Some(Box::new(slices)), is_buffered })
    }

    /// Copies results that have been checked. Only the thread that has claimed the run may call it.
    pub fn write_results(&self, results: &[View], threads: Option<usize>) -> Result<()> {
        let direct = |index: usize| {
            let target = self.targets[index].as_ref().filter(|target| !target.is_buffered);
            target.and_then(|target| target.operand.as_deref())
        };
        let written = |index: usize| direct(index).map_or(&self.views[index], |it| &it.view);
        // A function may return its arguments, which may be the outputs, in another order.
        let mut saved = Vec::new();
        if results.len() > 1 {
            let outs = Spans::new((0..results.len()).map(written));
            let save = |(index, result): (usize, &View)| {
                outs.overlaps(result, index).then(|| duplicate(result, threads)).transpose()
            };
            saved = results.iter().enumerate().map(save).collect::<Result<_>>()?;
        }
        for (index, result) in results.iter().enumerate() {
            let result = saved.get(index).and_then(Option::as_ref).unwrap_or(result);
            match direct(index) {
                Some(operand) => copy(result.clone().into(), operand.clone(), threads)?,
                None => copy_view(result, &self.views[index], threads)?,
            }
        }
        Ok(())
    }

    /// Writes buffered results or `on_error`: to the outputs that a GPU takes from staging if
    /// `staged`, and else to the user's host arrays, for which the stream must be waiting.
    pub fn finish(
        this: Option<&Outputs>,
        site: &Site,
        staged: bool,
        succeeded: bool,
    ) -> Result<()> {
        let outs = site.outs.iter().enumerate().filter(|it| staged != (it.1.1 == Source::Itself));
        for (index, (out, _)) in outs {
            let (target, view) = this.map(|it| (&it.targets[index], &it.views[index])).unzip();
            let target = target.and_then(Option::as_ref);
            let operand = || match target.zip(view) {
                Some((Target { operand: Some(slices), .. }, _)) => Some((**slices).clone()),
                Some((Target { is_buffered: false, .. }, view)) => Some(view.clone().into()),
                // A selection that was never read stays as it is.
                _ => out.operand.controls().next().is_none().then(|| out.operand.clone()),
            };
            if succeeded
                && let Some((Target { operand, is_buffered: true }, view)) = target.zip(view)
            {
                match operand {
                    Some(slices) => copy(view.clone().into(), (**slices).clone(), site.threads)?,
                    None => copy_view(view, &out.operand.view, site.threads)?,
                }
            } else if !succeeded
                && !staged
                && let Some((dst, element)) = operand().zip(out.error_element())
            {
                let filled = Transfer::fill(dst, &element)?.run_here(site.threads);
                // The run has already failed of any bad index, and the valid slices are written.
                filled.or_else(|it| if Kind::of(&it) == Kind::Index { Ok(()) } else { Err(it) })?;
            }
        }
        Ok(())
    }
}

/// Whether there is nothing to read or to resolve.
fn is_plain(operand: &Operand) -> bool {
    operand.selection.is_none() && !operand.view.buffer().is_deferred()
}

/// The slices that an operand selects now: a plain view, or a selection by a constant index.
fn read_selection(operand: &Operand, source: Source) -> Result<Operand> {
    let operand = Backed::new(Cow::Borrowed(operand))?.into_owned();
    if operand.selection.is_none() {
        return Ok(operand);
    }
    let view = operand.view.clone();
    let selection = side(&operand).selection.expect("it is a selection");
    let axis = selection.axis;
    let extent = if let Source::Selected { extent } = source { extent } else { view.shape()[axis] };
    assert!(operand.controls().all(View::is_host));
    // SAFETY: a host view is valid over its span.
    let (count, indices) = unsafe { cpu::read_selection(&selection, extent) }.map_err(|error| {
        let fault = Fault { kind: Kind::of(&error), message: format!("{error:#}") };
        anyhow::Error::new(BadSelection).context(fault)
    })?;
    let is_gathered = matches!(source, Source::Selected { .. }) || count == 0;
    let Some(indices) = indices.filter(|_| !is_gathered) else {
        return view.with_layout(0, view.layout().with_extent(axis, count)?).map(Operand::from);
    };
    Operand::take(view, axis, &Vec::from_iter(indices.into_iter().map(|index| index as i64)))
}

fn copy(src: Operand, dst: Operand, threads: Option<usize>) -> Result<()> {
    run_pairs(&[Pair { src, dst, convert: None }], None, threads, false)
}

/// Copies between host arrays of one shape and dtype. Planning would cost more than a small copy.
fn copy_view(src: &View, dst: &View, threads: Option<usize>) -> Result<()> {
    let is_dense = |view: &View| view.is_host() && view.layout().is_dense();
    let nbytes = dst.nbytes();
    if !(nbytes == src.nbytes() && nbytes <= UNPLANNED_BYTES && is_dense(src) && is_dense(dst)) {
        return copy_on_host(src, dst, threads);
    }
    // SAFETY: both views are that many bytes of live host memory. They may overlap.
    unsafe { std::ptr::copy(src.address() as *const u8, dst.address() as *mut u8, nbytes) };
    Ok(())
}

/// Memory in which a result waits until its run has succeeded.
fn buffer(site: &Site, shape: &[usize], dtype: DType) -> Result<View> {
    if let Some(function) = site.task.is_remote.then(|| site.task.function()).flatten() {
        let layout = Layout::dense(shape, dtype.size())?;
        if let Some(memory) = function.staging(layout.nbytes(), None) {
            return View::new(memory?, 0, layout, dtype);
        }
    }
    scratch::array(shape, dtype)
}

fn gather(slices: Operand, threads: Option<usize>) -> Result<View> {
    if slices.selection.is_none() {
        return duplicate(&slices.view, threads);
    }
    let dense = scratch::array(&slices.shape(), slices.dtype())?;
    copy(slices, dense.clone().into(), threads).map(|()| dense)
}

/// A dense copy of a host view.
pub fn duplicate(view: &View, threads: Option<usize>) -> Result<View> {
    let dense = scratch::array(view.shape(), view.dtype())?;
    copy_view(view, &dense, threads).map(|()| dense)
}

/// Arrays in the order of their addresses, each with its position and the furthest end so far.
struct Spans<'a>(Vec<(usize, usize, usize, &'a View)>);

fn span(view: &View) -> (usize, usize) {
    let span = view.layout().span();
    (view.address().wrapping_add_signed(span.start), view.address().wrapping_add_signed(span.end))
}

impl<'a> Spans<'a> {
    /// Past this many near neighbours, a copy costs less than the search.
    const MOST_COMPARED: usize = 8;

    fn new(views: impl Iterator<Item = &'a View>) -> Spans<'a> {
        let mut spans: Vec<_> =
            views.enumerate().map(|(at, view)| (span(view).0, span(view).1, at, view)).collect();
        spans.sort_unstable_by_key(|entry| entry.0);
        (1..spans.len()).for_each(|at| spans[at].1 = spans[at].1.max(spans[at - 1].1));
        Spans(spans)
    }

    /// Whether `view` may share bytes with an array whose position is below `before`.
    fn overlaps(&self, view: &View, before: usize) -> bool {
        let (start, end) = span(view);
        let candidates = self.0[..self.0.partition_point(|entry| entry.0 < end)].iter().rev();
        candidates.take_while(|entry| entry.1 > start).enumerate().any(
            |(count, &(.., at, other))| {
                count >= Self::MOST_COMPARED
                    || at < before
                        && may_share_bytes(
                            other.address(),
                            other.layout(),
                            view.address(),
                            view.layout(),
                        )
            },
        )
    }
}

pub(crate) fn check_results(results: &[View], outs: &[View]) -> Result<()> {
    require!(
        results.len() == outs.len(),
        Value,
        "it returned {} arrays, but the number of outputs is {}; return one for each",
        results.len(),
        outs.len()
    );
    for (index, (result, out)) in results.iter().zip(outs).enumerate() {
        require!(
            result.is_host(),
            Type,
            "result {index} is in a GPU's memory ({result}); return an array in host memory"
        );
        require!(
            result.dtype() == out.dtype(),
            Type,
            "result {index} has dtype {} but its output has {}; cast it with astype",
            result.dtype(),
            out.dtype()
        );
        require!(
            result.shape() == out.shape(),
            Value,
            "result {index} has shape {} but its output has {}; return an array of the output's \
             shape",
            Tuple(result.shape()),
            Tuple(out.shape())
        );
    }
    Ok(())
}
