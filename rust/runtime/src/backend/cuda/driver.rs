//! Loading the driver, listing its GPUs, and turning its codes into errors.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use anyhow::Result;
use cudarc::driver::sys::{self, CUresult};

use crate::threads::process::generation;
use crate::{Fault, Kind, fail, require};

/// The first driver that has every entry point used here. cudarc panics at a missing one.
const OLDEST_DRIVER: i32 = 12_080;

/// Calls a driver function and checks its code: `cu!(cuStreamQuery(stream))`.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check($crate::cuda::sys::$function($($argument),*), stringify!($function))
    };
}

#[inline]
pub fn check(code: CUresult, function: &str) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(driver_error(code, function)) }
}

#[cold]
fn driver_error(code: CUresult, function: &str) -> anyhow::Error {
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

pub struct GpuInfo {
    pub name: String,
    /// As nvidia-smi prints it: `GPU-` and five groups of digits.
    pub uuid: String,
    pub(super) handle: sys::CUdevice,
}

impl GpuInfo {
    pub fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the driver is started, and the pointer is to a local.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.handle))? };
        Ok(value)
    }
}

struct Driver {
    generation: u32,
    version: i32,
    gpus: Vec<GpuInfo>,
}

static DRIVER: OnceLock<Result<Driver, Fault>> = OnceLock::new();

fn driver() -> Result<&'static Driver> {
    let loaded = DRIVER.get_or_init(|| {
        load().map_err(|error| Fault {
            kind: Kind::of(&error),
            message: format!("CUDA is unavailable: {error:#}"),
        })
    });
    let driver = loaded.as_ref().map_err(Fault::clone)?;
    require!(
        driver.generation == generation(),
        Device(CUresult::CUDA_ERROR_NOT_INITIALIZED as i32),
        "CUDA cannot be used in a forked child of a process that has used it; start the child \
         with the spawn method"
    );
    Ok(driver)
}

fn load() -> Result<Driver> {
    require!(
        // SAFETY: this only loads the driver's library.
        unsafe { sys::is_culib_present() },
        Device(0),
        "libcuda.so.1 was not found; install NVIDIA's driver, or use the \"cpu\" device"
    );
    require!(
        !super::context::KERNEL_IMAGES.is_empty(),
        Device(0),
        "this build found no nvcc and has the CPU device alone; set CUDACXX and build again"
    );
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is present, and the pointer is to a local.
    unsafe { cu!(cuDriverGetVersion(&mut version))? };
    require!(
        version >= OLDEST_DRIVER,
        Device(35),
        "the driver supports CUDA {}.{}, which is too old; update it to release 580 or later",
        version / 1000,
        version % 1000 / 10
    );
    // SAFETY: as above.
    unsafe {
        cu!(cuInit(0))?;
        cu!(cuDeviceGetCount(&mut count))?;
    }
    require!(count > 0, Device(100), "the driver sees no GPU; check CUDA_VISIBLE_DEVICES");
    let gpus = (0..count).map(describe).collect::<Result<_>>()?;
    Ok(Driver { generation: generation(), version, gpus })
}

fn describe(ordinal: i32) -> Result<GpuInfo> {
    let (mut handle, mut name, mut uuid) = (0, [0 as c_char; 256], sys::CUuuid { bytes: [0; 16] });
    // SAFETY: the pointers are to locals of the stated sizes, and the last byte of `name` stays 0.
    let name = unsafe {
        cu!(cuDeviceGet(&mut handle, ordinal))?;
        cu!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
        cu!(cuDeviceGetUuid_v2(&mut uuid, handle))?;
        CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned()
    };
    let hex = format!("{:032x}", u128::from_be_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])));
    let groups = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
    Ok(GpuInfo { name, uuid: format!("GPU-{}", groups.join("-")), handle })
}

/// The GPUs by ordinal, or why CUDA is unavailable.
pub fn gpus() -> Result<&'static [GpuInfo]> {
    Ok(&driver()?.gpus)
}

/// 13000 stands for CUDA 13.0.
pub fn driver_version() -> Result<i32> {
    Ok(driver()?.version)
}

/// Whether hostline has started the driver in this process. Asking starts nothing.
pub fn is_open() -> bool {
    DRIVER.get().is_some_and(|loaded| loaded.as_ref().is_ok_and(|it| it.generation == generation()))
}

/// Whether any library has made a context current on this thread. Asking starts nothing.
pub fn has_context() -> bool {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    let mut context = ptr::null_mut();
    // SAFETY: the driver is called only if its library loads, and the pointer is to a local.
    unsafe {
        *PRESENT.get_or_init(|| sys::is_culib_present())
            && sys::cuCtxGetCurrent(&mut context) == CUresult::CUDA_SUCCESS
            && !context.is_null()
    }
}

/// The ordinal of the thread's current GPU, which is 0 if it has no current context.
pub fn current_index() -> Result<usize> {
    let gpus = gpus()?;
    let (mut context, mut handle) = (ptr::null_mut(), 0);
    // SAFETY: the driver is started, and the pointers are to locals.
    unsafe {
        cu!(cuCtxGetCurrent(&mut context))?;
        if context.is_null() {
            return Ok(0);
        }
        cu!(cuCtxGetDevice(&mut handle))?;
    }
    Ok(gpus.iter().position(|gpu| gpu.handle == handle).unwrap_or(0))
}

/// A GPU that some library of this process is using, the thread's current one first.
pub fn gpu_in_use() -> Option<usize> {
    let gpus = gpus().ok()?;
    current_index().into_iter().chain(0..gpus.len()).find(|&gpu| {
        let mut active = 0;
        // SAFETY: the driver is started, and the pointers are to locals.
        unsafe { _ = sys::cuDevicePrimaryCtxGetState(gpus[gpu].handle, &mut 0, &mut active) };
        active != 0
    })
}

pub fn index_of_uuid(uuid: &str) -> Result<usize> {
    let gpus = gpus()?;
    match gpus.iter().position(|gpu| gpu.uuid.eq_ignore_ascii_case(uuid)) {
        Some(index) => Ok(index),
        None => {
            let known: Vec<_> = gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
            fail!(Value, "no GPU has the UUID {uuid:?}; use one of {}", known.join(", "))
        }
    }
}
