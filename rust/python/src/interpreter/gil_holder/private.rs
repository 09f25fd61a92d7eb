//! CPython's private layout. No code outside this file depends on it.
//!
//! CPython has no public way to ask which other thread holds the GIL, so this reads the list of
//! thread states. A state may be freed meanwhile, so every read goes through `/proc/self/mem`,
//! where a bad address is an error and not a crash.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::os::unix::fs::FileExt;

use pyo3_ffi::{Py_GetVersion, PyInterpreterState_Get};

use crate::Gil;

/// A list that changes while it is read could seem endless.
const MAX_THREADS: usize = 100_000;
/// The offset of `PyThreadState::next`.
const NEXT: usize = 8;
/// The bit of `PyThreadState::_status` that is set while the thread holds the GIL.
const IS_ACTIVE: usize = 1 << 4;

/// Finds the GIL's holder in one version of 64-bit CPython.
pub struct ThreadStates {
    /// The offset of `_status`. Before Python 3.12 there is none, and `first` gives the holder.
    status: Option<usize>,
    /// The offset of `thread_id`.
    ident: usize,
    first: First,
    interpreter: usize,
}

type First = unsafe extern "C" fn(interpreter: usize) -> usize;

impl ThreadStates {
    /// `None` for a free-threaded Python, and for a version that hostline is not tested with.
    pub fn of_this_python(_: Gil) -> Option<ThreadStates> {
        // SAFETY: the text is static.
        let version = unsafe { CStr::from_ptr(Py_GetVersion()) }.to_str().ok()?;
        let (status, ident) = match version.get(..5)? {
            _ if version.contains("free-threading") => return None,
            "3.10." => (None, 176),
            "3.11." => (None, 152),
            "3.12." => (Some(24), 136),
            "3.13." | "3.14." => (Some(32), 152),
            _ => return None,
        };
        let name = match status {
            Some(_) => c"PyInterpreterState_ThreadHead",
            None => c"_PyThreadState_UncheckedGet",
        };
        // SAFETY: both functions return a pointer, and take the interpreter or ignore it.
        unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let first = std::mem::transmute::<*mut c_void, Option<First>>(found)?;
            Some(ThreadStates { status, ident, first, interpreter: PyInterpreterState_Get() as _ })
        }
    }

    /// The `threading.get_ident()` of the thread that holds the GIL. It needs no GIL itself.
    pub fn gil_holder(&self) -> Option<u64> {
        let memory = File::open("/proc/self/mem").ok()?;
        let read = |state: usize, offset: usize| {
            let mut word = [0; size_of::<usize>()];
            memory.read_exact_at(&mut word, state.checked_add(offset)? as u64).ok()?;
            Some(usize::from_ne_bytes(word))
        };
        // SAFETY: it loads one word of the main interpreter or of the runtime, which are static.
        let first = unsafe { (self.first)(self.interpreter) };
        let is_active = |&state: &usize| {
            self.status.is_none_or(|at| read(state, at).is_some_and(|bits| bits & IS_ACTIVE != 0))
        };
        let states = std::iter::successors(Some(first), |&state| read(state, NEXT));
        read(states.take(MAX_THREADS).find(is_active)?, self.ident).map(|ident| ident as u64)
    }
}
