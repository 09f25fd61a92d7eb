//! Keeps a fork out of the middle of hostline's imports.
//!
//! Modules are imported on first use, often by a worker. A child that is forked meanwhile inherits
//! the module's lock with no thread to release it, and hangs at its own first use.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;
use pyo3_ffi::*;

use crate::{Gil, Object, name, without_gil};

/// How long a fork waits. There is a limit because the import may itself wait for the forking
/// thread.
const PATIENCE: Duration = Duration::from_secs(5);

static IMPORTING: AtomicUsize = AtomicUsize::new(0);

/// Runs `body`, which may import, and has `os.fork` wait for it.
pub(crate) fn after<T>(body: impl FnOnce() -> T) -> T {
    IMPORTING.fetch_add(1, SeqCst);
    let value = body();
    // Already 0 in a child that `body` forked.
    _ = IMPORTING.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    value
}

pub(crate) fn start(gil: Gil) -> Result<()> {
    let definition = Box::leak(Box::new(PyMethodDef {
        ml_name: c"wait_for_imports".as_ptr(),
        ml_meth: PyMethodDefPointer { PyCFunction: wait_for_imports },
        ml_flags: METH_NOARGS,
        ml_doc: ptr::null(),
    }));
    // SAFETY: the definition lives for ever, and the result is a new reference.
    let hook = unsafe { Object::steal(PyCFunction_New(definition, ptr::null_mut()))? };
    let register = gil.import(c"os")?.getattr(name!(c"register_at_fork"))?;
    register.call_with(&gil.tuple([])?, Some(&gil.dict([("before", hook)])?)).map(drop)
}

unsafe extern "C" fn wait_for_imports(_: *mut PyObject, _: *mut PyObject) -> *mut PyObject {
    // SAFETY: Python calls this.
    let (gil, start) = (unsafe { Gil::assume() }, Instant::now());
    let _outermost = crate::interpreter::exit::SleepAtExit::new();
    while IMPORTING.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        without_gil(gil, || std::thread::sleep(Duration::from_micros(200)));
    }
    gil.none().into_ptr()
}

/// Forgets the threads that a forked child does not have.
pub(crate) fn in_child() {
    IMPORTING.store(0, SeqCst);
}
