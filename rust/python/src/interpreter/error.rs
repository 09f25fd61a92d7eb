//! Python exceptions inside anyhow chains, and anyhow chains as Python exceptions.

use std::{fmt, ptr};

use anyhow::Result;
use hostline_bridge::{catch_panic, in_operation};
use hostline_layout::error::{Fault, Kind};
use hostline_runtime::calls::Failure;
use hostline_runtime::remote::Thrown;
use pyo3_ffi::*;

use super::gil::{self, Held};
use super::hooks;
use crate::{Gil, Object, name};

/// A Python exception as a link of an anyhow chain. It may be shown and dropped on any thread.
///
/// If the chain has a [`Fault`], this becomes the `__cause__` of that fault's exception. Otherwise
/// it is raised again unchanged.
pub struct Exception {
    value: Held,
    text: String,
}

impl Exception {
    /// Takes the exception that is set.
    #[cold]
    pub fn fetch(gil: Gil) -> anyhow::Error {
        match take_raised(gil) {
            Some(value) => Exception::new(value).into(),
            None => Kind::Runtime.error("a Python call failed without an exception"),
        }
    }

    pub fn new(value: Object) -> Exception {
        Exception { text: describe(&value), value: Held::new(value) }
    }

    pub fn value(&self, gil: Gil) -> &Object {
        self.value.get(gil)
    }

    /// The Python exception in `error`, if there is one.
    pub fn find(error: &anyhow::Error) -> Option<&Exception> {
        error.chain().find_map(|link| link.downcast_ref())
    }

    /// Whether `error` holds an exception of `class`.
    pub fn matches(error: &anyhow::Error, class: &Object) -> bool {
        Exception::find(error).is_some_and(|found| found.value(class.gil()).is_instance(class))
    }
}

/// Clears the exception that is set, if any, and returns it with its traceback.
#[allow(deprecated, reason = "the replacement needs Python 3.12")]
pub fn take_raised(_: Gil) -> Option<Object> {
    let (mut class, mut value, mut traceback) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the three are references that this function owns, or null.
    unsafe {
        PyErr_Fetch(&mut class, &mut value, &mut traceback);
        if class.is_null() {
            return None;
        }
        PyErr_NormalizeException(&mut class, &mut value, &mut traceback);
        if !traceback.is_null() {
            PyException_SetTraceback(value, traceback);
            Py_DECREF(traceback);
        }
        Py_DECREF(class);
        Object::steal(value).ok()
    }
}

/// Undoes [`take_raised`].
#[allow(deprecated, reason = "the replacement needs Python 3.12")]
pub fn restore(exception: Object) {
    // SAFETY: the call takes the three new references.
    unsafe {
        let traceback = PyException_GetTraceback(exception.as_ptr());
        PyErr_Restore(exception.class().into_ptr(), exception.into_ptr(), traceback);
    }
}

/// An exception of a class that has no [`Kind`], such as `AttributeError`.
#[cold]
pub fn builtin(class: &Object, message: impl fmt::Display) -> anyhow::Error {
    let exception = class.gil().str(&message.to_string()).and_then(|text| class.call(&[&text]));
    exception.map_or_else(|error| error, |exception| Exception::new(exception).into())
}

/// Formats an exception as `Class: message`. It avoids the methods of [`Object`] that fetch
/// exceptions, since those call this function.
fn describe(exception: &Object) -> String {
    let text = |pointer: *mut PyObject| {
        // SAFETY: `pointer` is a new reference or null.
        let text = unsafe { Object::steal_or_clear(pointer) };
        text.map(|text| text.escaped()).unwrap_or_default()
    };
    // SAFETY: the exception and its class are alive.
    let (class, message) = unsafe {
        let class = PyObject_GetAttrString(exception.type_ptr().cast(), c"__name__".as_ptr());
        (text(class), text(PyObject_Str(exception.as_ptr())))
    };
    if message.is_empty() { class } else { format!("{class}: {message}") }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Exception {}

/// The error of a bridged function whose Python exception is already set.
pub struct Raised;

impl fmt::Display for Raised {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

/// Wraps the body of every function that Python calls: sets the exception for an error or a panic,
/// with `operation` at the start of its message.  Nothing else may call it.
#[inline]
pub fn guard<T>(operation: &'static str, body: impl FnOnce(Gil) -> Result<T>) -> Result<T, Raised> {
    // SAFETY: Python has called this thread.
    let gil = unsafe { Gil::assume() };
    let outcome = gil::entered(gil, || {
        catch_panic(|| body(gil)).map_err(|e| {
            crate::interpreter::exit::quieten(to_exception(gil, &in_operation(operation, e)))
        })
    });
    outcome.map_err(|exception| raise(&exception))
}

/// The exception that stands for `error`.
#[cold]
pub fn to_exception(gil: Gil, error: &anyhow::Error) -> Object {
    if let Some(thrown) = error.downcast_ref::<Thrown>() {
        return rebuild(gil, thrown).unwrap_or_else(|failure| to_exception(gil, &failure));
    }
    let failure = error.downcast_ref::<Failure>().inspect(|failure| failure.mark_seen());
    let cause = match failure {
        Some(failure) => failure.cause().map(|cause| to_exception(gil, cause)),
        None => Exception::find(error).map(|found| found.value(gil).clone()),
    };
    let kind = error.downcast_ref::<Fault>().map(|fault| fault.kind);
    match (kind, &cause) {
        (None, Some(original)) => return original.clone(),
        (Some(Kind::Interrupted), _) => {
            if let Some(interruption) = gil::take_interruption(gil) {
                return interruption;
            }
        }
        _ => {}
    }
    crate::interpreter::gil_holder::describe_new(gil);
    let exception = create(gil, kind.unwrap_or(Kind::Runtime), &format!("{error:#}"));
    if let Some(cause) = cause {
        // SAFETY: both are exceptions, and the call takes the new reference.
        unsafe { PyException_SetCause(exception.as_ptr(), cause.into_ptr()) };
    }
    if let Some(Ok(run)) = failure.map(|failure| gil.uint(failure.run())) {
        _ = exception.setattr(name!(c"run"), &run);
    }
    exception
}

/// An isolated process's exception, with its traceback as the cause.
fn rebuild(gil: Gil, thrown: &Thrown) -> Result<Object> {
    let (summary, details) = (gil.str(&thrown.summary)?, gil.str(&thrown.details)?);
    let load = hooks::LOAD_EXCEPTION.get(gil)?;
    load.call(&[&gil.bytes(&thrown.payload)?, &summary, &details])
}

/// Makes `exception` the one that is set.
pub fn raise(exception: &Object) -> Raised {
    // SAFETY: the exception and its class are alive.
    unsafe { PyErr_SetObject(exception.type_ptr().cast(), exception.as_ptr()) };
    Raised
}

fn create(gil: Gil, kind: Kind, message: &str) -> Object {
    let created = class_of(gil, kind).and_then(|class| {
        let exception = class.call(&[&gil.str(message)?])?;
        if let Kind::Device(code) = kind {
            exception.setattr(name!(c"code"), &gil.int(code.into())?)?;
        }
        Ok(exception)
    });
    created.unwrap_or_else(|failure| to_exception(gil, &failure))
}

fn class_of(gil: Gil, kind: Kind) -> Result<Object> {
    // SAFETY: the built-in exception classes live as long as the interpreter.
    unsafe {
        Ok(match kind {
            Kind::Type => Object::borrow(PyExc_TypeError),
            Kind::Value => Object::borrow(PyExc_ValueError),
            Kind::Index => Object::borrow(PyExc_IndexError),
            Kind::Buffer => Object::borrow(PyExc_BufferError),
            Kind::Memory => Object::borrow(PyExc_MemoryError),
            Kind::Timeout => Object::borrow(PyExc_TimeoutError),
            Kind::Interrupted => Object::borrow(PyExc_KeyboardInterrupt),
            Kind::Device(_) => hooks::DEVICE_ERROR.get(gil)?.clone(),
            Kind::Callback => hooks::CALLBACK_ERROR.get(gil)?.clone(),
            Kind::CallbackTimeout => hooks::CALLBACK_TIMEOUT.get(gil)?.clone(),
            Kind::Semaphore => hooks::SEMAPHORE_ERROR.get(gil)?.clone(),
            Kind::Runtime => hooks::ERROR.get(gil)?.clone(),
        })
    }
}
