//! Pools of pinned memory and of temporary device memory. The driver takes milliseconds to pin
//! memory and may block to unpin it, so blocks are kept for reuse.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

use super::memory::Memory;
use super::{Context, system};
use crate::memory::slabs::{Class, Piece, Slabs};
use crate::threads::wait;
use crate::{Buffer, Deadline, Device, Owner, Place, require, settings};

pub(super) struct Staging {
    pinned: Slabs<Memory>,
    device: Slabs<Memory>,
    pinned_in_use: AtomicUsize,
}

/// Counts pinned bytes against the limit until it is dropped.
pub(crate) struct Quota(&'static AtomicUsize, usize);

struct Pooled {
    pool: &'static Slabs<Memory>,
    piece: Piece<Memory>,
    _share: Option<Quota>,
}

impl Context {
    /// Returns temporary pinned or device memory, aligned to 256 bytes and with unspecified
    /// contents. It goes back to the pool when dropped, so work that uses it must keep it. This is
    /// legal during a capture.
    pub fn staging(&'static self, nbytes: usize, pinned: bool) -> Result<Buffer> {
        let share = pinned.then(|| self.claim_staging(Class::of(nbytes, true).nbytes));
        let (address, lease) = self.pooled(nbytes, pinned, share.transpose()?)?;
        let (device, place) = match pinned {
            true => (Device::cpu().clone(), Place::Pinned),
            false => (Device::gpu(self.index())?, Place::Device),
        };
        // SAFETY: the lease holds a block of at least `nbytes` there.
        Ok(unsafe { Buffer::owned(address, nbytes, device, place, lease) })
    }

    /// Takes at least `nbytes` from a pool. Returns their address, and an owner that gives them
    /// back.
    pub(super) fn pooled(
        &'static self,
        nbytes: usize,
        pinned: bool,
        share: Option<Quota>,
    ) -> Result<(usize, Owner)> {
        system::driver()?;
        let pool = if pinned { &self.staging.pinned } else { &self.staging.device };
        let piece = pool.take(Class::of(nbytes, pinned), |n| Memory::allocate(self, n, pinned))?;
        Ok((piece.slab.address + piece.offset, Box::new(Pooled { pool, piece, _share: share })))
    }

    /// Counts `nbytes` of pinned memory against the staging limit, and waits for room if need be. A
    /// GPU with no queued work is never refused, since waiting would free nothing.
    pub(crate) fn claim_staging(&'static self, nbytes: usize) -> Result<Quota> {
        let (limit, count) = (settings()?.staging_limit, &self.staging.pinned_in_use);
        let in_use = || count.load(Ordering::Relaxed);
        let has_room = || in_use() == 0 || in_use() + nbytes <= limit || !self.has_marks();
        require!(
            has_room() || wait::poll(Deadline::after(wait::PATIENCE), || Ok(has_room()))?,
            Memory,
            "queued work holds {} bytes of pinned staging, and {nbytes} more would pass the limit \
             of {limit}; synchronize, or raise HOSTLINE_STAGING_LIMIT",
            in_use()
        );
        count.fetch_add(nbytes, Ordering::Relaxed);
        Ok(Quota(count, nbytes))
    }
}

impl Staging {
    pub fn new() -> Result<Staging> {
        let pinned = Slabs::keeping(settings()?.pinned_pool);
        Ok(Staging { pinned, device: Slabs::default(), pinned_in_use: AtomicUsize::new(0) })
    }

    pub fn clear(&self) {
        self.pinned.clear();
        self.device.clear();
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        if system::is_open() {
            self.pool.put(self.piece.clone());
        }
    }
}
