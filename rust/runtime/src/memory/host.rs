//! The supplier of host memory. Private memory comes from the C heap, and shareable memory is an
//! anonymous file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;

use anyhow::Result;
use hostline_layout::cpu::HostMemory;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{Block, Supplier, os_error};
use crate::require;

pub(crate) static HOST: &dyn Supplier = &Host;

struct Host;

impl Supplier for Host {
    fn allocate(&'static self, nbytes: usize, _pinned: bool, zeroed: bool) -> Result<Block> {
        let memory = HostMemory::new(nbytes, zeroed)?;
        Ok(Block { address: memory.as_ptr() as usize, capacity: nbytes, _owner: Box::new(memory) })
    }

    fn create_shared(&'static self, nbytes: usize) -> Result<(OwnedFd, Block)> {
        check_shareable(nbytes)?;
        let capacity = nbytes.max(1).next_multiple_of(rustix::param::page_size());
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = fs::memfd_create("hostline-buffer", flags)?;
            fs::ftruncate(&file, capacity as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(file)
        };
        let file = create().map_err(os_error)?;
        self.map_shared(file.as_fd(), capacity).map(|block| (file, block))
    }

    fn map_shared(&'static self, file: BorrowedFd, capacity: usize) -> Result<Block> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let pages =
            unsafe { mm::mmap(ptr::null_mut(), capacity, access, MapFlags::SHARED, file, 0) };
        let address = pages.map_err(os_error)? as usize;
        Ok(Block { address, capacity, _owner: Box::new(Mapping { address, capacity }) })
    }

    fn pin(&'static self, block: Block) -> Result<Block> {
        Ok(block)
    }

    unsafe fn set(&self, address: usize, byte: u8, nbytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { ptr::write_bytes(address as *mut u8, byte, nbytes) };
        Ok(())
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, bytes.len()) };
        Ok(())
    }

    fn trim(&'static self) -> Result<()> {
        Ok(())
    }
}

/// Refuses shared memory that is larger than the host's. The kernel would grant a file of any size,
/// and then kill the process that touches too much of it.
pub(crate) fn check_shareable(nbytes: usize) -> Result<()> {
    let system = rustix::system::sysinfo();
    let most = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
    require!(
        nbytes <= most,
        Memory,
        "cannot allocate {nbytes} bytes of shared memory on a host with {most}; ask for less"
    );
    Ok(())
}

struct Mapping {
    address: usize,
    capacity: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this was the mapping's one owner.
        _ = unsafe { mm::munmap(self.address as *mut _, self.capacity) };
    }
}
