//! The one way in which C++ hands work to a stream, a queue or a command buffer.

#![allow(clippy::boxed_local, reason = "cxx passes an opaque value only in a box")]

use std::ptr;
use std::sync::Arc;

use hostline_runtime as runtime;
use hostline_runtime::Order;

use super::buffer::Buffer;
use super::call::{Call, Task};
use super::cause::{guard, make};
use super::copy::Transfer;
use super::device::{Device, Stream};
use super::timeline::{Fence, Semaphore};
use crate::foreign::Closure;
use crate::{CxxError, exit};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/buffer.rs.h");
        include!("hostline/bridge/call.rs.h");
        include!("hostline/bridge/copy.rs.h");
        include!("hostline/bridge/timeline.rs.h");
        type Buffer = super::Buffer;
        type Call = super::Call;
        type Closure = super::Closure;
        type Device = super::Device;
        type Fence = super::Fence;
        type Semaphore = super::Semaphore;
        type Stream = super::Stream;
        type Task = super::Task;
        type Transfer = super::Transfer;
    }

    /// Where work goes: to `commands`, to the queue of `device`, or to `stream`. The other pointers
    /// are null, except that a queue has both fences.
    struct Target {
        stream: *const Stream,
        done_on_return: bool,
        device: *const Device,
        wait: *const Fence,
        signal: *const Fence,
        commands: *const CommandBuffer,
    }

    extern "Rust" {
        type Op;
        fn transfer_op(transfer: &Transfer) -> Box<Op>;
        fn call_op(call: Box<Call>) -> Box<Op>;
        fn signal_op(semaphore: &Semaphore, value: u64) -> Box<Op>;
        fn wait_op(semaphore: &Semaphore, value: u64, max_stall: f64) -> Box<Op>;
        /// The argument of `function` is the pointer of a `Box<Stream>`, which it takes over.
        unsafe fn launch_op(function: Closure, name: String) -> Box<Op>;
        fn execute_op(commands: &[Box<CommandBuffer>]) -> Result<Box<Op>>;
        /// A buffer with no memory yet, for `allocate_op`.
        fn deferred_buffer(device: &Device, nbytes: usize) -> Result<Box<Buffer>>;
        fn allocate_op(buffer: &Buffer) -> Box<Op>;
        fn release_op(buffer: &Buffer) -> Box<Op>;
        /// Returns the pointer of a `Box<Task>`, or null if the work has no task.
        unsafe fn submit(op: Box<Op>, target: &Target) -> Result<*mut Task>;
    }

    extern "Rust" {
        type CommandBuffer;
        fn create_command_buffer(device: &Device) -> Box<CommandBuffer>;
        /// Another handle of the same buffer.
        fn share(self: &CommandBuffer) -> Box<CommandBuffer>;
        fn join(self: &CommandBuffer, task: &Task) -> Result<()>;
        fn end(self: &CommandBuffer) -> Result<()>;
    }
}

pub struct Op(runtime::Op);

fn boxed(op: runtime::Op) -> Box<Op> {
    Box::new(Op(op))
}

fn transfer_op(transfer: &Transfer) -> Box<Op> {
    boxed(runtime::Op::Transfer(transfer.0.clone().within(super::span::current())))
}

fn call_op(call: Box<Call>) -> Box<Op> {
    boxed(runtime::Op::Call(call.0))
}

fn signal_op(semaphore: &Semaphore, value: u64) -> Box<Op> {
    boxed(runtime::Op::Signal(semaphore.0.clone(), value))
}

fn wait_op(semaphore: &Semaphore, value: u64, max_stall: f64) -> Box<Op> {
    boxed(runtime::Op::Wait { semaphore: semaphore.0.clone(), value, max_stall })
}

unsafe fn launch_op(closure: Closure, name: String) -> Box<Op> {
    boxed(runtime::Op::Launch(Arc::new(Launch { closure, name: name.into() })))
}

fn execute_op(commands: &[Box<CommandBuffer>]) -> Result<Box<Op>, CxxError> {
    make("execute", || runtime::Op::execute(commands.iter().map(|buffer| &buffer.0)).map(Op))
}

fn deferred_buffer(device: &Device, nbytes: usize) -> Result<Box<Buffer>, CxxError> {
    make("queue_alloca", || runtime::Buffer::deferred(&device.0, nbytes).map(Buffer::from))
}

fn allocate_op(buffer: &Buffer) -> Box<Op> {
    boxed(runtime::Op::Allocate(buffer.memory.clone()))
}

fn release_op(buffer: &Buffer) -> Box<Op> {
    boxed(runtime::Op::Release(buffer.memory.clone()))
}

/// # Safety
/// Each of the target's pointers is null or valid.
unsafe fn submit(op: Box<Op>, target: &bridge::Target) -> Result<*mut Task, CxxError> {
    let bridge::Target { stream, done_on_return, device, wait, signal, commands } = *target;
    // SAFETY: the caller passes pointers that are null or valid.
    let (stream, commands, device, fences) = unsafe {
        (stream.as_ref(), commands.as_ref(), device.as_ref(), wait.as_ref().zip(signal.as_ref()))
    };
    let target = match (commands, device.zip(fences), stream.map(|stream| &stream.0)) {
        (Some(commands), ..) => runtime::Target::Commands(&commands.0),
        (_, Some((device, (wait, signal))), _) => {
            let order = Order { wait: wait.0.clone(), signal: signal.0.clone() };
            runtime::Target::Queue(&device.0, order)
        }
        (.., Some(stream)) if done_on_return => {
            runtime::Target::DoneOnReturn { stream, current: None }
        }
        (.., stream) => runtime::Target::Stream(stream.expect("a target names one of the three")),
    };
    exit::prepare();
    let task = guard(op.0.name_for(&target), || op.0.submit(target))?.task;
    Ok(task.map_or(ptr::null_mut(), |task| Box::into_raw(Box::new(Task(task.into())))))
}

struct Launch {
    closure: Closure,
    name: Arc<str>,
}

impl runtime::Launch for Launch {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn launch(&self, stream: &runtime::Stream) -> anyhow::Result<()> {
        // SAFETY: whoever recorded the launch gave a function that takes ownership of a boxed
        // `Stream`.
        unsafe { self.closure.call(Box::into_raw(Box::new(Stream(stream.clone()))).cast()) }
    }
}

pub struct CommandBuffer(runtime::CommandBuffer);

fn create_command_buffer(device: &Device) -> Box<CommandBuffer> {
    Box::new(CommandBuffer(device.0.create_command_buffer()))
}

impl CommandBuffer {
    fn share(&self) -> Box<CommandBuffer> {
        Box::new(CommandBuffer(self.0.clone()))
    }

    fn join(&self, task: &Task) -> Result<(), CxxError> {
        guard("CommandBuffer.join", || self.0.join(&task.0))
    }

    fn end(&self) -> Result<(), CxxError> {
        guard("CommandBuffer.end", || self.0.end())
    }
}
