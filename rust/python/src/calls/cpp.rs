//! A C++ extension's function as a call's function.
//!
//! Python sees it as a `hostline.Native`, so that it goes wherever those do. The `Native`'s address
//! is [`MARKER`], and its `user_data` is a capsule that owns the function.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use anyhow::Result;
use hostline_bridge::ffi::run;
use hostline_bridge::foreign::{Closure, Owned};
use hostline_runtime::calls::{Function, Run, Values};
use hostline_runtime::{Kind, require};
use pyo3_ffi::{PyCapsule_GetPointer, PyCapsule_New, PyErr_Occurred, PyObject};

use crate::interpreter::error::Exception;
use crate::interpreter::hooks;
use crate::{Gil, Object};

/// hostline never calls this. It is a function so that anyone else who does gets a failure.
static MARKER: extern "C" fn() -> c_int = {
    extern "C" fn fail() -> c_int {
        1
    }
    fail
};

pub struct CppFunction {
    function: run::Function,
    read_feed: Closure,
}

/// The argument of `read_feed`. cpp/extension/python.cpp declares the same struct.
#[repr(C)]
struct FeedRequest {
    keywords: *mut PyObject,
    values: *mut Owned,
}

impl CppFunction {
    /// # Safety
    /// `read_feed` is empty, or takes a [`FeedRequest`].
    pub unsafe fn new(function: run::Function, read_feed: Closure) -> CppFunction {
        CppFunction { function, read_feed }
    }

    pub fn into_native(self, gil: Gil) -> Result<Object> {
        unsafe extern "C" fn destroy(capsule: *mut PyObject) {
            // SAFETY: the capsule owns the reference that was made below.
            drop(unsafe {
                Arc::<CppFunction>::from_raw(PyCapsule_GetPointer(capsule, ptr::null()).cast())
            });
        }
        let pointer = Arc::into_raw(Arc::new(self)).cast_mut();
        // SAFETY: the pointer is not null, and the result is a new reference.
        let capsule =
            unsafe { Object::steal(PyCapsule_New(pointer.cast(), ptr::null(), Some(destroy))) };
        hooks::NATIVE.get(gil)?.call(&[&gil.uint(MARKER as usize as u64)?, &capsule?])
    }

    /// Returns the function behind a `Native`, if [`CppFunction::into_native`] made that.
    ///
    /// # Safety
    /// The two values are those of one live `Native`.
    pub unsafe fn behind(address: usize, user_data: usize) -> Option<Arc<CppFunction>> {
        let pointer = user_data as *const CppFunction;
        // SAFETY: with this address, `user_data` is an `Arc` that the `Native`'s capsule owns.
        (address == MARKER as usize).then(|| unsafe {
            Arc::increment_strong_count(pointer);
            Arc::from_raw(pointer)
        })
    }

    /// Has the extension turn the keywords of a feed into a C++ value. `call` names the task.
    pub fn values_for(&self, call: &str, keywords: &Object) -> Result<Values> {
        require!(
            !self.read_feed.is_empty(),
            Type,
            "{call} is a C++ function that takes no values; to feed it, pass a read_feed function \
             to hl::to_python"
        );
        let mut values = Owned::default();
        let request = FeedRequest { keywords: keywords.as_ptr(), values: &raw mut values };
        // SAFETY: the closure takes such a request, and both of its pointers outlive the call.
        let outcome = unsafe { self.read_feed.call(ptr::from_ref(&request).cast()) };
        // SAFETY: the thread holds the GIL.
        if !unsafe { PyErr_Occurred() }.is_null() {
            return Err(Exception::fetch(keywords.gil()));
        }
        outcome.map_err(|error| {
            Kind::Type.error(format_args!("{call} refuses these values: {error}"))
        })?;
        Ok(Arc::new(values))
    }
}

impl Function for CppFunction {
    fn name(&self) -> Arc<str> {
        self.function.name()
    }

    fn run(&self, run: &Run) -> Result<()> {
        self.function.run(run)
    }
}
