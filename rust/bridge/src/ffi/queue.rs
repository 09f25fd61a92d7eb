//! Queue operations and command buffers.

#![allow(clippy::boxed_local, reason = "cxx passes an opaque value only in a box")]

use std::sync::Arc;

use hostline_runtime as runtime;
use hostline_runtime::Order;

use super::buffer::Buffer;
use super::call::{Call, Task};
use super::cause::{guard, make, submit};
use super::copy::Transfer;
use super::device::{Device, Stream};
use super::timeline::Fence;
use crate::Failure;
use crate::foreign::Closure;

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
        type Stream = super::Stream;
        type Task = super::Task;
        type Transfer = super::Transfer;
    }

    extern "Rust" {
        fn queue_transfer(
            device: &Device,
            transfer: &Transfer,
            wait: &Fence,
            signal: &Fence,
        ) -> Result<()>;
        fn queue_call(device: &Device, call: Box<Call>, wait: &Fence, signal: &Fence)
        -> Result<()>;
        fn queue_execute(
            device: &Device,
            commands: &[Box<CommandBuffer>],
            wait: &Fence,
            signal: &Fence,
        ) -> Result<()>;
        fn queue_alloca(
            device: &Device,
            nbytes: usize,
            wait: &Fence,
            signal: &Fence,
        ) -> Result<Box<Buffer>>;
        fn queue_dealloca(
            device: &Device,
            buffer: &Buffer,
            wait: &Fence,
            signal: &Fence,
        ) -> Result<()>;
    }

    extern "Rust" {
        type CommandBuffer;
        fn create_command_buffer(device: &Device) -> Box<CommandBuffer>;
        /// Another handle of the same buffer.
        fn share(self: &CommandBuffer) -> Box<CommandBuffer>;
        fn transfer(self: &CommandBuffer, transfer: &Transfer) -> Result<()>;
        fn call(self: &CommandBuffer, call: Box<Call>) -> Result<Box<Task>>;
        fn join(self: &CommandBuffer, task: &Task) -> Result<()>;
        /// The argument of `function` is the pointer of a `Box<Stream>`, which it takes over.
        unsafe fn launch(self: &CommandBuffer, function: Closure, name: String) -> Result<()>;
        fn end(self: &CommandBuffer) -> Result<()>;
        fn execute_on(self: &CommandBuffer, stream: &Stream) -> Result<()>;
    }
}

fn order(wait: &Fence, signal: &Fence) -> Order {
    Order { wait: wait.0.clone(), signal: signal.0.clone() }
}

fn queue_transfer(
    device: &Device,
    transfer: &Transfer,
    wait: &Fence,
    signal: &Fence,
) -> Result<(), Failure> {
    submit("queue_transfer", || device.0.queue_transfer(transfer.in_span(), order(wait, signal)))
}

fn queue_call(
    device: &Device,
    call: Box<Call>,
    wait: &Fence,
    signal: &Fence,
) -> Result<(), Failure> {
    submit("queue_call", || device.0.queue_call(call.0, order(wait, signal)))
}

fn queue_execute(
    device: &Device,
    commands: &[Box<CommandBuffer>],
    wait: &Fence,
    signal: &Fence,
) -> Result<(), Failure> {
    let commands: Vec<_> = commands.iter().map(|buffer| buffer.0.clone()).collect();
    submit("queue_execute", || device.0.queue_execute(&commands, order(wait, signal)))
}

fn queue_alloca(
    device: &Device,
    nbytes: usize,
    wait: &Fence,
    signal: &Fence,
) -> Result<Box<Buffer>, Failure> {
    submit("queue_alloca", || {
        Ok(Box::new(device.0.queue_alloca(nbytes, order(wait, signal))?.into()))
    })
}

fn queue_dealloca(
    device: &Device,
    buffer: &Buffer,
    wait: &Fence,
    signal: &Fence,
) -> Result<(), Failure> {
    submit("queue_dealloca", || device.0.queue_dealloca(&buffer.memory, order(wait, signal)))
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
        // SAFETY: whoever recorded the launch gave a function that takes over such a box.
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

    fn transfer(&self, transfer: &Transfer) -> Result<(), Failure> {
        guard("CommandBuffer.transfer", || self.0.transfer(transfer.in_span()))
    }

    fn call(&self, call: Box<Call>) -> Result<Box<Task>, Failure> {
        make("CommandBuffer.call", || self.0.call(call.0).map(Task))
    }

    fn join(&self, task: &Task) -> Result<(), Failure> {
        guard("CommandBuffer.join", || self.0.join(&task.0))
    }

    unsafe fn launch(&self, closure: Closure, name: String) -> Result<(), Failure> {
        let launch = Arc::new(Launch { closure, name: name.into() });
        guard("CommandBuffer.launch", || self.0.launch(launch))
    }

    fn execute_on(&self, stream: &Stream) -> Result<(), Failure> {
        submit("Stream.execute", || stream.0.execute(&self.0))
    }

    fn end(&self) -> Result<(), Failure> {
        guard("CommandBuffer.end", || self.0.end())
    }
}
