//! The parent's allocator for the shared file. A GPU can reach the blocks that are pinned.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::io::retry_on_intr;
use rustix::param::page_size;

use super::pages::{Extent, Pages, shortage};
use super::space::Space;
use super::wire::Array;
use crate::memory::slabs::{Class, Piece, Slabs};
use crate::memory::{Block, Supplier, check_shareable};
use crate::threads::lock;
use crate::threads::process::generation;
use crate::{Buffer, Device, Place, View, gpu};

pub(super) struct Arena {
    pub file: OwnedFd,
    space: Arc<Mutex<Space>>,
    slabs: Slabs<Slab>,
    is_closed: AtomicBool,
    /// The generation of the process that made it. See [`generation`].
    born: u32,
}

struct Slab {
    extent: Extent,
    block: Block,
}

/// The owner of a buffer in the arena. Dropping it returns the memory for reuse.
struct ArenaBlock {
    arena: Arc<Arena>,
    piece: Piece<Slab>,
    _share: Option<gpu::Quota>,
}

impl Arena {
    pub fn new() -> Result<Arc<Arena>> {
        let file = fs::memfd_create("hostline-isolated", MemfdFlags::CLOEXEC)?;
        let (slabs, is_closed) = Default::default();
        let space = Arc::new(Mutex::new(Space::starting_at(page_size())));
        Ok(Arc::new(Arena { file, space, slabs, is_closed, born: generation() }))
    }

    /// Maps the range that `take` picks. Its last `backed` bytes get their memory now, so that a
    /// shortage is an error here and not a SIGBUS later.
    pub fn map(
        &self,
        take: impl FnOnce(&mut Space) -> Extent,
        backed: usize,
    ) -> Result<(Extent, Pages)> {
        let extent @ Extent { nbytes, .. } = take(&mut lock(&self.space));
        let mapped = Pages::map(&self.file, extent);
        let pages = mapped.inspect_err(|_| lock(&self.space).put_back(extent))?;
        let pages = pages.returned_on_drop(self.space.clone());
        let (start, flags) = ((extent.start + nbytes - backed) as u64, FallocateFlags::empty());
        retry_on_intr(|| fs::fallocate(&self.file, flags, start, backed as u64))
            .map_err(shortage(nbytes))?;
        Ok((extent, pages))
    }

    /// Whether this process is a fork of the one that made the arena, and so must not use it.
    pub fn is_inherited(&self) -> bool {
        self.born != generation()
    }

    /// Allocates memory of unspecified contents. With a `context` the memory is pinned, and without
    /// one this makes no CUDA call.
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
        let block = Box::new(ArenaBlock { arena: self.clone(), piece, _share: share });
        // SAFETY: the block keeps at least `nbytes` bytes mapped at that address.
        Ok(unsafe { Buffer::owned(address, nbytes, Device::cpu().clone(), place, block) })
    }

    /// Whether a pinned block of this size can be had without pinning more memory.
    pub fn has_pinned(&self, nbytes: usize) -> bool {
        self.slabs.has_idle(Class::of(nbytes, true))
    }

    fn grow(&self, nbytes: usize, context: Option<&'static gpu::Context>) -> Result<Slab> {
        let nbytes = nbytes.next_multiple_of(page_size());
        check_shareable(nbytes)?;
        let (extent, pages) = self.map(|space| space.take(nbytes), nbytes)?;
        let mut block = Block { address: pages.address, capacity: nbytes, _owner: Box::new(pages) };
        if let Some(context) = context {
            block = context.pin(block)?;
        }
        Ok(Slab { extent, block })
    }

    /// Where the child finds a dense view, if it lies in this arena.
    pub fn locate(self: &Arc<Self>, view: &View) -> Option<Array> {
        let ArenaBlock { arena, piece, .. } = view.buffer().owner().downcast_ref::<ArenaBlock>()?;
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

    /// Frees the idle blocks, and until `reopen` also each block that is dropped.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.slabs.clear();
    }
}

impl Drop for ArenaBlock {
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
