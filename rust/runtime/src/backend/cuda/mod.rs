//! NVIDIA's driver, from release 525 (CUDA 12.0) on.
//!
//! Only functions that CUDA 12.0 has may be required. A newer one returns an error on an older
//! driver, and its caller must then do without it.

#[macro_use]
mod library;
mod calls;
mod pools;
mod virtual_memory;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use anyhow::Result;
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

use super::gpu::{Driver, GpuInfo, Vendor};
use crate::threads::process::once;
use crate::{fail, require};
use pools::Pool;

pub(super) const VENDOR: Vendor =
    Vendor { name: "cuda", load, is_expected, is_started, has_context };

const OLDEST_DRIVER: i32 = 12_000;

/// The kernels of one `.cu` file, as `build.rs` has compiled them.
struct KernelFile {
    fatbin: &'static [u8],
    names: &'static [&'static CStr],
    /// The major and minor version of the nvcc that compiled them.
    nvcc: (i32, i32),
}

static KERNEL_FILES: &[KernelFile] = include!(concat!(env!("OUT_DIR"), "/kernel_files.rs"));

/// The vectors have one entry for each GPU, by ordinal.
struct Cuda {
    version: i32,
    gpus: Vec<GpuInfo>,
    devices: Vec<sys::CUdevice>,
    primary_contexts: Vec<OnceLock<usize>>,
    /// `None` if the GPU cannot have a pool.
    pools: Vec<OnceLock<Option<Pool>>>,
}

impl Cuda {
    fn get(&self, gpu: usize, attribute: CUdevice_attribute) -> Result<i32> {
        // SAFETY: the driver is started.
        unsafe { cu_get!(cuDeviceGetAttribute(_, attribute, self.devices[gpu])) }
    }

    fn has(&self, gpu: usize, attribute: CUdevice_attribute) -> bool {
        self.get(gpu, attribute).is_ok_and(|value| value != 0)
    }

    /// Whether `gpu` can be given direct access to the memory of `owner`.
    fn can_reach(&self, gpu: usize, owner: usize) -> bool {
        // SAFETY: the driver is started.
        let ask = |owner| unsafe { cu_get!(cuDeviceCanAccessPeer(_, self.devices[gpu], owner)) };
        gpu == owner || self.devices.get(owner).is_some_and(|&it| ask(it).is_ok_and(|it| it != 0))
    }
}

fn is_present() -> bool {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    *once(&PRESENT, || library::load().is_ok())
}

fn is_expected() -> bool {
    // These are the two usual ways to ask that a program use no GPU.
    let hides_all = |visible: String| matches!(visible.trim(), "" | "-1");
    is_present() && !std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(hides_all)
}

fn is_started() -> bool {
    // SAFETY: the pointer is to a local. A driver that is not started returns an error.
    library::is_loaded() && unsafe { cu_code!(cuDeviceGetCount(&mut 0)) }.is(CUresult::CUDA_SUCCESS)
}

fn has_context() -> bool {
    let mut context = std::ptr::null_mut();
    // SAFETY: as in `is_started`.
    is_present()
        && unsafe { cu_code!(cuCtxGetCurrent(&mut context)) }.is(CUresult::CUDA_SUCCESS)
        && !context.is_null()
}

fn load() -> Result<Box<dyn Driver>> {
    if let Err(reason) = library::load() {
        fail!(
            Device(0),
            "libcuda.so.1 was not found ({reason}); install NVIDIA's driver, or use the \"cpu\" \
             device"
        );
    }
    // SAFETY: the pointer is to a local.
    let version = unsafe { cu_get!(cuDriverGetVersion(_))? };
    check_version(version)?;
    // SAFETY: as above.
    let count = unsafe { cu!(cuInit(0)).and_then(|()| cu_get!(cuDeviceGetCount(_)))? };
    require!(count > 0, Device(100), "the driver sees no GPU; check CUDA_VISIBLE_DEVICES");
    let (devices, gpus) = (0..count).map(describe).collect::<Result<_>>()?;
    let primary_contexts = vec![OnceLock::new(); count as usize];
    let pools = (0..count).map(|_| OnceLock::new()).collect();
    Ok(Box::new(Cuda { version, gpus, devices, primary_contexts, pools }))
}

/// Refuses a driver that cannot load this build's kernels. Machine code from nvcc X.Y loads on
/// every driver from CUDA X.0 on.
fn check_version(version: i32) -> Result<()> {
    const TOO_OLD: i32 = 35;
    let (major, minor) = (version / 1000, version % 1000 / 10);
    require!(
        version >= OLDEST_DRIVER,
        Device(TOO_OLD),
        "the driver supports CUDA {major}.{minor}, which is too old; update it to release 525 or \
         later"
    );
    let Some(&KernelFile { nvcc: (nvcc_major, nvcc_minor), .. }) = KERNEL_FILES.first() else {
        fail!(
            Device(0),
            "this build found no nvcc and has the CPU device alone; set CUDACXX and build again"
        );
    };
    require!(
        major >= nvcc_major,
        Device(TOO_OLD),
        "the driver supports CUDA {major}.{minor}, which is too old for this build: its kernels \
         were compiled with nvcc {nvcc_major}.{nvcc_minor}, and need a driver for CUDA \
         {nvcc_major}; update the driver, install hostline's wheel, or build again with CUDACXX \
         set to an nvcc of CUDA {major}"
    );
    Ok(())
}

fn describe(ordinal: i32) -> Result<(sys::CUdevice, GpuInfo)> {
    let mut name = [0 as c_char; 256];
    // SAFETY: the driver is started, and the last byte of `name` stays 0.
    let (device, name, uuid) = unsafe {
        let device = cu_get!(cuDeviceGet(_, ordinal))?;
        cu!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
        (device, CStr::from_ptr(name.as_ptr()), cu_get!(cuDeviceGetUuid_v2(_, device))?)
    };
    let hex = format!("{:032x}", u128::from_be_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])));
    let groups = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
    let (name, uuid) = (name.to_string_lossy().into(), format!("GPU-{}", groups.join("-")));
    Ok((device, GpuInfo { name, uuid }))
}
