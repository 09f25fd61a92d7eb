//! A callback on the CPU whose arrays are all small.
//!
//! It has no stream, task or time limit, and setting up an ordinary call would take longer than
//! such a function does. So its arrays are copied straight from and to XLA's buffers.

use anyhow::{Context, Result};
use hostline_runtime::calls::duplicate;
use hostline_runtime::threads::callback::as_run;
use hostline_runtime::{Kind, require};
use smallvec::{SmallVec, smallvec};

use super::Callback;
use super::abi::{Buffer, CallFrame};
use crate::array::numpy;
use crate::calls::report;
use crate::{Gil, Object, name, with_gil};

/// Larger arrays are better copied without the GIL, as an ordinary call does.
const MAX_ELEMENTS: usize = 16 << 10;

pub fn suits(frame: &CallFrame) -> bool {
    let elements = |buffer: &Buffer| buffer.shape().iter().product::<usize>();
    frame.args().chain(frame.results()).map(elements).sum::<usize>() <= MAX_ELEMENTS
}

/// Runs the callback on this thread. `frame` must be one that XLA gave to the CPU's handler.
pub fn run(callback: &Callback, frame: &CallFrame) -> Result<()> {
    let with_traceback = |gil| call(gil, callback, frame).map_err(|error| report(gil, error));
    as_run(Some(0), None, || with_gil(with_traceback))
        .unwrap_or_else(|| Err(Kind::Runtime.error("Python is shutting down")))
        .with_context(|| format!("the host function {} failed", callback.function.name()))
}

fn call(gil: Gil, callback: &Callback, frame: &CallFrame) -> Result<()> {
    let mut args: SmallVec<[Object; 8]> = smallvec![callback.callable.get(gil).clone()];
    for arg in frame.args() {
        // SAFETY: on the CPU, XLA's buffer is a dense host array of this shape and type.
        args.push(unsafe { numpy::copy_of(gil, arg.address, arg.shape(), arg.dtype()?)? });
    }
    let context = callback.context.get(gil).call_method(name!(c"copy"), &[])?;
    let args: SmallVec<[&Object; 8]> = args.iter().collect();
    let results = context.call_method(name!(c"run"), &args)?.items()?;
    require!(
        results.len() == frame.results().count(),
        Value,
        "it returned the wrong number of results; return one for each output"
    );
    results.iter().zip(frame.results()).try_for_each(|(result, out)| write(result, out))
}

/// `hostline.jax` has checked the result, with a better message. This check keeps memory safe.
fn write(result: &Object, out: &Buffer) -> Result<()> {
    // SAFETY: `result` outlives the view.
    let (view, dtype) = (unsafe { numpy::lend(result)? }, out.dtype()?);
    let Some(mut view) = view.filter(|it| it.shape() == out.shape() && it.dtype() == dtype) else {
        return Err(result.wrong_type("a result", "a NumPy array of its output's shape and dtype"));
    };
    if !view.layout().is_dense() {
        view = duplicate(&view, None)?;
    }
    let (from, to) = (view.address() as *const u8, out.address as *mut u8);
    // SAFETY: both are dense host arrays of this size, and no Python object has XLA's buffer.
    unsafe { std::ptr::copy_nonoverlapping(from, to, view.nbytes()) };
    Ok(())
}
