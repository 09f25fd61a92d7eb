//! NVIDIA's driver, through cudarc's raw bindings.

/// Calls a driver function and checks its code: `cu!(cuStreamQuery(stream))`.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::check(sys::$function($($argument),*), stringify!($function))
    };
}

/// As `cu!`, for a function that answers through its first argument, which this returns.
macro_rules! cu_get {
    ($function:ident(_ $(, $argument:expr)*)) => {{
        let mut answer = std::mem::zeroed();
        cu!($function(&mut answer $(, $argument)*)).map(|()| answer)
    }};
}

mod calls;
mod virtual_memory;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use anyhow::Result;
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

use super::gpu::{Driver, GpuInfo, Vendor};
use crate::threads::process::once;
use crate::{Kind, require};

pub(super) const VENDOR: Vendor = Vendor { name: "cuda", load, is_started, has_context };

/// The first driver that has every entry point used here. cudarc panics at a missing one.
const OLDEST_DRIVER: i32 = 12_080;
static KERNEL_IMAGES: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/kernel_images.rs"));

struct Cuda {
    version: i32,
    gpus: Vec<GpuInfo>,
    devices: Vec<sys::CUdevice>,
    /// Each GPU's memory pool, if it supports one.
    pools: Vec<OnceLock<Option<usize>>>,
}

impl Cuda {
    fn get(&self, gpu: usize, attribute: CUdevice_attribute) -> Result<i32> {
        // SAFETY: the driver is started.
        unsafe { cu_get!(cuDeviceGetAttribute(_, attribute, self.devices[gpu])) }
    }

    fn has(&self, gpu: usize, attribute: CUdevice_attribute) -> bool {
        self.get(gpu, attribute).is_ok_and(|value| value != 0)
    }
}

fn is_present() -> bool {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: this only loads the driver's library.
    *once(&PRESENT, || unsafe { sys::is_culib_present() })
}

fn is_started() -> bool {
    // SAFETY: RTLD_NOLOAD loads nothing, and the driver answers this call before it is started.
    unsafe {
        !libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null()
            && sys::cuDeviceGetCount(&mut 0) == CUresult::CUDA_SUCCESS
    }
}

fn has_context() -> bool {
    let mut context = std::ptr::null_mut();
    // SAFETY: the driver is called only if its library loads, and the pointer is to a local.
    is_present()
        && unsafe { sys::cuCtxGetCurrent(&mut context) } == CUresult::CUDA_SUCCESS
        && !context.is_null()
}

fn load() -> Result<Box<dyn Driver>> {
    require!(
        is_present(),
        Device(0),
        "libcuda.so.1 was not found; install NVIDIA's driver, or use the \"cpu\" device"
    );
    require!(
        !KERNEL_IMAGES.is_empty(),
        Device(0),
        "this build found no nvcc and has the CPU device alone; set CUDACXX and build again"
    );
    // SAFETY: the library is present.
    let version = unsafe { cu_get!(cuDriverGetVersion(_))? };
    require!(
        version >= OLDEST_DRIVER,
        Device(35),
        "the driver supports CUDA {}.{}, which is too old; update it to release 580 or later",
        version / 1000,
        version % 1000 / 10
    );
    // SAFETY: as above.
    let count = unsafe { cu!(cuInit(0)).and_then(|()| cu_get!(cuDeviceGetCount(_)))? };
    require!(count > 0, Device(100), "the driver sees no GPU; check CUDA_VISIBLE_DEVICES");
    let (devices, gpus) = (0..count).map(describe).collect::<Result<_>>()?;
    Ok(Box::new(Cuda { version, gpus, devices, pools: vec![OnceLock::new(); count as usize] }))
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

#[inline]
fn check(code: CUresult, function: &str) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(to_error(code, function)) }
}

/// Whether the work that a query asks about has ended.
fn check_ready(code: CUresult, function: &str) -> Result<bool> {
    if code == CUresult::CUDA_ERROR_NOT_READY {
        Ok(false)
    } else {
        check(code, function).and(Ok(true))
    }
}

#[cold]
fn to_error(code: CUresult, function: &str) -> anyhow::Error {
    use CUresult::*;
    let remedy = match code {
        CUDA_ERROR_OUT_OF_MEMORY => "; free some memory or ask for less",
        CUDA_ERROR_NO_DEVICE => "; check CUDA_VISIBLE_DEVICES and nvidia-smi",
        CUDA_ERROR_STUB_LIBRARY => "; take the toolkit's stubs folder off LD_LIBRARY_PATH",
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => "; pass the capturing stream as stream=",
        CUDA_ERROR_ILLEGAL_ADDRESS | CUDA_ERROR_LAUNCH_FAILED | CUDA_ERROR_ASSERT => {
            "; a kernel has killed the CUDA context, so restart the process"
        }
        _ => "",
    };
    let kind =
        if code == CUDA_ERROR_OUT_OF_MEMORY { Kind::Memory } else { Kind::Device(code as i32) };
    kind.error(format_args!("{function} failed with {code:?} ({}){remedy}", code as i32))
}
