//! Mappings of the shared file.

use std::fmt::Display;
use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr;

use anyhow::Result;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::Kind;
use crate::threads::process::generation;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range of the file that starts on a page. The arena never gives out the same start twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    pub start: usize,
    pub nbytes: usize,
}

pub(super) struct Pages {
    pub address: usize,
    nbytes: usize,
    owner: Option<u32>,
}

pub(super) fn shortage<E: Display>(nbytes: usize) -> impl FnOnce(E) -> anyhow::Error {
    move |error| {
        Kind::Memory.error(format_args!(
            "cannot share {nbytes} bytes with the isolated process ({error}); pass less, or \
             synchronize more often"
        ))
    }
}

impl Pages {
    pub fn map(file: impl AsFd, Extent { start, nbytes }: Extent) -> Result<Pages> {
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let pages = unsafe {
            mm::mmap(ptr::null_mut(), nbytes, ACCESS, MapFlags::SHARED, file, start as _)
        };
        Ok(Pages { address: pages.map_err(shortage(nbytes))? as usize, nbytes, owner: None })
    }

    /// Has the drop give the memory back to the system, in every process that maps it. A forked
    /// process's drop does not.
    pub fn discarded_on_drop(mut self) -> Pages {
        self.owner = Some(generation());
        self
    }

    /// Puts private memory at the same address. It holds what `kept` held, and zeros elsewhere.
    pub fn unshare(&self, kept: impl Iterator<Item = Range<usize>>) -> rustix::io::Result<()> {
        let (nbytes, flags) = (self.nbytes, MremapFlags::MAYMOVE);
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
        // SAFETY: the range is this mapping, and whatever points into it holds `self`.
        unsafe {
            if self.owner == Some(generation()) {
                _ = mm::madvise(self.address as _, self.nbytes, Advice::LinuxRemove);
            }
            _ = mm::munmap(self.address as _, self.nbytes);
        }
    }
}
