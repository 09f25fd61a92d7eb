//! What a kind of device must provide to allocators.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::Result;

use crate::{Kind, Owner};

/// Memory from a supplier. Dropping it never blocks, and frees it once no GPU work can use it.
pub(crate) struct Block {
    pub address: usize,
    pub capacity: usize,
    pub _owner: Owner,
}

/// Any thread may call any method, also during a capture.
pub(crate) trait Supplier: Send + Sync {
    /// Exactly `nbytes` of the device's own memory, or of host memory that it reaches.
    fn allocate(&'static self, nbytes: usize, pinned: bool, zeroed: bool) -> Result<Block>;

    /// At least `nbytes` of the device's own memory, zeroed, and a descriptor that keeps it.
    fn create_shared(&'static self, nbytes: usize) -> Result<(OwnedFd, Block)>;

    /// Maps what [`Supplier::create_shared`] has made, in any process.
    fn map_shared(&'static self, file: BorrowedFd, capacity: usize) -> Result<Block>;

    /// Lets the device reach a block of host memory.
    fn pin(&'static self, block: Block) -> Result<Block>;

    /// Done on return, in the order of no stream.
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

    /// Waits until dropped memory is freed, and frees what is kept for later.
    fn trim(&'static self) -> Result<()>;
}

/// The error of a system call that makes or passes shared memory.
pub(crate) fn os_error(error: impl Into<io::Error>) -> anyhow::Error {
    let error = error.into();
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => Kind::Memory.error(
            "too many open files, of which a shareable buffer takes two; drop some buffers, or \
             raise the limit with `ulimit -n`",
        ),
        Some(libc::ENOMEM) => Kind::Memory.error("cannot map shared memory; free some"),
        _ => Kind::Runtime.error(format_args!("cannot share memory: {error}")),
    }
}
