//! Ordinary host memory for arrays.

use std::ptr::NonNull;

use anyhow::Result;

use crate::fail;

const ALIGNMENT: usize = 64;
pub const HUGE_PAGE: usize = 2 << 20;

/// Owns bytes that are aligned to 64. Any thread may use or drop it.
///
/// They come from `malloc`, which hands out recently freed blocks again without page faults, and
/// zeroes large ones lazily.
#[derive(Debug)]
pub struct HostMemory {
    block: NonNull<u8>,
    padding: usize,
}

// SAFETY: the block belongs to no thread, and this type never touches its contents.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub fn new(nbytes: usize, zeroed: bool) -> Result<HostMemory> {
        let large = nbytes >= 2 * HUGE_PAGE;
        let alignment = if large { HUGE_PAGE } else { ALIGNMENT };
        let size = nbytes.saturating_add(alignment);
        // SAFETY: both take any size, and return null where they cannot serve it.
        let block = unsafe { if zeroed { libc::calloc(size, 1) } else { libc::malloc(size) } };
        let Some(block) = NonNull::new(block.cast::<u8>()) else {
            fail!(
                Memory,
                "cannot allocate {nbytes} bytes of host memory; free some, or ask for less"
            )
        };
        let memory = HostMemory { block, padding: block.align_offset(alignment) };
        if large {
            // SAFETY: the range lies in the block, and the advice changes no contents. A kernel
            // that refuses it serves small pages.
            unsafe { libc::madvise(memory.as_ptr().cast(), nbytes, libc::MADV_HUGEPAGE) };
        }
        Ok(memory)
    }

    /// Never null, and valid until this is dropped.
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.as_ptr().wrapping_add(self.padding)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: the block came from `malloc` or `calloc`, and is freed only here.
        unsafe { libc::free(self.block.as_ptr().cast()) };
    }
}

/// Has the system back the page that starts at `address`, of whichever size, as a write would.
pub fn populate(address: usize) {
    // SAFETY: the advice changes no contents, and is refused where it cannot be followed.
    unsafe { libc::madvise(address as *mut _, 1, libc::MADV_POPULATE_WRITE) };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    #[test]
    fn memory_is_aligned_and_zeroed_when_asked() {
        for nbytes in [0, 1, 1000, 5 << 20] {
            // SAFETY: the temporary owns that many bytes until the statement ends.
            unsafe { HostMemory::new(nbytes, false).unwrap().as_ptr().write_bytes(7, nbytes) };
            let memory = HostMemory::new(nbytes, true).unwrap();
            assert_eq!(memory.as_ptr().addr() % 64, 0);
            // SAFETY: `memory` owns that many initialised bytes.
            let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr(), nbytes) };
            assert!(bytes.iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn too_much_is_a_memory_error() {
        for nbytes in [1 << 60, usize::MAX] {
            assert_eq!(Kind::of(&HostMemory::new(nbytes, false).unwrap_err()), Kind::Memory);
        }
    }
}
