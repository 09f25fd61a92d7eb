//! Device memory, pinned memory and shared memory from the driver.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context as _, Result};

use super::driver::StreamHandle;
use super::{Context, Driver, retire, system};
use crate::memory::{Block, HOST, Supplier};
use crate::threads::{callback, wait};
use crate::{Buffer, Deadline, Kind, Place};

impl Supplier for Context {
    fn allocate(&'static self, nbytes: usize, pinned: bool, zeroed: bool) -> Result<Block> {
        keep_within_cap()?;
        let (address, owner) = match pinned {
            true => self.pooled(nbytes, true, None)?,
            false => {
                Memory::allocate(self, nbytes, false).map(|it| (it.address, Box::new(it) as _))?
            }
        };
        if zeroed {
            // SAFETY: nobody else has the memory yet.
            unsafe { if pinned { HOST } else { self }.set(address, 0, nbytes)? };
        }
        Ok(Block { address, capacity: nbytes, _owner: owner })
    }

    fn create_shared(&'static self, nbytes: usize) -> Result<(OwnedFd, Block)> {
        keep_within_cap()?;
        let create = || self.driver().create_shared(self.index(), nbytes);
        let (file, capacity) = self.obtain(nbytes, "shareable memory on", create)?;
        let block = self.map_shared(file.as_fd(), capacity)?;
        // SAFETY: the block is new.
        unsafe { self.set(block.address, 0, capacity)? };
        Ok((file, block))
    }

    fn map_shared(&'static self, file: BorrowedFd, capacity: usize) -> Result<Block> {
        keep_within_cap()?;
        let _entered = self.enter_relaxed()?;
        let address = self.driver().map_shared(self.index(), file, capacity)?;
        // SAFETY: the reaper unmaps the range only after the block, which all work on it keeps, is
        // gone.
        Ok(self.block(address, capacity, move |it| unsafe { it.unmap_shared(address, capacity) }))
    }

    fn pin(&'static self, block: Block) -> Result<Block> {
        keep_within_cap()?;
        let Block { address, capacity, .. } = block;
        // SAFETY: the block is host memory, and stays until it is unpinned.
        let pin = || unsafe { self.driver().pin(self.index(), address, capacity) };
        self.obtain(capacity, "pinned memory for", pin)?;
        Ok(self.block(address, capacity, move |driver| {
            // SAFETY: the reaper runs this only after all work on the block has ended.
            unsafe { driver.unpin(address) };
            drop(block);
        }))
    }

    unsafe fn set(&self, address: usize, byte: u8, nbytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range. If the wait is interrupted, the free of the
        // memory comes later on the same stream.
        self.run_now(|stream| unsafe { self.driver().memset(stream, address, byte, nbytes) })
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        let (to, nbytes) = (bytes.as_mut_ptr() as usize, bytes.len());
        // SAFETY: the caller vouches for the range, and `run_now` waits for the copy.
        self.run_now(|stream| unsafe { self.driver().memcpy(stream, address, to, nbytes) })
    }

    fn run_later(&self, action: Box<dyn FnOnce() + Send>) {
        self.release(|_| action());
    }

    fn hold_lent(&self, nbytes: usize, then: Box<dyn FnOnce() + Send>) {
        Context::hold_lent(self, nbytes, then);
    }

    fn trim(&'static self) -> Result<()> {
        if !system::is_open() {
            return Ok(());
        }
        check_may_flush()?;
        self.run_completions();
        // The first flush returns lent pinned memory to the staging pool, and the second frees it.
        retire::flush()?;
        self.staging.clear();
        retire::flush()
    }
}

/// A flush can wait for every GPU, and a GPU may be waiting for the host function that asks.
fn check_may_flush() -> Result<()> {
    Context::all_open().try_for_each(|gpu| callback::check_may_wait("waiting", &gpu.streams.set))
}

/// Holds an allocation back while too much dropped memory has yet to be given back.
fn keep_within_cap() -> Result<()> {
    match retire::is_over_held_cap() && system::is_open() && !callback::in_callback() {
        true => retire::flush(),
        false => Ok(()),
    }
}

type Undo = Box<dyn FnOnce(&dyn Driver) + Send + Sync>;

/// Has the reaper undo a mapping or a registration when it is dropped. The number is its bytes.
struct Mapped(&'static Context, usize, Option<Undo>);

impl Drop for Mapped {
    fn drop(&mut self) {
        let (context, nbytes, undo) = (self.0, self.1, self.2.take().expect("it is dropped once"));
        context.release_when_quiet(nbytes, undo);
    }
}

impl Context {
    fn block(
        &'static self,
        address: usize,
        capacity: usize,
        undo: impl FnOnce(&dyn Driver) + Send + Sync + 'static,
    ) -> Block {
        Block { address, capacity, _owner: Box::new(Mapped(self, capacity, Some(Box::new(undo)))) }
    }

    /// Calls `queue` with the allocators' stream, and waits for the work that it queues there.
    fn run_now<T>(&self, queue: impl FnOnce(&StreamHandle) -> Result<T>) -> Result<T> {
        let _entered = self.enter_relaxed()?;
        let queued = queue(&self.memory_stream)?;
        wait::poll(Deadline::NEVER, || self.driver().is_idle(&self.memory_stream)).and(Ok(queued))
    }

    /// Returns the error that has killed the context, if one has.
    pub(crate) fn check_alive(&self) -> Result<()> {
        let _entered = self.enter_relaxed()?;
        self.driver().is_idle(&self.memory_stream).map(drop)
    }

    /// Runs an allocation with this context current. If memory is short, it frees what can be freed
    /// and tries once more.
    fn obtain<T>(
        &'static self,
        nbytes: usize,
        what: &str,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let _entered = self.enter_relaxed()?;
        let mut outcome = attempt();
        if outcome.as_ref().is_err_and(|error| Kind::of(error) == Kind::Memory)
            && check_may_flush().is_ok()
        {
            self.trim()?;
            outcome = attempt();
        }
        let (driver, index) = (system::driver_name(), self.index());
        outcome
            .with_context(|| format!("cannot allocate {nbytes} bytes of {what} {driver}:{index}"))
    }
}

/// One allocation from the driver. Drop it only once no work uses it.
pub(super) struct Memory {
    context: &'static Context,
    pub address: usize,
    nbytes: usize,
    source: Source,
}

/// The driver call that an allocation came from, which decides how it is freed.
#[derive(Clone, Copy)]
enum Source {
    Pinned,
    Pool,
    /// Device memory on a GPU that has no pool.
    Plain,
}

impl Memory {
    pub fn allocate(context: &'static Context, nbytes: usize, pinned: bool) -> Result<Memory> {
        let (driver, size) = (context.driver(), nbytes.max(1));
        let own = |source, address| Memory { context, address, nbytes: size, source };
        if pinned {
            let allocate = || Ok(own(Source::Pinned, driver.allocate_pinned(size)?));
            return context.obtain(nbytes, "pinned memory for", allocate);
        }
        let allocate = |stream: &_| {
            Ok(match driver.allocate_pooled(context.index(), stream, size)? {
                Some(address) => own(Source::Pool, address),
                None => own(Source::Plain, driver.allocate(size)?),
            })
        };
        context.obtain(nbytes, "memory on", || context.run_now(allocate))
    }

    pub fn zeroed(context: &'static Context, nbytes: usize, pinned: bool) -> Result<Memory> {
        let memory = Memory::allocate(context, nbytes, pinned)?;
        // SAFETY: nobody else has the memory yet.
        unsafe { if pinned { HOST } else { context }.set(memory.address, 0, nbytes)? };
        Ok(memory)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Memory { context, address, nbytes, source } = *self;
        // SAFETY: each call frees what its own kind of allocation gave, whose last holder is gone.
        unsafe {
            match source {
                Source::Pinned => {
                    context.release_when_quiet(nbytes, move |it| it.free_pinned(address))
                }
                Source::Plain => context.release_when_quiet(nbytes, move |it| _ = it.free(address)),
                Source::Pool => context.release_to_pool(address),
            }
        }
    }
}

impl Buffer {
    /// Whether this is host memory that kernels cannot use, so that copies of it go through pinned
    /// staging. For another library's memory the driver is asked, whatever that library claims.
    pub fn is_pageable(&self) -> bool {
        match self.is_foreign() {
            true => self.is_host() && !system::is_pinned(self.address(), self.nbytes()),
            false => self.place() == Place::Host,
        }
    }
}
