//! Copies between the stream's GPU and memory that is across a bus: the host's, or another GPU's.
//!
//! The array on the stream's GPU is called *near*, and the other one *far*. The bus carries
//! stretches of the far array unchanged. The layout is changed on the GPU, where that is much
//! faster.

use anyhow::Result;
use hostline_layout::gpu::{Piece, Route};

use super::scratch::{self, Purpose};
use super::{Helper, kernels, pageable, peer};
use crate::backend::gpu::Enqueue;
use crate::{Layout, View};

/// The most that crosses the bus at once.
pub const PIECE_BYTES: usize = 32 << 20;
/// Up to this size, one kernel reads or writes the host directly, since a second operation would
/// cost more than it saves.
const UNSTAGED_BYTES: usize = 64 << 10;

/// One copy across the bus. The work that queues it keeps both arrays alive.
#[derive(Clone, Copy)]
pub(super) struct Crossing<'a> {
    pub far: &'a View,
    pub near: &'a View,
    /// Whether the far array is the source.
    pub inward: bool,
}

impl Crossing<'_> {
    pub(super) fn queue(self, work: &mut Enqueue) -> Result<()> {
        let (far, near) = (self.far, self.near);
        if far.buffer().is_pageable() {
            return pageable::queue(work, self);
        }
        if self.is_direct() {
            return self.queue_directly(work);
        }
        let route = Route::new(far.layout(), near.layout(), PIECE_BYTES);
        let largest = route.piece(0);
        let has_gaps = !largest.far.is_dense();
        if far.is_host() && has_gaps && !largest.repeats() {
            // Only a kernel can skip the gaps, and then it may as well do the rest.
            return self.queue_directly(work);
        }
        // Kernels do not touch another GPU's memory, so that GPU packs or unpacks its own array.
        let helper = (!far.is_host() && has_gaps).then(|| Helper::beside(work, far)).transpose()?;
        (0..route.piece_count()).map(|index| route.piece(index)).try_for_each(|piece| {
            let far = far.with_layout(piece.far_shift, piece.far.clone())?;
            self.queue_piece(work, &piece, &far, helper.as_ref())
        })
    }

    /// Moves one piece. `far` has the piece's far elements, is kept alive, and is not pageable.
    pub(super) fn queue_piece(
        self,
        work: &mut Enqueue,
        piece: &Piece,
        far: &View,
        helper: Option<&Helper>,
    ) -> Result<()> {
        let near = &self.near.with_layout(piece.near_shift, piece.near.clone())?;
        let whole = Crossing { far, near, ..self };
        if !piece.repeats() && whole.is_direct() {
            return whole.queue_directly(work);
        }
        let staging = scratch::take(work, Purpose::Device, far.nbytes())?;
        let staged = |layout: Layout| View::new(staging.clone(), 0, layout, far.dtype());
        let (packed, spread) = (&staged(piece.far.to_dense())?, &staged(piece.staged())?);
        let cross = |work: &mut Enqueue| match helper {
            None => Crossing { far, near: packed, ..self }.queue_directly(work),
            Some(helper) => {
                let seen_from_afar = Crossing { far: packed, near: far, inward: !self.inward };
                helper.run(work, |work| seen_from_afar.queue(work))
            }
        };
        if self.inward {
            cross(work)?;
            kernels::copy(work, spread, near)
        } else {
            kernels::copy(work, near, spread)?;
            cross(work)
        }
    }

    fn is_direct(self) -> bool {
        let is_dense = self.far.layout().is_dense() && self.near.layout().is_dense();
        is_dense || self.far.is_host() && self.near.nbytes() <= UNSTAGED_BYTES
    }

    fn queue_directly(self, work: &mut Enqueue) -> Result<()> {
        if !self.far.is_host() {
            return peer::queue(work, self);
        }
        let (src, dst) = if self.inward { (self.far, self.near) } else { (self.near, self.far) };
        kernels::copy(work, src, dst)
    }
}
