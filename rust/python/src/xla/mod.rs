//! The handlers that XLA calls for `hostline.jax`. Neither takes the GIL to set a call up.

mod abi;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use hostline_bridge::catch_panic;
use hostline_layout::cpu::DefaultFloatMode;
use hostline_runtime::calls::{Call, Failure, Function, OnError, Output, Signature, duplicate};
use hostline_runtime::threads::lock;
use hostline_runtime::{Deadline, Device, Layout, Op, Operand, Place, Stream, Target, View};

use crate::interpreter::gil;
use abi::CallFrame;

static FUNCTIONS: Mutex<BTreeMap<u64, Arc<dyn Function>>> = Mutex::new(BTreeMap::new());

pub fn register(function: Arc<dyn Function>) -> u64 {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let key = KEYS.fetch_add(1, Ordering::Relaxed);
    lock(&FUNCTIONS).insert(key, function);
    key
}

pub fn forget(key: u64) {
    lock(&FUNCTIONS).remove(&key);
}

/// Runs the function on XLA's own thread.
pub extern "C" fn on_cpu(frame: &CallFrame) -> *mut c_void {
    handle(frame, || {
        let mut call = call_of(frame, Device::cpu(), Place::Host)?;
        // XLA reuses its buffers, and the function may keep its arguments.
        for arg in &mut call.signature.args {
            arg.view = duplicate(&arg.view, None)?;
        }
        gil::keep_thread_state();
        call.run_here()
    })
}

/// Rings the doorbell, and waits for the answer, since only now can XLA be told of a failure.
pub extern "C" fn on_gpu(frame: &CallFrame) -> *mut c_void {
    handle(frame, || {
        // SAFETY: XLA's stream outlives the work on it.
        let stream = unsafe { Stream::from_handle(frame.stream()?, None, None)? };
        let call = Op::Call(call_of(frame, stream.device(), Place::Device)?);
        let task = call.submit(Target::Stream(&stream))?.task.expect("a call has a task");
        task.outcome(Deadline::NEVER)
    })
}

fn handle(frame: &CallFrame, execute: impl FnOnce() -> Result<()>) -> *mut c_void {
    // XLA's threads flush subnormal numbers to zero, and so would any worker started from here.
    let _mode = DefaultFloatMode::enter();
    frame.handle(|| {
        catch_panic(execute).map_err(|error| {
            let details = error.downcast_ref::<Failure>().map_or("", Failure::details);
            format!("hostline: {error:#}\n{details}")
        })
    })
}

fn call_of(frame: &CallFrame, device: &Device, place: Place) -> Result<Call> {
    let function = lock(&FUNCTIONS).get(&frame.key()?).cloned();
    let function = function.context("the callback belongs to another process; compile again")?;
    let view = |buffer: &abi::Buffer| {
        let dtype = buffer.dtype()?;
        let layout = Layout::dense(buffer.shape(), dtype.size())?;
        // SAFETY: XLA keeps a dense buffer until the handler, and the work it queued, have ended.
        unsafe { View::foreign(buffer.address, layout, dtype, device.clone(), place, Box::new(())) }
    };
    let out = |buffer| Ok(Output { operand: view(buffer)?.into(), on_error: OnError::Zero });
    let args = frame.args().map(|buffer| view(buffer).map(Operand::from)).collect::<Result<_>>()?;
    let outs = frame.results().map(out).collect::<Result<_>>()?;
    Ok(Call { function, signature: Signature { args, outs, ..Signature::default() } })
}
