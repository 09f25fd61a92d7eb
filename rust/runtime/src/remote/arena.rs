//! The parent's blocks of shared memory, which a GPU reaches too if they are pinned.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::io::retry_on_intr;
use rustix::param::page_size;

use super::pages::{Extent, Pages, shortage};
use super::wire::Array;
use crate::memory::slabs::{Class, Piece, Slabs};
use crate::memory::{Block, Supplier, check_shareable};
use crate::threads::process::generation;
use crate::{Buffer, Device, Place, View, gpu};

pub(super) struct Arena {
    pub file: OwnedFd,
    end: AtomicUsize,
    slabs: Slabs<Slab>,
    is_closed: AtomicBool,
    born: u32,
}

struct Slab {
    extent: Extent,
    block: Block,
}

struct Lease {
    arena: Arc<Arena>,
    piece: Piece<Slab>,
    _share: Option<gpu::Quota>,
}

impl Arena {
    pub fn new() -> Result<Arc<Arena>> {
        let file = fs::memfd_create("hostline-isolated", MemfdFlags::CLOEXEC)?;
        let (slabs, is_closed) = Default::default();
        Ok(Arc::new(Arena { file, end: page_size().into(), slabs, is_closed, born: generation() }))
    }

    /// Maps a range of the file that has never been used. Only its last `backed` bytes take memory
    /// before they are touched.
    pub fn extend(&self, nbytes: usize, backed: usize) -> Result<(Extent, Pages)> {
        let extent = Extent { start: self.end.fetch_add(nbytes, Ordering::Relaxed), nbytes };
        let pages = Pages::map(&self.file, extent)?.discarded_on_drop();
        let (start, flags) = ((extent.start + nbytes - backed) as u64, FallocateFlags::empty());
        retry_on_intr(|| fs::fallocate(&self.file, flags, start, backed as u64))
            .map_err(shortage(nbytes))?;
        Ok((extent, pages))
    }

    pub fn is_inherited(&self) -> bool {
        self.born != generation()
    }

    /// Memory of unspecified contents. Without a `context` it makes no CUDA call.
    pub fn allocate(
        self: &Arc<Self>,
        nbytes: usize,
        context: Option<&'static gpu::Context>,
    ) -> Result<Buffer> {
        let class = Class::of(nbytes, context.is_some());
        let share = context.map(|context| context.claim_staging(class.nbytes)).transpose()?;
        let piece = self.slabs.take(class, |nbytes| self.grow(nbytes, context))?;
        let address = piece.slab.block.address + piece.offset;
        let place = if class.pinned { Place::Pinned } else { Place::Host };
        let lease = Box::new(Lease { arena: self.clone(), piece, _share: share });
        // SAFETY: the lease holds a block of at least `nbytes` there.
        Ok(unsafe { Buffer::owned(address, nbytes, Device::cpu().clone(), place, lease) })
    }

    /// Whether so much pinned memory is idle.
    pub fn has_pinned(&self, nbytes: usize) -> bool {
        self.slabs.has_idle(Class::of(nbytes, true))
    }

    fn grow(&self, nbytes: usize, context: Option<&'static gpu::Context>) -> Result<Slab> {
        let nbytes = nbytes.next_multiple_of(page_size());
        check_shareable(nbytes)?;
        let (extent, pages) = self.extend(nbytes, nbytes)?;
        let mut block = Block { address: pages.address, capacity: nbytes, _owner: Box::new(pages) };
        if let Some(context) = context {
            block = context.pin(block)?;
        }
        Ok(Slab { extent, block })
    }

    /// Where the child finds a dense view, if it lies in this arena.
    pub fn locate(self: &Arc<Self>, view: &View) -> Option<Array> {
        let Lease { arena, piece, .. } = view.buffer().owner().downcast_ref::<Lease>()?;
        Arc::ptr_eq(arena, self).then(|| Array {
            extent: piece.slab.extent,
            offset: piece.offset + view.offset(),
            dtype: view.dtype(),
            shape: view.shape().into(),
        })
    }

    pub fn reopen(&self) {
        self.is_closed.store(false, Ordering::SeqCst);
    }

    /// From now on a block that comes back is freed.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.slabs.clear();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let arena = &self.arena;
        if !arena.is_inherited() {
            arena.slabs.put(self.piece.clone());
            if arena.is_closed.load(Ordering::SeqCst) {
                arena.slabs.clear();
            }
        }
    }
}
