//! Copies between a GPU and ordinary host memory, through two pinned slots. While one slot crosses
//! the bus, a worker packs or unpacks the other.
//!
//! The driver's own pageable copy would block the caller until the stream reaches it.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use hostline_layout::cpu;
use hostline_layout::gpu::Route;

use super::crossing::{Crossing, PIECE_BYTES};
use super::scratch::{self, Purpose};
use crate::backend::cpu::copy_on_host;
use crate::backend::gpu::Enqueue;
use crate::threads::{lock, pool};
use crate::{Buffer, View};

/// How many pieces a large copy is cut into. Packing the first piece overlaps with nothing, so more
/// pieces hide more of the work.
const PIECES: usize = 8;
/// A piece smaller than this costs more in waiting for the host than it hides.
const SMALLEST_PIECE: usize = 1 << 20;

struct Pipeline {
    host: View,
    route: Route,
    inward: bool,
    slots: Buffer,
    slot_bytes: usize,
    background: Mutex<Option<Receiver<Result<()>>>>,
}

pub(super) fn queue(work: &mut Enqueue, crossing: Crossing) -> Result<()> {
    cpu::settings()?;
    let Crossing { far, near, inward } = crossing;
    let piece_bytes = (far.nbytes() / PIECES).clamp(SMALLEST_PIECE, PIECE_BYTES);
    let route = Route::new(far.layout(), near.layout(), piece_bytes);
    let count = route.piece_count();
    let slot_bytes = route.piece(0).far.nbytes().next_multiple_of(scratch::ALIGNMENT);
    let slots = scratch::take(work, Purpose::Pinned, slot_bytes * count.min(2))?;
    let (host, background) = (far.clone(), Mutex::default());
    let pipeline = Arc::new(Pipeline { host, route, inward, slots, slot_bytes, background });
    for index in 0..count {
        let (piece, slot) = (pipeline.route.piece(index), pipeline.slot(index)?);
        let pipeline = pipeline.clone();
        if inward {
            work.on_host(move || pipeline.before_upload(index))?;
            crossing.queue_piece(work, &piece, &slot, None)?;
        } else {
            crossing.queue_piece(work, &piece, &slot, None)?;
            work.on_host(move || pipeline.after_download(index))?;
        }
    }
    Ok(())
}

/// The stream waits while `before_upload` or `after_download` runs, so the GPU is done with the
/// other slot by then.
impl Pipeline {
    fn before_upload(self: &Arc<Self>, index: usize) -> Result<()> {
        let packed = self.finish_background();
        if index + 1 < self.route.piece_count() {
            self.start_background(index + 1);
        }
        if index == 0 { self.move_on_host(0) } else { packed }
    }

    fn after_download(self: &Arc<Self>, index: usize) -> Result<()> {
        let unpacked = self.finish_background();
        if index + 1 < self.route.piece_count() {
            self.start_background(index);
            return unpacked;
        }
        unpacked.and(self.move_on_host(index))
    }

    fn start_background(self: &Arc<Self>, index: usize) {
        let (pipeline, (done, outcome)) = (self.clone(), mpsc::channel());
        *lock(&self.background) = Some(outcome);
        pool::spawn(move || _ = done.send(pipeline.move_on_host(index)));
    }

    fn finish_background(&self) -> Result<()> {
        let outcome = lock(&self.background).take();
        outcome.map_or(Ok(()), |outcome| outcome.recv()?)
    }

    fn move_on_host(&self, index: usize) -> Result<()> {
        let (piece, slot) = (self.route.piece(index), &self.slot(index)?);
        let host = &self.host.with_layout(piece.far_shift, piece.far)?;
        if self.inward { copy_on_host(host, slot, None) } else { copy_on_host(slot, host, None) }
    }

    fn slot(&self, index: usize) -> Result<View> {
        let layout = self.route.piece(index).far.to_dense();
        View::new(self.slots.clone(), index % 2 * self.slot_bytes, layout, self.host.dtype())
    }
}
