//! Device memory that is mapped for each GPU that can reach it: pools, and memory that a file
//! descriptor stands for. Enabling peer access covers neither.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::Result;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUmemAllocationHandleType, CUmemAllocationType};

use super::Cuda;
use crate::memory::os_error;
use crate::require;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const PINNED: CUmemAllocationType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;

fn location(gpu: usize) -> sys::CUmemLocation {
    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    sys::CUmemLocation { type_, id: gpu as i32 }
}

/// Access for the GPUs that can reach one's memory, itself included.
fn access_to(cuda: &Cuda, home: usize) -> Vec<sys::CUmemAccessDesc> {
    let is_peer = |gpu: usize, owner: &sys::CUdevice| {
        // SAFETY: the driver is started.
        unsafe { cu_get!(cuDeviceCanAccessPeer(_, cuda.devices[gpu], *owner)) }
            .is_ok_and(|it| it != 0)
    };
    let reaches =
        |&gpu: &usize| gpu == home || cuda.devices.get(home).is_some_and(|it| is_peer(gpu, it));
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let grant = |gpu| sys::CUmemAccessDesc { location: location(gpu), flags };
    (0..cuda.devices.len()).filter(reaches).map(grant).collect()
}

/// hostline's own pool on a GPU, so that trimming it leaves other libraries' memory alone.
pub(super) fn pool(cuda: &Cuda, gpu: usize) -> Result<Option<sys::CUmemoryPool>> {
    let slot = &cuda.pools[gpu];
    if slot.get().is_none() && cuda.has(gpu, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) {
        // SAFETY: zero is valid for each property, and the pointers are to locals.
        let pool = unsafe {
            let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
            let fields = properties.as_mut_ptr();
            (&raw mut (*fields).allocType).write(PINNED);
            (&raw mut (*fields).location).write(location(gpu));
            let (pool, access) = (cu_get!(cuMemPoolCreate(_, fields))?, access_to(cuda, gpu));
            // A GPU that is refused is only left without direct access, which copies do not need.
            _ = sys::cuMemPoolSetAccess(pool, access.as_ptr(), access.len());
            pool
        };
        _ = slot.set(Some(pool as usize));
    }
    Ok(slot.get_or_init(|| None).map(|pool| pool as _))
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
    let access = access_to(cuda, home);
    require!(
        access.iter().any(|grant| grant.location.id as usize == gpu),
        Value,
        "the buffer lies in cuda:{home}, which cuda:{gpu} cannot reach; open it with device=None, \
         and copy it"
    );
    let alignment = granularity(cuda, &properties, capacity)?;
    // SAFETY: the range is reserved before it is mapped, and nobody has it until this returns.
    unsafe {
        let address = cu_get!(cuMemAddressReserve(_, capacity, alignment, 0, 0))?;
        cu!(cuMemMap(address, capacity, 0, memory.0, 0))
            .inspect_err(|_| _ = sys::cuMemAddressFree(address, capacity))?;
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
        _ = sys::cuMemUnmap(address, capacity);
        _ = sys::cuMemAddressFree(address, capacity);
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
    Ok(plain.max(unsafe { cu_get!(cuMulticastGetGranularity(_, &group, least))? }))
}

/// A reference to physical memory. Mappings and descriptors have their own.
struct Physical(sys::CUmemGenericAllocationHandle);

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: this was the handle's one owner.
        _ = unsafe { sys::cuMemRelease(self.0) };
    }
}
