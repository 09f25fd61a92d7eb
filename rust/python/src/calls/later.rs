//! Runs that a `concurrent.futures.Future` finishes. An `async def` function is one of them, since
//! `hostline/_coroutines.py` wraps it in a function that returns a future.

use std::ptr;
use std::sync::Mutex;

use anyhow::{Context, Result};
use hostline_runtime::calls::{Pending, Run};
use hostline_runtime::threads::lock;
use pyo3_ffi::*;

use super::function::{answer, report};
use super::{Convention, wake};
use crate::array::numpy;
use crate::interpreter::cached::Key;
use crate::{Gil, Held, Object, guard, imported, name};

/// What the future's done callback owns, until the callback runs.
type Waiting = Mutex<Option<(Pending, Convention)>>;

/// Whether `value` is a future. Asking imports nothing.
pub fn is_future(value: &Object) -> Result<bool> {
    let gil = value.gil();
    let is_common = value.is_none()
        || value.type_ptr().cast() == imported!(gil, c"numpy", c"ndarray")?.as_ptr()
        || value.passes(PyTuple_CheckExact);
    Ok(!is_common
        && gil.loaded_module(name!(c"concurrent.futures").get(gil))?.is_some()
        && value.is_instance(imported!(gil, c"concurrent.futures", c"Future")?))
}

/// Has `future` answer `run`, on whichever thread completes it.
///
/// A timeout cancels the future only if it `stands_for_coroutine`. The user's own future may be
/// shared, and cancelling it would make its `set_result` raise.
pub fn finish_with(
    run: &Run,
    future: &Object,
    convention: Convention,
    stands_for_coroutine: bool,
) -> Result<()> {
    let cancel = || wake::PROMPT.waker(&future.getattr(name!(c"cancel"))?);
    let cancel = stands_for_coroutine.then(cancel).transpose()?;
    let callback = done_callback(future.gil(), Mutex::new(Some((run.defer()?, convention))))?;
    // The run keeps the future, so that one which nobody else holds still ends in a timeout.
    let kept = Held::new(future.clone());
    run.on_end(move |is_abandoned| {
        cancel.filter(|_| is_abandoned).into_iter().for_each(|cancel| cancel());
        drop(kept);
    });
    future.call_method(name!(c"add_done_callback"), &[&callback]).map(drop)
}

/// A Python function of a future, which answers the run that is `waiting`.
fn done_callback(gil: Gil, waiting: Waiting) -> Result<Object> {
    struct Definition(PyMethodDef);
    // SAFETY: it points only to constants, and Python never writes to it.
    unsafe impl Sync for Definition {}
    static DEFINITION: Definition = Definition(PyMethodDef {
        ml_name: c"finish_call".as_ptr(),
        ml_meth: PyMethodDefPointer { PyCFunction: on_done },
        ml_flags: METH_O,
        ml_doc: ptr::null(),
    });
    let (definition, capsule) = (ptr::from_ref(&DEFINITION.0), numpy::capsule_of(gil, waiting)?);
    // SAFETY: the definition lives for ever, and the result is a new reference.
    unsafe { Object::steal(PyCFunction_New(definition.cast_mut(), capsule.as_ptr())) }
}

unsafe extern "C" fn on_done(capsule: *mut PyObject, future: *mut PyObject) -> *mut PyObject {
    let none = guard("call", |gil| {
        // SAFETY: Python passes the live capsule of `done_callback`, and a live argument.
        let (waiting, future) = unsafe {
            (&*PyCapsule_GetPointer(capsule, ptr::null()).cast::<Waiting>(), Object::borrow(future))
        };
        let waiting = lock(waiting).take();
        if let Some((run, convention)) = waiting.filter(|(run, _)| run.is_open()) {
            let answered = result_of(&future).and_then(|value| answer(&run, &convention, &value));
            answered.unwrap_or_else(|error| run.fail(report(gil, error)));
        }
        Ok(gil.none())
    });
    none.map_or(ptr::null_mut(), Object::into_ptr)
}

fn result_of(future: &Object) -> Result<Object> {
    let result = future.call_method(name!(c"result"), &[]);
    match result.is_err() && future.call_method(name!(c"cancelled"), &[])?.is_true()? {
        true => result.context("its future was cancelled"),
        false => result,
    }
}
