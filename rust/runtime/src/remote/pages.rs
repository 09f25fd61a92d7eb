//! Mappings of the shared file.

use std::fmt::Display;
use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::space::Space;
use crate::Kind;
use crate::threads::lock;
use crate::threads::process::generation;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range of the file. It starts at a page boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    pub start: usize,
    pub nbytes: usize,
}

/// A range of the file as this process has mapped it.
pub(super) struct Pages {
    pub address: usize,
    extent: Extent,
    /// Where the range goes back to, and the generation of the process that may return it.
    home: Option<(Arc<Mutex<Space>>, u32)>,
}

/// Turns a failure to get `nbytes` of memory into a `MemoryError`.
pub(super) fn shortage<E: Display>(nbytes: usize) -> impl FnOnce(E) -> anyhow::Error {
    move |error| {
        Kind::Memory.error(format_args!(
            "cannot share {nbytes} bytes with the isolated process ({error}); pass smaller \
             arrays, or synchronize more often"
        ))
    }
}

impl Pages {
    pub fn map(file: impl AsFd, extent: Extent) -> Result<Pages> {
        let Extent { start, nbytes } = extent;
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let pages = unsafe {
            mm::mmap(ptr::null_mut(), nbytes, ACCESS, MapFlags::SHARED, file, start as _)
        };
        Ok(Pages { address: pages.map_err(shortage(nbytes))? as usize, extent, home: None })
    }

    /// Makes the drop free the memory in every process that maps it, and return the range to
    /// `space`. A drop in a forked process does neither.
    pub fn returned_on_drop(mut self, space: Arc<Mutex<Space>>) -> Pages {
        self.home = Some((space, generation()));
        self
    }

    /// Replaces the mapping with private memory at the same address. The ranges in `kept` keep
    /// their contents, and the rest becomes zeros.
    pub fn unshare(&self, kept: impl Iterator<Item = Range<usize>>) -> rustix::io::Result<()> {
        let (nbytes, flags) = (self.extent.nbytes, MremapFlags::MAYMOVE);
        // SAFETY: the copies stay inside both mappings. The move replaces this mapping in one step,
        // so its addresses are valid throughout.
        unsafe {
            let private = mm::mmap_anonymous(ptr::null_mut(), nbytes, ACCESS, MapFlags::PRIVATE)?;
            for range in kept {
                assert!(range.end <= nbytes);
                let from = (self.address + range.start) as *const u8;
                ptr::copy_nonoverlapping(from, private.cast::<u8>().add(range.start), range.len());
            }
            let moved = mm::mremap_fixed(private, nbytes, nbytes, flags, self.address as _);
            moved.map(drop).inspect_err(|_| _ = mm::munmap(private, nbytes))
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some((space, _)) = self.home.as_ref().filter(|(_, born)| *born == generation()) {
            // SAFETY: the range is this mapping, and whatever points into it holds `self`.
            _ = unsafe { mm::madvise(self.address as _, self.extent.nbytes, Advice::LinuxRemove) };
            lock(space).put_back(self.extent);
        }
        // SAFETY: as above.
        _ = unsafe { mm::munmap(self.address as _, self.extent.nbytes) };
    }
}
