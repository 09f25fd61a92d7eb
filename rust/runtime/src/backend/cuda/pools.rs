//! hostline's own memory pool on each GPU. Trimming it leaves other libraries' memory alone.

use std::mem::MaybeUninit;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevice_attribute};

use super::Cuda;
use super::virtual_memory::{PINNED, access_for, location};
use crate::threads::lock;
use crate::threads::process::once;

pub(super) struct Pool {
    handle: usize,
    /// The other GPUs that have asked for access, whether or not they got it.
    peers: Mutex<Vec<usize>>,
}

impl Cuda {
    /// The pool is made at its first use. A GPU has none if its driver cannot make one, as happens
    /// on some virtual GPUs, and where the process's address space is limited.
    pub(super) fn pool(&self, gpu: usize) -> Option<&Pool> {
        let supported = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        once(&self.pools[gpu], || self.has(gpu, supported).then(|| Pool::create(gpu))?).as_ref()
    }
}

impl Pool {
    fn create(gpu: usize) -> Option<Pool> {
        let mut properties = MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let fields = properties.as_mut_ptr();
        // SAFETY: zero is the default of every other property, and the pointers are to locals.
        let handle = unsafe {
            (&raw mut (*fields).allocType).write(PINNED);
            (&raw mut (*fields).location).write(location(gpu));
            cu_get!(cuMemPoolCreate(_, fields)).ok()?
        };
        Some(Pool { handle: handle as usize, peers: Mutex::default() })
    }

    pub fn handle(&self) -> sys::CUmemoryPool {
        self.handle as _
    }

    /// Gives another GPU direct access to all of the pool's memory, if the hardware allows it.
    /// A refusal is no error, since a copy between GPUs also works without access.
    pub fn admit(&self, peer: usize, can_reach: impl FnOnce() -> bool) {
        let mut peers = lock(&self.peers);
        if peers.contains(&peer) {
            return;
        }
        peers.push(peer);
        if can_reach() {
            // SAFETY: the pool is never destroyed, and the pointer is to one description.
            unsafe { _ = cu_code!(cuMemPoolSetAccess(self.handle(), &access_for(peer), 1)) };
        }
    }
}
