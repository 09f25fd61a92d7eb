//! Device memory that a file descriptor stands for, so that other processes can map it.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::Result;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUmemAllocationHandleType, CUmemAllocationType};

use super::Cuda;
use crate::memory::os_error;
use crate::require;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
pub(super) const PINNED: CUmemAllocationType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;

pub(super) fn location(gpu: usize) -> sys::CUmemLocation {
    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    sys::CUmemLocation { type_, id: gpu as i32 }
}

/// Describes read and write access for one GPU.
pub(super) fn access_for(gpu: usize) -> sys::CUmemAccessDesc {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    sys::CUmemAccessDesc { location: location(gpu), flags }
}

pub(super) fn create(cuda: &Cuda, gpu: usize, nbytes: usize) -> Result<(OwnedFd, usize)> {
    require!(
        cuda.has(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
        Device(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as i32),
        "cuda:{gpu} cannot share its memory; share pinned memory instead"
    );
    let has_rdma = cuda.has(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    let mut properties = plain_properties(gpu);
    properties.allocFlags.gpuDirectRDMACapable = has_rdma.into();
    let capacity = nbytes.max(1).next_multiple_of(granularity(cuda, &properties, nbytes)?);
    let mut descriptor = -1;
    // SAFETY: the pointers are to locals, and the descriptor is new.
    let file = unsafe {
        let memory = Physical(cu_get!(cuMemCreate(_, capacity, &properties, 0))?);
        cu!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), memory.0, DESCRIPTOR, 0))?;
        OwnedFd::from_raw_fd(descriptor)
    };
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC).map_err(os_error)?;
    Ok((file, capacity))
}

pub(super) fn map(cuda: &Cuda, gpu: usize, file: BorrowedFd, capacity: usize) -> Result<usize> {
    let (mut properties, descriptor) = (plain_properties(0), file.as_raw_fd() as usize);
    // SAFETY: the driver takes the descriptor by value, and the pointer is to a local.
    let memory = unsafe {
        let memory =
            Physical(cu_get!(cuMemImportFromShareableHandle(_, descriptor as _, DESCRIPTOR))?);
        cu!(cuMemGetAllocationPropertiesFromHandle(&mut properties, memory.0))?;
        memory
    };
    let home = properties.location.id as usize;
    require!(
        cuda.can_reach(gpu, home),
        Value,
        "the buffer lies in cuda:{home}, which cuda:{gpu} cannot reach; open it with device=None, \
         and copy it"
    );
    let peers = (0..cuda.devices.len()).filter(|&peer| cuda.can_reach(peer, home));
    let access: Vec<_> = peers.map(access_for).collect();
    let alignment = granularity(cuda, &properties, capacity)?;
    // SAFETY: the range is reserved before it is mapped, and nobody has it until this returns.
    unsafe {
        let address = cu_get!(cuMemAddressReserve(_, capacity, alignment, 0, 0))?;
        cu!(cuMemMap(address, capacity, 0, memory.0, 0))
            .inspect_err(|_| _ = cu_code!(cuMemAddressFree(address, capacity)))?;
        cu!(cuMemSetAccess(address, capacity, access.as_ptr(), access.len()))
            .inspect_err(|_| unmap(address, capacity))?;
        Ok(address as usize)
    }
}

/// # Safety
/// The range is from [`map`], and no work uses it any more.
pub(super) unsafe fn unmap(address: u64, capacity: usize) {
    // SAFETY: the caller vouches for the range.
    unsafe {
        _ = cu_code!(cuMemUnmap(address, capacity));
        _ = cu_code!(cuMemAddressFree(address, capacity));
    }
}

fn plain_properties(gpu: usize) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: location(gpu),
        win32HandleMetaData: std::ptr::null_mut(),
        // SAFETY: the flags are integers.
        allocFlags: unsafe { std::mem::zeroed() },
    }
}

/// A size that is a multiple of this can be mapped, and bound to a multicast object.
fn granularity(cuda: &Cuda, properties: &sys::CUmemAllocationProp, nbytes: usize) -> Result<usize> {
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the pointer is to a live value.
    let plain = unsafe { cu_get!(cuMemGetAllocationGranularity(_, properties, least))? };
    if !(0..cuda.devices.len()).all(|gpu| cuda.has(gpu, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)) {
        return Ok(plain);
    }
    let group = sys::CUmulticastObjectProp {
        // A group has two GPUs or more, of which this process may see just one.
        numDevices: cuda.devices.len().max(2) as u32,
        size: nbytes.max(1).next_multiple_of(plain),
        handleTypes: DESCRIPTOR.0.into(),
        flags: 0,
    };
    let least = sys::CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_MINIMUM;
    // SAFETY: the pointer is to a local.
    let multicast = unsafe { cu_get!(cuMulticastGetGranularity(_, &group, least)) };
    // The query fails where multicast is not set up, and then nobody can bind the memory anyway.
    Ok(multicast.map_or(plain, |multicast| plain.max(multicast)))
}

/// A reference to physical memory. Mappings and descriptors have their own.
struct Physical(sys::CUmemGenericAllocationHandle);

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: this was the handle's one owner.
        _ = unsafe { cu_code!(cuMemRelease(self.0)) };
    }
}
