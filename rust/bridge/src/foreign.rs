//! What C++ hands over: objects to keep alive, and functions to call. The structs here are
//! declared in `hostline/detail/foreign.hpp`.

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use hostline_runtime::threads::reaper::FOREIGN_OBJECTS;

/// Gives a type its name in C++, so that several cxx modules can use it.
macro_rules! share {
    ($kind:ident $type:ty = $name:literal) => {
        // SAFETY: C++ knows the type by this name and, if it is trivial, by the same layout.
        unsafe impl cxx::ExternType for $type {
            type Id = cxx::type_id!($name);
            type Kind = cxx::kind::$kind;
        }
    };
}
pub(crate) use share;

/// Owns a C++ object, or nothing. Any thread may drop it. The object's destructor may block or call
/// hostline, so a reaper thread runs that.
#[derive(Default)]
#[repr(C)]
pub struct Owned {
    data: *mut c_void,
    destroy: Option<unsafe extern "C" fn(*mut c_void)>,
}
share!(Trivial Owned = "hostline::bridge::Owned");

// SAFETY: whoever hands an object over lets any thread use and destroy it.
unsafe impl Send for Owned {}
// SAFETY: whoever hands an object over lets several threads use it.
unsafe impl Sync for Owned {}

impl Owned {
    pub fn address(&self) -> usize {
        self.data as usize
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            crate::exit::prepare();
            let data = self.data as usize;
            FOREIGN_OBJECTS.defer(Box::new(move || {
                // After `retire_reaper`, the reaper sleeps here for good. Its stack still points to
                // the objects, so a leak checker does not report them.
                while RETIRED.load(Ordering::Acquire) {
                    std::thread::park();
                }
                // SAFETY: `destroy` and `data` come from one `Owned`, which is dropped only once.
                unsafe { destroy(data as _) };
            }));
        }
    }
}

static RETIRED: AtomicBool = AtomicBool::new(false);

/// Waits at most `time` for the objects dropped so far to be destroyed. Later ones never are, since
/// their destructors would race with those of the program's statics, or with Python's shutdown.
pub fn retire_reaper(time: Duration) {
    if FOREIGN_OBJECTS.has_started() {
        let (done, report) = mpsc::channel();
        FOREIGN_OBJECTS.defer(Box::new(move || {
            // The reaper sets this itself, so that it starts no destructor while the waiter wakes.
            RETIRED.store(true, Ordering::Release);
            _ = done.send(());
        }));
        _ = report.recv_timeout(time);
    }
    RETIRED.store(true, Ordering::Release);
}

/// Holds the exception that a C++ function threw. `what` is null if the function returned normally.
/// Otherwise it is the message, which lives as long as `exception`.
#[repr(C)]
pub struct Thrown {
    exception: Owned,
    what: *const c_char,
}
share!(Trivial Thrown = "hostline::bridge::Thrown");

impl Thrown {
    /// Returns the exception, if there is one, as an [`Exception`].
    pub fn into_result(self) -> Result<()> {
        let Thrown { exception, what } = self;
        if what.is_null() {
            return Ok(());
        }
        // SAFETY: only C++ makes a `Thrown`, with a C string that `exception` keeps alive.
        let message = unsafe { CStr::from_ptr(what) }.to_string_lossy().into_owned();
        Err(Exception { object: exception, message }.into())
    }
}

/// Owns a C++ function object, which Rust calls through `invoke`.
#[repr(C)]
pub struct Closure {
    state: Owned,
    invoke: unsafe extern "C" fn(state: *mut c_void, argument: *const c_void) -> Thrown,
}
share!(Trivial Closure = "hostline::bridge::Closure");

impl Closure {
    /// Calls the function. If the function throws, the error is an [`Exception`].
    ///
    /// # Safety
    /// `argument` is what the function expects.
    pub unsafe fn call(&self, argument: *const c_void) -> Result<()> {
        // SAFETY: the state lives as long as `self`, and `invoke` never unwinds.
        unsafe { (self.invoke)(self.state.data, argument) }.into_result()
    }

    /// Returns whether C++ gave no function.
    pub fn is_empty(&self) -> bool {
        self.state.data.is_null()
    }
}

/// Carries a C++ exception through Rust as an error, so that C++ can get the same object back.
pub struct Exception {
    object: Owned,
    message: String,
}

impl Exception {
    pub fn address(&self) -> usize {
        self.object.address()
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Exception {}
