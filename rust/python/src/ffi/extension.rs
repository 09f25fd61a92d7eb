//! What C++ extensions need: the functions behind `<hostline/python.hpp>`, and the release of the GIL
//! inside the C++ API.
//!
//! Unlike in the other modules here, the caller is C++ and not Python. So an error becomes a C++
//! exception, and no Python exception is set.

#![allow(clippy::boxed_local, reason = "cxx passes an opaque value only in a box")]

use std::sync::Arc;

use anyhow::Result;
use hostline_bridge::CxxError;
use hostline_bridge::ffi::call::Task;
use hostline_bridge::ffi::cause::{Cause, guard_brief};
use hostline_bridge::ffi::device::{Device, Stream};
use hostline_bridge::ffi::run::Function;
use hostline_bridge::ffi::timeline::Semaphore;
use hostline_bridge::ffi::view::View;
use hostline_bridge::foreign::Closure;
use hostline_bridge::interpreter::{self, Interpreter};
use hostline_runtime::Kind;

use crate::interpreter::{error, gil};
use crate::{Gil, Object, array, calls, streams};

#[cxx::bridge(namespace = "hostline::python::extension")]
mod bridge {
    #[namespace = "hostline::bridge"]
    unsafe extern "C++" {
        include!("hostline/bridge/call.rs.h");
        include!("hostline/bridge/cause.rs.h");
        include!("hostline/bridge/timeline.rs.h");
        type Cause = super::Cause;
        type Closure = super::Closure;
        type Device = super::Device;
        type Function = super::Function;
        type Semaphore = super::Semaphore;
        type Stream = super::Stream;
        type Task = super::Task;
        type View = super::View;
    }

    #[namespace = "hostline::python"]
    unsafe extern "C++" {
        include!("holds_gil.hpp");
        fn holds_gil() -> bool;
    }

    // A `usize` is a `PyObject*`: borrowed as an argument, and a new reference as a result. The other
    // pointers are null or valid.
    extern "Rust" {
        unsafe fn view_of(array: usize, stream: *const Stream) -> Result<Box<View>>;
        unsafe fn stream_of(stream: usize, device: *const Device) -> Result<Box<Stream>>;
        unsafe fn device_of(device: usize) -> Result<Box<Device>>;
        unsafe fn semaphore_of(semaphore: usize) -> Result<Box<Semaphore>>;
        fn view_object(view: &View) -> Result<usize>;
        fn stream_object(stream: &Stream) -> Result<usize>;
        fn task_object(task: &Task) -> Result<usize>;
        /// `read_feed` is empty, or takes a `FeedRequest`.
        unsafe fn function_object(function: Box<Function>, read_feed: Closure) -> Result<usize>;
        /// Sets the Python exception for an error. The thread holds the GIL.
        unsafe fn raise_cause(cause: &Cause);
    }
}

/// Tells the C++ API that it is running inside Python.
pub fn start() {
    interpreter::set(Interpreter { without_gil, current_span });
}

/// Runs `body` if this thread holds the GIL.
fn if_gil_is_held<T>(body: impl FnOnce(Gil) -> T) -> Option<T> {
    // SAFETY: Python has just said that this thread holds the GIL.
    let gil = bridge::holds_gil().then(|| unsafe { Gil::assume() })?;
    Some(gil::entered(gil, || body(gil)))
}

fn without_gil(body: &mut dyn FnMut()) {
    struct KnowsNoPython<'a>(&'a mut dyn FnMut());
    // SAFETY: the closure stays on this thread. `Send` is asked for only to keep Python's objects
    // out of it, and the crate that makes it cannot name those.
    unsafe impl Send for KnowsNoPython<'_> {}
    impl KnowsNoPython<'_> {
        fn run(&mut self) {
            self.0();
        }
    }
    let mut body = KnowsNoPython(body);
    if_gil_is_held(|gil| gil::without_gil(gil, || body.run())).unwrap_or_else(|| body.run());
}

fn current_span() -> Option<Arc<str>> {
    if_gil_is_held(|gil| super::span::current(gil).ok()?)?
}

/// Wraps the body of each function here.
fn guard<T>(operation: &'static str, body: impl FnOnce(Gil) -> Result<T>) -> Result<T, CxxError> {
    let needs_gil =
        || Err(Kind::Runtime.error("this thread does not hold the GIL; acquire it first"));
    guard_brief(operation, || if_gil_is_held(body).unwrap_or_else(needs_gil))
}

/// Wraps the body of a function that converts a Python object.
///
/// # Safety
/// `object` is 0 or the address of a live Python object.
unsafe fn convert<T>(
    operation: &'static str,
    object: usize,
    body: impl FnOnce(&Object) -> Result<T>,
) -> Result<Box<T>, CxxError> {
    guard(operation, |_| {
        hostline_runtime::require!(object != 0, Value, "the PyObject* is null; pass an object");
        // SAFETY: the object is alive, and the thread holds the GIL.
        body(&unsafe { Object::borrow(object as _) }).map(Box::new)
    })
}

fn new_reference(make: impl FnOnce(Gil) -> Result<Object>) -> Result<usize, CxxError> {
    guard("to_python", |gil| Ok(make(gil)?.into_ptr() as usize))
}

unsafe fn view_of(array: usize, stream: *const Stream) -> Result<Box<View>, CxxError> {
    // SAFETY: the caller passes null or a valid pointer.
    let stream = unsafe { stream.as_ref() };
    let import = |object: &Object| {
        let (gil, array) = (object.gil(), array::require(object, "array")?);
        match stream {
            _ if array.view.is_host() => {}
            Some(stream) => array.placement().make_ready(gil, &stream.0)?,
            None => {
                array.placement().make_ready(gil, &streams::current(gil, array.view.device())?)?
            }
        }
        Ok(View(array.view))
    };
    // SAFETY: the caller passes a live object.
    unsafe { convert("to_view", array, import) }
}

unsafe fn stream_of(stream: usize, device: *const Device) -> Result<Box<Stream>, CxxError> {
    // SAFETY: the caller passes null or a valid pointer.
    let device = unsafe { device.as_ref() }.map(|device| &device.0);
    let import = |object: &Object| match (object.optional(), device) {
        (Some(named), _) => streams::stream_of(named, device.filter(|it| it.context().is_some())),
        (None, Some(device)) => streams::current(object.gil(), device),
        (None, None) => streams::current(object.gil(), &streams::device_of(object)?),
    };
    // SAFETY: the caller passes a live object.
    unsafe { convert("to_stream", stream, |object| import(object).map(Stream)) }
}

unsafe fn device_of(device: usize) -> Result<Box<Device>, CxxError> {
    // SAFETY: the caller passes a live object.
    unsafe { convert("to_device", device, |object| streams::device_of(object).map(Device)) }
}

unsafe fn semaphore_of(semaphore: usize) -> Result<Box<Semaphore>, CxxError> {
    let import = |object: &Object| super::timeline::semaphore_of(object).cloned().map(Semaphore);
    // SAFETY: the caller passes a live object.
    unsafe { convert("to_semaphore", semaphore, import) }
}

fn view_object(view: &View) -> Result<usize, CxxError> {
    new_reference(|gil| array::objects::wrap_view(gil, view.0.clone()))
}

fn stream_object(stream: &Stream) -> Result<usize, CxxError> {
    new_reference(|gil| streams::objects::wrap_stream(gil, stream.0.clone()))
}

fn task_object(task: &Task) -> Result<usize, CxxError> {
    new_reference(|gil| super::call::wrap_cpp_task(gil, task.0.clone()))
}

unsafe fn function_object(function: Box<Function>, read_feed: Closure) -> Result<usize, CxxError> {
    // SAFETY: the caller passes a `read_feed` closure of the kind that `CppFunction::new` requires.
    let function = unsafe { calls::cpp::CppFunction::new(*function, read_feed) };
    new_reference(|gil| function.into_native(gil))
}

unsafe fn raise_cause(cause: &Cause) {
    let lost = Kind::Runtime.error("an error came while this thread was ending");
    _ = error::guard("hostline", |gil| -> Result<()> {
        Err(error::Exception::new(error::to_exception(gil, cause.0.as_ref().unwrap_or(&lost)))
            .into())
    });
}
