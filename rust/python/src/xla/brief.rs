//! A callback on the CPU whose arrays are all small.
//!
//! For such arrays, describing them to the runtime costs more than copying them. So the runtime is
//! given a call with no arrays, whose function copies straight from and to XLA's buffers.

use std::sync::Arc;

use anyhow::Result;
use hostline_runtime::calls::{Function, Run, duplicate};
use hostline_runtime::{Kind, require};
use smallvec::{SmallVec, smallvec};

use super::Callback;
use super::abi::{Buffer, CallFrame};
use crate::array::numpy;
use crate::calls::report;
use crate::{Gil, Object, name, with_gil};

/// Larger arrays are better copied without the GIL, as an ordinary call does.
const MAX_ELEMENTS: usize = 16 << 10;

pub struct BriefCallback {
    callback: Arc<Callback>,
    /// The address of XLA's [`CallFrame`].
    frame: usize,
}

impl BriefCallback {
    pub fn suits(frame: &CallFrame) -> bool {
        let elements = |buffer: &Buffer| buffer.shape().iter().product::<usize>();
        frame.args().chain(frame.results()).map(elements).sum::<usize>() <= MAX_ELEMENTS
    }

    /// # Safety
    /// The result runs only while `frame` lives, and the frame's buffers are host memory.
    pub unsafe fn new(callback: Arc<Callback>, frame: &CallFrame) -> BriefCallback {
        BriefCallback { callback, frame: std::ptr::from_ref(frame) as usize }
    }

    fn call(&self, gil: Gil) -> Result<()> {
        // SAFETY: the caller of `new` keeps the frame alive.
        let frame = unsafe { &*(self.frame as *const CallFrame) };
        let mut args: SmallVec<[Object; 8]> = smallvec![self.callback.callable.get(gil).clone()];
        for arg in frame.args() {
            // SAFETY: XLA's buffer is a dense host array of this shape and type.
            args.push(unsafe { numpy::copy_of(gil, arg.address, arg.shape(), arg.dtype()?)? });
        }
        let context = self.callback.context.get(gil).call_method(name!(c"copy"), &[])?;
        let args: SmallVec<[&Object; 8]> = args.iter().collect();
        let results = context.call_method(name!(c"run"), &args)?.items()?;
        require!(
            results.len() == frame.results().count(),
            Value,
            "it gave too few or too many results"
        );
        results.iter().zip(frame.results()).try_for_each(|(result, out)| write(result, out))
    }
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

impl Function for BriefCallback {
    fn name(&self) -> Arc<str> {
        self.callback.function.name()
    }

    fn run(&self, _: &Run) -> Result<()> {
        with_gil(|gil| self.call(gil).map_err(|error| report(gil, error)))
            .unwrap_or_else(|| Err(Kind::Runtime.error("Python is shutting down")))
    }
}
