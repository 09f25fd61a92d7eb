//! The memory traffic around a block: fetching the one after it, and writing out the one before.
//!
//! A kernel reports its progress, and the pipeline keeps pace with it in small chunks. Reading,
//! shuffling and writing then overlap, where one after the other they would add up.

use super::flush::PendingFlush;
use super::prefetch::Lines;
use crate::cpu::simd::Vector;

/// Bytes of a block between chunks. Smaller ones overlap better, and cost more calls.
pub const CHUNK: usize = 2048;

#[derive(Default)]
pub struct Pipeline<'a> {
    /// Lines of coming blocks that have not been asked for, in order.
    pub coming: [Lines<'a>; 2],
    /// Lines to ask for in each `CHUNK`.
    pub pace: usize,
    pub flushing: Option<PendingFlush<'a>>,
    /// Bytes that the kernel has moved since the last chunk.
    pub progress: usize,
}

impl Pipeline<'_> {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.coming.iter().all(|lines| lines.offsets.is_empty()) && self.flushing.is_none()
    }

    /// # Safety
    /// The CPU has `V`.
    #[inline(always)]
    pub unsafe fn advance<V: Vector>(&mut self, moved: usize) {
        self.progress += moved;
        if self.progress >= CHUNK && !self.is_idle() {
            let chunks = self.progress / CHUNK;
            self.progress %= CHUNK;
            // SAFETY: the caller's condition.
            unsafe { self.issue::<V>(chunks) }
        }
    }

    /// # Safety
    /// The CPU has `V`.
    #[inline(always)]
    pub unsafe fn drain<V: Vector>(&mut self) {
        if !self.is_idle() {
            // SAFETY: the caller's condition.
            unsafe { self.issue::<V>(usize::MAX) }
        }
    }

    /// All kernels share one copy of the work.
    #[inline(always)]
    unsafe fn issue<V: Vector>(&mut self, chunks: usize) {
        // SAFETY: the CPU has `V`, and a prefetch takes any address.
        unsafe {
            V::enabled(
                #[inline(always)]
                move || {
                    for _ in 0..chunks {
                        let lines =
                            &mut self.coming[usize::from(self.coming[0].offsets.is_empty())];
                        let (now, later) =
                            lines.offsets.split_at(self.pace.min(lines.offsets.len()));
                        for &offset in now {
                            V::prefetch(lines.source.wrapping_offset(offset));
                        }
                        lines.offsets = later;
                        if let Some(flushing) = &mut self.flushing
                            && flushing.write::<V>()
                        {
                            self.flushing = None;
                        }
                        if self.is_idle() {
                            break;
                        }
                    }
                },
            )
        }
    }
}
