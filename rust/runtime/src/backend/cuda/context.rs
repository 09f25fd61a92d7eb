//! One GPU's primary context, with its kernels. It stays open until the process ends.

use std::collections::HashMap;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context as _, Result};
use cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::bell::Bell;
use super::completion::Completions;
use super::driver;
use super::memory::Chores;
use super::staging::Staging;
use super::stream::Lanes;
use crate::threads::lock;
use crate::threads::queue::Queue;
use crate::{Deadline, fail, require};

pub(super) static KERNEL_IMAGES: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/kernel_images.rs"));

static OPEN: OnceLock<Vec<OnceLock<Context>>> = OnceLock::new();

pub struct Context {
    index: usize,
    handle: usize,
    kernels: HashMap<String, Kernel>,
    bell: OnceLock<Bell>,
    pub(super) lanes: Lanes,
    pub(super) completions: Completions,
    pub(super) staging: Staging,
    pub(super) chores: Chores,
    /// Waits for the whole context, one at a time.
    pub(super) synchronizes: Arc<Queue>,
}

/// A loaded kernel of one context.
#[derive(Clone, Copy)]
pub struct Kernel(pub(super) usize);

impl Context {
    pub fn open(index: usize) -> Result<&'static Context> {
        static OPENING: Mutex<()> = Mutex::new(());
        let count = driver::gpus()?.len();
        require!(
            index < count,
            Value,
            "there is no device cuda:{index}; the driver sees {count}, numbered from 0"
        );
        let slot = &OPEN.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect())[index];
        if let Some(context) = slot.get() {
            return Ok(context);
        }
        let _opening = lock(&OPENING);
        match slot.get() {
            Some(context) => Ok(context),
            None => Context::create(index).map(|context| slot.get_or_init(|| context)),
        }
    }

    fn create(index: usize) -> Result<Context> {
        let mut handle = ptr::null_mut();
        // SAFETY: the driver is started, and the pointer is to a local.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut handle, driver::gpus()?[index].handle))? };
        let _entered = Entered::new(handle)?.relaxed()?;
        let mut kernels = HashMap::new();
        for image in KERNEL_IMAGES {
            load_kernels(image, &mut kernels).with_context(|| {
                format!(
                    "cannot load the kernels on cuda:{index}; they need sm_75 or later and driver \
                     580, or a build with the nvcc of an older driver (CUDACXX)"
                )
            })?;
        }
        Ok(Context {
            index,
            handle: handle as usize,
            kernels,
            bell: OnceLock::new(),
            lanes: Lanes::default(),
            completions: Completions::default(),
            staging: Staging::default(),
            chores: Chores::new()?,
            synchronizes: Queue::new(),
        })
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub(super) fn handle(&self) -> sys::CUcontext {
        self.handle as sys::CUcontext
    }

    /// Makes the context current on this thread until the result is dropped. Fails after a fork.
    pub fn enter(&self) -> Result<Entered> {
        driver::gpus()?;
        Entered::new(self.handle())
    }

    /// As [`Context::enter`], and keeps this thread's calls from breaking anyone's capture.
    pub fn enter_relaxed(&self) -> Result<Entered> {
        self.enter()?.relaxed()
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        match self.kernels.get(name) {
            Some(kernel) => Ok(*kernel),
            None => fail!(Runtime, "this build has no kernel named {name}"),
        }
    }

    pub fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        driver::gpus()?[self.index].attribute(attribute)
    }

    pub(super) fn bell(&'static self) -> Result<&'static Bell> {
        match self.bell.get() {
            Some(bell) => Ok(bell),
            None => Bell::new(self).map(|bell| self.bell.get_or_init(|| bell)),
        }
    }

    /// Acts, on this thread, on the queued work that has ended.
    pub fn run_completions(&'static self) {
        self.completions.run_finished(self);
    }

    /// Waits until the host has acted on all that the GPU has finished so far.
    pub(super) fn catch_up(&'static self, deadline: Deadline) -> Result<bool> {
        self.run_completions();
        super::collect_failures();
        self.bell.get().map_or(Ok(true), |bell| bell.catch_up(deadline))
    }

    pub(super) fn all_open() -> impl Iterator<Item = &'static Context> {
        OPEN.get().filter(|_| driver::is_open()).into_iter().flatten().filter_map(OnceLock::get)
    }
}

/// Loading a kernel at its first launch would wait for every parked stream, so load all now.
fn load_kernels(image: &[u8], kernels: &mut HashMap<String, Kernel>) -> Result<()> {
    let (mut module, mut count) = (ptr::null_mut(), 0);
    // SAFETY: a context is current, the image is a fatbin, `functions` has room for `count`, and
    // a name lives as long as its module, which is never unloaded.
    unsafe {
        cu!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
        cu!(cuModuleGetFunctionCount(&mut count, module))?;
        let mut functions = vec![ptr::null_mut(); count as usize];
        cu!(cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, module))?;
        for function in functions {
            let mut name = ptr::null();
            cu!(cuFuncGetName(&mut name, function))?;
            cu!(cuFuncLoad(function))?;
            kernels
                .insert(CStr::from_ptr(name).to_string_lossy().into(), Kernel(function as usize));
        }
    }
    Ok(())
}

/// Puts the thread's context and capture mode back when dropped.
pub struct Entered {
    pushed: bool,
    mode: Option<CUstreamCaptureMode>,
    same_thread: PhantomData<*const ()>,
}

impl Entered {
    pub(super) fn new(context: sys::CUcontext) -> Result<Entered> {
        let mut current = ptr::null_mut();
        // SAFETY: the driver is started, and callers pass a live context.
        unsafe {
            cu!(cuCtxGetCurrent(&mut current))?;
            if current != context {
                cu!(cuCtxPushCurrent_v2(context))?;
            }
        }
        Ok(Entered { pushed: current != context, mode: None, same_thread: PhantomData })
    }

    pub(super) fn relaxed(mut self) -> Result<Entered> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
        self.mode = Some(mode);
        Ok(self)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: each undoes what this value did on this thread.
        unsafe {
            if let Some(mut mode) = self.mode {
                _ = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            }
            if self.pushed {
                _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
        }
    }
}
