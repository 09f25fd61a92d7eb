//! The handlers that XLA calls for `hostline.jax`, one for the CPU and one for GPUs.
//!
//! A compiled program holds only a key, under which its callback was registered here. So a handler
//! can set a call up without the GIL.

mod abi;
mod brief;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use hostline_bridge::catch_panic;
use hostline_layout::cpu::DefaultFloatMode;
use hostline_runtime::calls::{
    Call, Failure, Function, OnError, Output, Report, Signature, duplicate,
};
use hostline_runtime::threads::lock;
use hostline_runtime::{Deadline, Device, Layout, Op, Place, Stream, Target, View};

use crate::Held;
use crate::interpreter::gil;
use abi::CallFrame;

/// A Python function of flat arrays, as `hostline.jax` has registered it.
pub struct Callback {
    pub callable: Held,
    /// Each run gets a copy of these `contextvars`.
    pub context: Held,
    /// The same two, as the function of an ordinary call.
    pub function: Arc<dyn Function>,
}

static CALLBACKS: Mutex<BTreeMap<u64, Arc<Callback>>> = Mutex::new(BTreeMap::new());

pub fn register(callback: Callback) -> u64 {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let key = KEYS.fetch_add(1, Ordering::Relaxed);
    lock(&CALLBACKS).insert(key, Arc::new(callback));
    key
}

pub fn forget(key: u64) {
    lock(&CALLBACKS).remove(&key);
}

/// Runs the function on XLA's own thread.
pub extern "C" fn on_cpu(frame: &CallFrame) -> *mut c_void {
    handle(frame, || {
        gil::keep_thread_state();
        match brief::suits(frame) {
            true => brief::run(&*callback_of(frame)?, frame),
            false => call_of(frame, Device::cpu(), Place::Host)?.run_here(),
        }
    })
}

/// Queues the call on XLA's stream, and waits for its answer. XLA can be told of a failure only
/// before this returns.
pub extern "C" fn on_gpu(frame: &CallFrame) -> *mut c_void {
    handle(frame, || {
        // SAFETY: XLA's stream outlives the work on it.
        let stream = unsafe { Stream::from_handle(frame.stream()?, None, None)? };
        let call = Op::Call(call_of(frame, stream.device(), Place::Device)?);
        let task = call.submit(Target::Stream(&stream))?.task.expect("a call has a task");
        task.outcome(Deadline::NEVER)
    })
}

/// Runs `execute` when XLA asks for that, and gives XLA its error with the traceback.
fn handle(frame: &CallFrame, execute: impl FnOnce() -> Result<()>) -> *mut c_void {
    // XLA's threads flush subnormal numbers to zero, and so would any worker started from here.
    let _mode = DefaultFloatMode::enter();
    frame.handle(|| {
        catch_panic(execute).map_err(|error| {
            let reported = || error.downcast_ref::<Report>().map(|report| &*report.details);
            let details = error.downcast_ref::<Failure>().map(Failure::details).or_else(reported);
            let details = details.unwrap_or_default();
            format!("hostline: {error:#}\n{details}")
        })
    })
}

fn callback_of(frame: &CallFrame) -> Result<Arc<Callback>> {
    let callback = lock(&CALLBACKS).get(&frame.key()?).cloned();
    callback.context("the callback belongs to another process; compile again")
}

fn call_of(frame: &CallFrame, device: &Device, place: Place) -> Result<Call> {
    let function = callback_of(frame)?.function.clone();
    let view = |buffer: &abi::Buffer| {
        let dtype = buffer.dtype()?;
        let layout = Layout::dense(buffer.shape(), dtype.size())?;
        // SAFETY: XLA keeps a dense buffer until the handler, and the work it queued, have ended.
        unsafe { View::foreign(buffer.address, layout, dtype, device.clone(), place, Box::new(())) }
    };
    let mut signature = Signature::default();
    for buffer in frame.args() {
        // XLA reuses its buffers, and the function may keep its arguments. A GPU's are copied anyway.
        let arg = view(buffer)?;
        signature.args.push(if arg.is_host() { duplicate(&arg, None)? } else { arg }.into());
    }
    for buffer in frame.results() {
        signature.outs.push(Output { operand: view(buffer)?.into(), on_error: OnError::Zero });
    }
    Ok(Call { function, signature })
}
