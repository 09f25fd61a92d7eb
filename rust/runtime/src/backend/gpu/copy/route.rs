//! Finds a way for each pair of a transfer that is more than one plain copy.
//!
//! Kernels take the pairs that they reach, all at once, and the CPU takes those that lie in the
//! host. Any other pair is split in two at a dense temporary, so that each half is of one of those
//! kinds, or is a plain copy.

use std::collections::HashMap;

use anyhow::Result;
use hostline_layout::{Conversion, Real};

use super::kernels::{self, overlap};
use super::scratch::{self, Purpose};
use super::{Helper, OnFailure, copy, is_in_reach, is_local};
use crate::backend::cpu::run_pairs;
use crate::backend::gpu::Enqueue;
use crate::transfer::{Convert, Operand, Pair};
use crate::{DType, Layout, View};

/// In a transfer larger than this, so many blocks read the index or the count that it pays to copy
/// that to the GPU first.
const PINNED_CONTROL_BYTES: usize = 1 << 20;

/// Queues pairs on one GPU's stream. The caller keeps all their arrays alive.
pub(super) struct Router<'a> {
    on_failure: &'a OnFailure,
    status: usize,
    /// The small arrays that have been brought to where they are read. Pairs often share them.
    brought: HashMap<(usize, Layout, DType, Destination), View>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Destination {
    Host,
    Gpu(DType),
}

impl<'a> Router<'a> {
    /// `status` is the address of the word in which kernels report a bad index or count. It may be
    /// 0 if no pair can fail.
    pub fn new(on_failure: &'a OnFailure, status: usize) -> Router<'a> {
        Router { on_failure, status, brought: HashMap::new() }
    }

    pub fn queue(
        &mut self,
        work: &mut Enqueue,
        pairs: &[Pair],
        condition: Option<&View>,
    ) -> Result<()> {
        let nbytes = pairs.iter().map(|pair| pair.dst.nbytes()).fold(0, usize::saturating_add);
        let (mut on_host, mut in_reach) = (Vec::new(), Vec::with_capacity(pairs.len()));
        for pair in pairs {
            let (src, dst) = (&pair.src.view, &pair.dst.view);
            if src.is_host() && dst.is_host() {
                let mut bring = |view: &View| self.on_host(work, view);
                on_host.push(pair.map_controls(&mut bring)?.map_factors(&mut bring)?);
            } else if !is_local(work, src) && !is_local(work, dst) {
                let helper = Helper::beside(work, if dst.is_host() { src } else { dst })?;
                let mut router = Router::new(self.on_failure, self.status);
                helper
                    .run(work, |work| router.queue(work, std::slice::from_ref(pair), condition))?;
            } else {
                let pair = self.with_inputs_on_gpu(work, pair)?;
                if [&pair.src.view, &pair.dst.view].iter().all(|view| is_in_reach(work, view)) {
                    let mut bring =
                        |view: &View| self.control_on_gpu(work, view, Some(dst), nbytes);
                    in_reach.push(pair.map_controls(&mut bring)?);
                } else {
                    self.split(work, pair, condition)?;
                }
            }
        }
        if !in_reach.is_empty() {
            let condition =
                condition.map(|it| self.control_on_gpu(work, it, None, nbytes)).transpose()?;
            kernels::queue(work, &in_reach, condition.as_ref(), self.status)?;
        }
        if on_host.is_empty() {
            return Ok(());
        }
        hostline_layout::cpu::settings()?;
        let condition = condition.map(|flag| self.on_host(work, flag)).transpose()?;
        let on_failure = self.on_failure.clone();
        work.on_host(move || {
            run_pairs(&on_host, condition.as_ref(), None, false).unwrap_or_else(&*on_failure);
            Ok(())
        })
    }

    /// Splits a pair that has one array on this GPU and the other out of its kernels' reach. Any
    /// conversion is done by the half on this GPU.
    fn split(&mut self, work: &mut Enqueue, pair: Pair, condition: Option<&View>) -> Result<()> {
        if pair.is_plain() && condition.is_none() {
            return copy(work, &pair.src.view, &pair.dst.view);
        }
        let Pair { src, dst, convert } = pair;
        let inward = is_local(work, &dst.view);
        let far = if inward { &src } else { &dst };
        // If all of the far array moves, a plain copy across the bus is the fastest way. Otherwise
        // the CPU or GPU that holds it picks the slices, and leaves them in pinned memory.
        let is_counted = src.read_count().or(dst.read_count()).is_some();
        let is_whole = far.selection.is_none() && !is_counted && condition.is_none();
        let purpose = if is_whole { Purpose::Split } else { Purpose::PinnedSplit };
        let layout = Layout::dense(&far.shape(), far.dtype().size())?;
        let middle =
            View::new(scratch::take(work, purpose, layout.nbytes())?, 0, layout, far.dtype())?;
        let like = |other: &Operand| match is_whole {
            true => middle.clone().into(),
            false => other.counterpart(middle.clone()),
        };
        let (first, second) = if inward { (None, convert) } else { (convert, None) };
        let first = Pair { src: src.clone(), dst: like(&dst), convert: first };
        let second = Pair { src: like(&src), dst, convert: second };
        [first, second].into_iter().try_for_each(|half| self.queue(work, &[half], condition))
    }

    /// Returns the pair with its scale, its bias and any constant source copied to where the
    /// kernels need them.
    fn with_inputs_on_gpu(&mut self, work: &mut Enqueue, pair: &Pair) -> Result<Pair> {
        let is_wide = pair.convert.as_ref().is_some_and(|convert| convert.conversion.is_wide());
        let mut ready = pair.clone().map_factors(&mut |view| {
            let dtype = DType::parse(if is_wide { "float64" } else { "float32" })?;
            let suits = view.dtype() == dtype && is_local(work, view) && is_aligned(view);
            match suits && !overlap(view, &pair.dst.view) {
                true => Ok(view.clone()),
                false => self.bring(work, view, Destination::Gpu(dtype)),
            }
        })?;
        let src = &mut ready.src.view;
        if src.constant_bytes().is_some() {
            *src = self.bring(work, src, Destination::Gpu(src.dtype()))?;
        }
        Ok(ready)
    }

    /// Returns an index, a count or a condition in a place where kernels can read it quickly. Its
    /// transfer moves `nbytes`, and writes to `written`.
    fn control_on_gpu(
        &mut self,
        work: &mut Enqueue,
        view: &View,
        written: Option<&View>,
        nbytes: usize,
    ) -> Result<View> {
        let is_near =
            is_local(work, view) || (nbytes <= PINNED_CONTROL_BYTES && is_in_reach(work, view));
        match is_near && is_aligned(view) && !written.is_some_and(|dst| overlap(view, dst)) {
            true => Ok(view.clone()),
            false => self.bring(work, view, Destination::Gpu(view.dtype())),
        }
    }

    fn on_host(&mut self, work: &mut Enqueue, view: &View) -> Result<View> {
        if view.is_host() { Ok(view.clone()) } else { self.bring(work, view, Destination::Host) }
    }

    /// Returns an aligned copy of `view` that is made at this point of the stream. Elements that a
    /// zero stride repeats are copied once.
    fn bring(&mut self, work: &mut Enqueue, view: &View, to: Destination) -> Result<View> {
        let key = (view.address(), view.layout().clone(), view.dtype(), to);
        if let Some(brought) = self.brought.get(&key) {
            return Ok(brought.clone());
        }
        let distinct = view.with_layout(0, view.layout().without_repeats())?;
        let dtype = if let Destination::Gpu(dtype) = to { dtype } else { view.dtype() };
        let layout = Layout::dense(distinct.shape(), dtype.size())?;
        let memory = work.context().staging(layout.nbytes(), to == Destination::Host)?;
        work.keep_buffer(&memory)?;
        let dense = View::new(memory, 0, layout, dtype)?;
        if dtype == view.dtype() {
            copy(work, &distinct, &dense)?;
        } else {
            let conversion = Conversion { from: Real::of(view.dtype())?, to: Real::of(dtype)? };
            let convert = Some(Convert { conversion, factors: [None, None] }.into());
            self.queue(work, &[Pair { convert, ..Pair::plain(&distinct, &dense) }], None)?;
        }
        let brought = dense.with_layout(0, dense.layout().broadcast_to(view.shape())?)?;
        Ok(self.brought.entry(key).or_insert(brought).clone())
    }
}

fn is_aligned(view: &View) -> bool {
    let places =
        view.layout().strides().iter().fold(view.address(), |bits, &it| bits | it as usize);
    places.is_multiple_of(view.dtype().size())
}
