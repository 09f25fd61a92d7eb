//! Binds `CommandBuffer`: the commands that only it accepts, and its execution.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use hostline_runtime::threads::lock;
use hostline_runtime::{self as runtime, CommandBuffer, Op};
use pyo3_ffi::{PyList_Check, PyTuple_Check};

use super::call::{PyTask, unwrap_task};
use crate::array::Writes;
use crate::calls::launch::PythonLaunch;
use crate::calls::show;
use crate::interpreter::collector::{Recorded, Traverse};
use crate::streams::device_of;
use crate::streams::objects::{OnDevice, wrap_device};
use crate::{Gil, Object, Raised, collected, guard, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        include!("hostline/python/submit.rs.h");
        type Object = crate::Object;
        type Target<'a> = crate::ffi::submit::Target<'a>;

        #[cxx_name = "unwrap"]
        fn unwrap_commands(object: &Object) -> *const PyCommandBuffer;
    }

    extern "Rust" {
        type PyCommandBuffer;
        #[cxx_name = "traverse"]
        unsafe fn traverse_commands(value: &PyCommandBuffer, visit: usize, argument: usize) -> i32;
        fn create_command_buffer(device: &Object) -> Result<Box<PyCommandBuffer>>;
        fn commands_device(commands: &PyCommandBuffer) -> Result<Object>;
        fn commands_join(commands: &PyCommandBuffer, task: &Object) -> Result<()>;
        fn commands_launch(commands: &Object, function: &Object) -> Result<()>;
        fn commands_end(commands: &PyCommandBuffer) -> Result<()>;
        fn commands_repr(commands: &PyCommandBuffer) -> String;
        fn execute(commands: &Object, target: &Target) -> Result<()>;
    }
}

use bridge::Target;

pub struct PyCommandBuffer {
    buffer: OnDevice<CommandBuffer>,
    /// Lists the tensors that each run writes. The lock is never held while Python code runs.
    writes: Mutex<Writes>,
    /// Lists the recorded Python functions, so that the cycle collector can see them.
    functions: Recorded,
}
collected!(traverse_commands, PyCommandBuffer);

impl Traverse for PyCommandBuffer {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        self.buffer.traverse(gil, visit);
        self.functions.traverse(gil, self.buffer.is_shared(), visit);
    }
}

impl PyCommandBuffer {
    pub fn device(&self) -> &runtime::Device {
        self.buffer.device()
    }

    /// Records work, and remembers what it writes and which function it calls.
    pub fn record(&self, gil: Gil, op: Op) -> Result<Option<PyTask>> {
        let written: Vec<_> = op.destinations().cloned().collect();
        if let Op::Call(call) = &op {
            show(gil, &*call.function).inspect(|shown| self.functions.add(shown));
        }
        let task = op.submit(runtime::Target::Commands(&self.buffer))?.task;
        written.iter().for_each(|view| lock(&self.writes).add(gil, view));
        Ok(task.map(|task| PyTask::new(gil, task, Writes::default())))
    }

    /// Tells torch that the recorded outputs will change. Call it whenever a run has been queued.
    fn note_writes(&self) -> Result<()> {
        let writes = lock(&self.writes).clone();
        writes.note()
    }
}

pub fn commands_of(object: &Object) -> Result<&PyCommandBuffer> {
    // SAFETY: the shim returns null or a pointer into `object`, which outlives the reference.
    let commands = unsafe { bridge::unwrap_commands(object).as_ref() };
    commands.ok_or_else(|| object.wrong_type("commands", "a CommandBuffer"))
}

fn create_command_buffer(device: &Object) -> Result<Box<PyCommandBuffer>, Raised> {
    guard("Device.create_command_buffer", |gil| {
        let buffer = device_of(device)?.create_command_buffer();
        let buffer = OnDevice::new(gil, buffer, CommandBuffer::device);
        let (writes, functions) = Default::default();
        Ok(Box::new(PyCommandBuffer { buffer, writes, functions }))
    })
}

fn commands_device(commands: &PyCommandBuffer) -> Result<Object, Raised> {
    guard("CommandBuffer.device", |gil| wrap_device(gil, commands.device()))
}

fn commands_join(commands: &PyCommandBuffer, task: &Object) -> Result<(), Raised> {
    guard("CommandBuffer.join", |_| {
        commands.buffer.join(&unwrap_task(task).ok_or_else(|| task.wrong_type("task", "a Task"))?.0)
    })
}

fn commands_launch(object: &Object, function: &Object) -> Result<(), Raised> {
    guard("CommandBuffer.launch", |gil| {
        let (commands, launch) = (commands_of(object)?, PythonLaunch::new(object, function)?);
        commands.functions.add(&launch.shown);
        commands.record(gil, Op::Launch(Arc::new(launch))).map(drop)
    })
}

fn commands_end(commands: &PyCommandBuffer) -> Result<(), Raised> {
    let buffer = &*commands.buffer;
    guard("CommandBuffer.end", |gil| without_gil(gil, || buffer.end()))
}

fn commands_repr(commands: &PyCommandBuffer) -> String {
    let state = if commands.buffer.is_ended() { "ended" } else { "recording" };
    format!("<hostline.CommandBuffer on {}: {state}>", commands.device())
}

/// A stream takes one command buffer, and a queue also takes a list of them.
fn execute(commands: &Object, target: &Target) -> Result<(), Raised> {
    let on_stream = target.stream().is_some();
    guard(if on_stream { "Stream.execute" } else { "Device.queue_execute" }, |_| {
        let items =
            match !on_stream && (commands.passes(PyList_Check) || commands.passes(PyTuple_Check)) {
                true => commands.items()?,
                false => [commands.clone()].into_iter().collect(),
            };
        let given = match items.iter().map(commands_of).collect::<Result<Vec<_>>>() {
            Err(_) if !on_stream => {
                Err(commands.wrong_type("commands", "a CommandBuffer or a list of them"))
            }
            given => given,
        }?;
        target.submit_alone(Op::execute(given.iter().map(|commands| &*commands.buffer))?)?;
        given.iter().try_for_each(|commands| commands.note_writes())
    })
}
