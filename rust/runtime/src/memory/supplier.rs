//! What a kind of device must provide to allocators.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::Result;

use crate::{Kind, Owner};

/// A range of memory from a supplier. Drop it only once no work uses it. The drop never blocks.
pub(crate) struct Block {
    pub address: usize,
    pub capacity: usize,
    pub _owner: Owner,
}

/// The source of one kind of device's memory. Any thread may call any method, also during a
/// capture.
pub(crate) trait Supplier: Send + Sync {
    /// Allocates exactly `nbytes` of the device's own memory, or with `pinned` of host memory that
    /// the device can reach.
    fn allocate(&'static self, nbytes: usize, pinned: bool, zeroed: bool) -> Result<Block>;

    /// Allocates at least `nbytes` of the device's own memory, zeroed, for sharing. The descriptor
    /// keeps the memory alive, and other processes can map it.
    fn create_shared(&'static self, nbytes: usize) -> Result<(OwnedFd, Block)>;

    /// Maps what [`Supplier::create_shared`] has made, in any process.
    fn map_shared(&'static self, file: BorrowedFd, capacity: usize) -> Result<Block>;

    /// Lets the device reach a block of host memory.
    fn pin(&'static self, block: Block) -> Result<Block>;

    /// Fills a range with one byte. It is done on return, and is ordered with no stream.
    ///
    /// # Safety
    /// The range is the device's own memory, and nothing else uses it.
    unsafe fn set(&self, address: usize, byte: u8, nbytes: usize) -> Result<()>;

    /// # Safety
    /// As for [`Supplier::set`].
    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()>;

    /// Runs `action` soon, on a thread that may call [`Supplier::set`] and [`Supplier::read`]. A
    /// drop needs this, since it can run where no driver call is allowed. It never blocks.
    fn run_later(&self, action: Box<dyn FnOnce() + Send>) {
        action();
    }

    /// Runs `then` once all the GPU work that is queued now has ended, other libraries' too. `then`
    /// owns `nbytes` of memory that [was lent](super::Loan). It never blocks.
    fn hold_lent(&self, _nbytes: usize, then: Box<dyn FnOnce() + Send>) {
        then();
    }

    /// Waits until all dropped memory has been freed, and frees the idle memory of the supplier's
    /// own pools.
    fn trim(&'static self) -> Result<()>;
}

/// Turns the error of a system call that makes or passes shared memory into one with a remedy.
pub(crate) fn os_error(error: impl Into<io::Error>) -> anyhow::Error {
    let error = error.into();
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => Kind::Memory.error(
            "too many open files (each shareable buffer takes two); drop some buffers, or raise \
             the limit with `ulimit -n`",
        ),
        Some(libc::ENOMEM) => {
            Kind::Memory.error("cannot map shared memory; free some memory, or ask for less")
        }
        _ => Kind::Runtime.error(format_args!("cannot share memory: {error}")),
    }
}
