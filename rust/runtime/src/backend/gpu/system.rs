//! The process's one GPU driver: loading it, and when it may be called.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use anyhow::Result;

use super::driver::{Attribute, Driver, GpuInfo, Residence};
use crate::backend::VENDORS;
use crate::threads::process::{PerProcess, generation, once};
use crate::threads::wait::{self, Deadline};
use crate::{Fault, Kind, fail, require};

/// The driver's codes for a process that has forked, and for one that is ending.
const NOT_INITIALIZED: i32 = 3;
const DEINITIALIZED: i32 = 4;

struct Loaded {
    name: &'static str,
    driver: Box<dyn Driver>,
    generation: u32,
}

static LOADED: OnceLock<Result<Loaded, Fault>> = OnceLock::new();
static IS_CLOSED: AtomicBool = AtomicBool::new(false);
static USERS: AtomicUsize = AtomicUsize::new(0);

/// Starts the first vendor's driver that can be started. If none can, it returns why.
fn load() -> Result<Loaded, Fault> {
    static FIRST: AtomicU32 = AtomicU32::new(u32::MAX);
    // The driver's locks may be held by a thread that this forked process does not have.
    if FIRST.fetch_min(generation(), SeqCst) < generation() {
        let message = "this process was forked while another thread was starting the GPUs' driver, \
             and cannot use it; start the child with the spawn method";
        return Err(Fault { kind: Kind::Device(NOT_INITIALIZED), message: message.into() });
    }
    let attempts = VENDORS.iter().map(|vendor| match (vendor.load)() {
        Ok(driver) => Ok(Loaded { name: vendor.name, driver, generation: generation() }),
        Err(error) => Err(Fault {
            kind: Kind::of(&error),
            message: format!("{} is unavailable: {error:#}", vendor.name.to_uppercase()),
        }),
    });
    attempts.reduce(Result::or).expect("there is a vendor")
}

/// Returns the driver, which the first call starts, or else why it cannot be used.
pub fn driver() -> Result<&'static dyn Driver> {
    let loaded = once(&LOADED, load).as_ref().map_err(Fault::clone)?;
    require!(
        loaded.generation == generation(),
        Device(NOT_INITIALIZED),
        "{} cannot be used in a forked child of a process that has used it; start the child with \
         the spawn method",
        loaded.name.to_uppercase()
    );
    require!(
        !IS_CLOSED.load(SeqCst),
        Device(DEINITIALIZED),
        "the process is exiting, and its GPUs cannot be used any more; finish their work earlier"
    );
    Ok(&*loaded.driver)
}

/// Whether `error` says that the process is exiting, and hostline or the driver itself has closed
/// the driver.
pub(super) fn says_closed(error: &anyhow::Error) -> bool {
    Kind::of(error) == Kind::Device(DEINITIALIZED)
}

/// Whether there is a usable driver. Asking starts it.
pub fn is_available() -> bool {
    once(&LOADED, load);
    is_open()
}

/// Says why the default device is the CPU although a GPU driver is installed. Only the first call
/// in a process that has such a reason returns it, so that the caller warns once.
pub fn take_fallback_warning() -> Option<String> {
    static HAS_WARNED: PerProcess<AtomicBool> = PerProcess::new();
    let is_expected = || VENDORS.iter().any(|vendor| (vendor.is_expected)());
    if IS_CLOSED.load(SeqCst) || HAS_WARNED.get().swap(true, SeqCst) || !is_expected() {
        return None;
    }
    let cause = driver().err()?;
    Some(format!(
        "hostline's default device is the CPU, because {cause:#}. To use the CPU without this \
         warning, name the device \"cpu\", or set CUDA_VISIBLE_DEVICES to an empty string"
    ))
}

/// Whether hostline has started the driver in this process, and may call it. Asking starts nothing.
pub fn is_open() -> bool {
    let is_ours = |loaded: &Loaded| loaded.generation == generation();
    LOADED.get().is_some_and(|loaded| loaded.as_ref().is_ok_and(is_ours)) && !IS_CLOSED.load(SeqCst)
}

/// The scheme of the GPUs' URIs. Asking starts nothing.
pub fn driver_name() -> &'static str {
    LOADED.get().and_then(|loaded| loaded.as_ref().ok()).map_or(VENDORS[0].name, |it| it.name)
}

/// Whether any library has made a context current on this thread. Asking starts nothing.
pub fn has_context() -> bool {
    !IS_CLOSED.load(SeqCst) && VENDORS.iter().any(|vendor| (vendor.has_context)())
}

/// Returns a GPU that some library of this process is using, preferably the thread's current one.
/// Asking does not start the driver.
pub fn gpu_in_use() -> Option<usize> {
    let is_started = VENDORS.iter().any(|vendor| (vendor.is_started)());
    let driver = is_started.then(driver)?.ok()?;
    let current = driver.current_gpu().ok().flatten();
    current.into_iter().chain(0..driver.gpus().len()).find(|&gpu| driver.is_active(gpu))
}

/// Counts a thread that is calling the driver, so that [`close`] can wait for it.
pub(super) struct InUse(());

impl InUse {
    pub fn new() -> Result<InUse> {
        USERS.fetch_add(1, SeqCst);
        let counted = InUse(());
        driver().map(|_| counted)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        USERS.fetch_sub(1, SeqCst);
    }
}

/// Forbids further calls to the driver, and waits for those under way. The driver shuts itself down
/// at the exit, and a call after that could crash.
pub fn close(deadline: Deadline) {
    let was_open = is_open();
    IS_CLOSED.store(true, SeqCst);
    _ = wait::poll(deadline, || Ok(!was_open || USERS.load(SeqCst) == 0));
}

/// The GPUs by ordinal.
pub fn gpus() -> Result<&'static [GpuInfo]> {
    Ok(driver()?.gpus())
}

/// The ordinal of the thread's current GPU, which is 0 if it has no current context.
pub fn current_index() -> Result<usize> {
    Ok(driver()?.current_gpu()?.unwrap_or(0))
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

/// Whether there are GPUs and all of them can multicast. Asking opens no GPU.
pub fn is_nvls_supported() -> bool {
    driver().is_ok_and(|driver| {
        let can = |gpu| driver.attribute(gpu, Attribute::SupportsMulticast).is_ok_and(|it| it != 0);
        (0..driver.gpus().len()).all(can)
    })
}

/// Whether kernels can use all `nbytes` of host memory at `address`. It is false until hostline
/// has started the driver.
pub fn is_pinned(address: usize, nbytes: usize) -> bool {
    let covers = |residence| match residence {
        Residence::Host { pinned_end } => address + nbytes.max(1) <= pinned_end,
        _ => false,
    };
    is_open() && driver().and_then(|driver| driver.locate(address)).is_ok_and(covers)
}

/// Returns the ordinal of the GPU that holds an address, or `None` if the address is page-locked
/// host memory.
pub fn gpu_of_address(address: usize) -> Result<Option<usize>> {
    match driver()?.locate(address)? {
        Residence::Unknown => {
            fail!(Value, "the address {address:#x} is not CUDA memory; pass a live array")
        }
        Residence::Host { .. } => Ok(None),
        Residence::Gpu(index) => Ok(Some(index)),
    }
}
