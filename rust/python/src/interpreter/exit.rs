//! Daemon threads that are inside hostline when the interpreter exits.
//!
//! Before Python 3.14, a thread that asks for the GIL during shutdown is ended by `pthread_exit`,
//! which unwinds it. Any step into Python may ask, even a lookup or a release, and Rust frames do
//! not survive being unwound so. Such a thread sleeps instead, as it does from 3.14 on.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use hostline_runtime::threads::pool;

use super::hooks;
use crate::{Object, imported, name};

static BEGUN: AtomicBool = AtomicBool::new(false);

pub(crate) fn begin() {
    BEGUN.store(true, SeqCst);
}

/// Turns an exit status of 0 into 1. Only the C library's exit handlers are told the status.
pub(crate) fn refuse_success() {
    extern "C" fn check(status: c_int, _: *mut c_void) {
        if status == 0 {
            let text = "hostline: the exit status is 1, because queued work failed or was cut \
                        short and no exception told the program; call hl.check() before the exit\n";
            let mut stderr = libc::pollfd { fd: 2, events: libc::POLLOUT, revents: 0 };
            // SAFETY: both pointers are valid. The poll keeps a full pipe from blocking the exit.
            unsafe {
                if libc::poll(&mut stderr, 1, 0) == 1 {
                    libc::write(stderr.fd, text.as_ptr().cast(), text.len());
                }
            }
            // SAFETY: glibc lets a handler call `exit`, and then runs the remaining handlers.
            unsafe { libc::exit(1) };
        }
    }
    // SAFETY: this module is never unloaded, and the handler ignores its argument.
    unsafe { on_exit(check, ptr::null_mut()) };
}

/// Room for the C library's `struct _pthread_cleanup_buffer`.
type Cleanup = [usize; 4];

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn _pthread_cleanup_push(_: *mut Cleanup, routine: extern "C" fn(*mut c_void), _: *mut c_void);
    fn _pthread_cleanup_pop(_: *mut Cleanup, execute: c_int);
}

thread_local! {
    /// glibc runs a handler once unwinding has passed its buffer. This one is on the heap, which
    /// counts as passed from the start, so no frame is touched. It is taken while it is in use.
    static CLEANUP: Cell<Option<Box<Cleanup>>> = Cell::new(Some(Box::default()));
}

/// While it lives, shutdown puts this thread to sleep, and does not unwind it.
pub(crate) struct SleepAtExit(NonNull<Cleanup>);

impl SleepAtExit {
    /// `None` where an outer one lives.
    #[inline]
    pub fn new() -> Option<SleepAtExit> {
        extern "C" fn sleep(_: *mut c_void) {
            while BEGUN.load(SeqCst) {
                std::thread::park();
            }
        }
        let buffer = NonNull::from(Box::leak(CLEANUP.try_with(Cell::take).ok()??));
        // SAFETY: the buffer lives until `drop` pops it, on this thread and in order.
        unsafe { _pthread_cleanup_push(buffer.as_ptr(), sleep, ptr::null_mut()) };
        Some(SleepAtExit(buffer))
    }
}

impl Drop for SleepAtExit {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: pairs with the push and the leak in `new`.
        let buffer = unsafe {
            _pthread_cleanup_pop(self.0.as_ptr(), 0);
            Box::from_raw(self.0.as_ptr())
        };
        _ = CLEANUP.try_with(|it| it.set(Some(buffer)));
    }
}

/// The exception to raise in place of `exception`. Work that the exit has failed ends a daemon
/// thread by `SystemExit`: printing a traceback could hold stderr's lock, and so abort the exit.
#[cold]
pub(crate) fn quieten(exception: Object) -> Object {
    let replacement = || -> Result<Option<Object>> {
        let gil = exception.gil();
        let (own, cause) = (hooks::ERROR.get(gil)?, exception.getattr(name!(c"__cause__"))?);
        // A call's cause is hostline's own error where the exit has taken its GPU away.
        let is_from_the_exit =
            exception.is_instance(own) && cause.optional().is_none_or(|it| it.is_instance(own));
        is_from_the_exit.then(|| imported!(gil, c"builtins", c"SystemExit")?.call(&[])).transpose()
    };
    if !BEGUN.load(SeqCst) || crate::interpreter::gil::is_main_thread() || pool::on_worker() {
        return exception;
    }
    replacement().ok().flatten().unwrap_or(exception)
}
