//! Finding the driver's functions in `libcuda.so.1`, and turning their codes into errors.
//!
//! cudarc supplies the types, the constants and the signature of each function, but its loader is
//! never used. That loader tries `libcuda.so` first, which can be the CUDA toolkit's stub. Once
//! the stub is loaded, `cuInit` fails for every library in the process. So call the driver only
//! through `cu!`, `cu_get!` and `cu_code!`, and never call a function of `sys` directly.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::Result;
use cudarc::driver::sys::CUresult;

use crate::Kind;

/// Calls a driver function and returns its [`Code`]. Every use needs an `unsafe` block.
macro_rules! cu_code {
    (@infer $argument:expr) => { _ };
    // cudarc's bindings for CUDA 13 leave out the older versions of a function, which every driver
    // still has. This form gives the types of the arguments in their place.
    ($function:ident($($argument:expr => $type:ty),+ $(,)?)) => {{
        use $crate::backend::cuda::library::{Code, Symbol};
        static SYMBOL: Symbol = Symbol::new(concat!(stringify!($function), "\0"));
        match SYMBOL.get::<unsafe extern "C" fn($($type),+) -> Code>() {
            Some(function) => function($($argument),+),
            None => Code::MISSING,
        }
    }};
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::backend::cuda::library::{Code, Symbol};
        static SYMBOL: Symbol = Symbol::new(concat!(stringify!($function), "\0"));
        let declaration: unsafe fn($(cu_code!(@infer $argument)),*) -> _ = sys::$function;
        match SYMBOL.typed_like(declaration) {
            Some(function) => function($($argument),*),
            None => Code::MISSING,
        }
    }};
}

/// Calls a driver function and checks its code: `cu!(cuStreamSynchronize(stream))`.
macro_rules! cu {
    ($function:ident $arguments:tt) => {
        cu_code!($function $arguments).check(stringify!($function))
    };
}

/// Like `cu!`, for a function whose first argument is its output: `cu_get!(cuCtxGetDevice(_))`.
macro_rules! cu_get {
    ($function:ident(_ $(, $argument:expr)*)) => {{
        let mut answer = std::mem::zeroed();
        cu!($function(&mut answer $(, $argument)*)).map(|()| answer)
    }};
}

const NAME: &CStr = c"libcuda.so.1";

/// Loads the library unless it is loaded already. An error has the dynamic loader's reason.
pub(super) fn load() -> Result<*mut c_void, String> {
    static HANDLE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    if HANDLE.load(Acquire).is_null() {
        // SAFETY: the name ends with a zero, and the library is never unloaded.
        let handle = unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_LAZY) };
        if handle.is_null() {
            // SAFETY: a failed `dlopen` leaves this thread a message.
            return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into());
        }
        HANDLE.store(handle, Release);
    }
    Ok(HANDLE.load(Acquire))
}

/// Whether any part of the process has loaded the library. Asking does not load it.
pub(super) fn is_loaded() -> bool {
    // SAFETY: the name ends with a zero, and `RTLD_NOLOAD` runs none of the library's code.
    !unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

/// One function of the library, which is looked up at its first call.
pub(super) struct Symbol {
    /// The name, which ends with a zero.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Symbol {
        Symbol { name, address: AtomicPtr::new(null_mut()) }
    }

    /// Returns the function, or `None` if the library or the function is missing.
    ///
    /// # Safety
    /// The driver's function must take the same arguments as `_declaration`.
    #[inline]
    pub unsafe fn typed_like<D: Declaration>(&self, _declaration: D) -> Option<D::InC> {
        // SAFETY: `InC` is a C function with those arguments.
        unsafe { self.get() }
    }

    /// Like [`Symbol::typed_like`], for a function that cudarc does not declare as it is needed.
    ///
    /// # Safety
    /// `Function` must be the type of a pointer to the driver's function.
    #[inline]
    pub unsafe fn get<Function>(&self) -> Option<Function> {
        let mut address = self.address.load(Acquire);
        if address.is_null() {
            address = self.look_up();
        }
        // SAFETY: the caller vouches for the type.
        (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        // SAFETY: the handle is that of a loaded library, and the name ends with a zero.
        let find = |library| unsafe { libc::dlsym(library, self.name.as_ptr().cast()) };
        let address = load().map_or(null_mut(), find);
        self.address.store(address, Release);
        address
    }
}

/// The type of a function of cudarc's, paired with the type of the C function behind it.
pub(super) trait Declaration {
    type InC;
}

/// Implements [`Declaration`] for functions with that many arguments, and with each smaller number.
macro_rules! declarations {
    ($($first:ident $(, $rest:ident)*)?) => {
        impl<$($first $(, $rest)*)?> Declaration for unsafe fn($($first $(, $rest)*)?) -> CUresult {
            type InC = unsafe extern "C" fn($($first $(, $rest)*)?) -> Code;
        }
        $(declarations!($($rest),*);)?
    };
}

declarations!(A, B, C, D, E, F, G, H, I, J, K);

/// What a driver function returns. It is not a `CUresult`, because a newer driver can return a
/// number that cudarc's enum does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Code(i32);

impl Code {
    /// Stands for the result of a function that this driver does not have.
    pub const MISSING: Code = Code(CUresult::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER as i32);

    #[inline]
    pub fn is(self, result: CUresult) -> bool {
        self.0 == result as i32
    }

    #[inline]
    pub fn check(self, function: &str) -> Result<()> {
        if self.is(CUresult::CUDA_SUCCESS) { Ok(()) } else { Err(self.to_error(function)) }
    }

    /// For the result of a query: whether the work that it asked about has ended.
    pub fn check_ready(self, function: &str) -> Result<bool> {
        if self.is(CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        self.check(function).map(|()| true)
    }

    #[cold]
    fn to_error(self, function: &str) -> anyhow::Error {
        use CUresult::*;
        const DEAD: &str = "; a kernel has killed the CUDA context, so restart the process";
        const REMEDIES: &[(CUresult, &str)] = &[
            (CUDA_ERROR_OUT_OF_MEMORY, "; free some memory or ask for less"),
            (CUDA_ERROR_NO_DEVICE, "; check CUDA_VISIBLE_DEVICES and nvidia-smi"),
            (CUDA_ERROR_STUB_LIBRARY, "; take the toolkit's stubs folder off LD_LIBRARY_PATH"),
            (CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER, "; update NVIDIA's driver"),
            (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "; reboot to load the driver that is installed"),
            (CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "; pass the capturing stream as stream="),
            (CUDA_ERROR_ILLEGAL_ADDRESS, DEAD),
            (CUDA_ERROR_LAUNCH_FAILED, DEAD),
            (CUDA_ERROR_ASSERT, DEAD),
        ];
        let remedy = REMEDIES.iter().find(|(result, _)| self.is(*result)).map_or("", |it| it.1);
        let is_memory = self.is(CUDA_ERROR_OUT_OF_MEMORY);
        let kind = if is_memory { Kind::Memory } else { Kind::Device(self.0) };
        kind.error(format_args!("{function} failed with {} ({}){remedy}", self.name(), self.0))
    }

    /// The driver's own name for the code, such as `CUDA_ERROR_NO_DEVICE`.
    fn name(self) -> &'static str {
        let mut name = std::ptr::null();
        // SAFETY: those are the function's arguments, and it gives a static string or null.
        let name = unsafe {
            _ = cu_code!(cuGetErrorName(self => Code, &mut name => *mut *const c_char));
            (!name.is_null()).then(|| CStr::from_ptr(name))
        };
        name.and_then(|name| name.to_str().ok()).unwrap_or("an unknown error")
    }
}
