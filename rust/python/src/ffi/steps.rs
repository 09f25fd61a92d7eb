//! What a step that is recorded once is made of, and run and fed by.

use std::sync::Arc;

use anyhow::Result;
use hostline_runtime::calls::Task;

use super::call::unwrap_task;
use super::queue::commands_of;
use super::timeline::queue_on;
use crate::calls::feed::values_for;
use crate::calls::launch::PythonLaunch;
use crate::{Object, Raised, guard, streams};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn task_feed(task: &Object, stream: &Object, values: &Object) -> Result<()>;
        fn stream_execute(stream: &Object, commands: &Object) -> Result<()>;
        fn commands_join(commands: &Object, task: &Object) -> Result<()>;
        fn commands_launch(commands: &Object, function: &Object) -> Result<()>;
    }
}

fn task_of(task: &Object) -> Result<&Task> {
    unwrap_task(task).map(|task| &*task.0).ok_or_else(|| task.wrong_type("task", "a Task"))
}

fn task_feed(task: &Object, stream: &Object, values: &Object) -> Result<(), Raised> {
    guard("Task.feed", |gil| {
        let task = task_of(task)?;
        let values = values_for(&*task.function_to_feed()?, task.name(), values)?;
        let device = task.stream().device();
        let stream = match stream.optional() {
            Some(stream) => streams::stream_of(stream, device.context().map(|_| device))?,
            None => streams::current(gil, device)?,
        };
        queue_on(gil, device, || task.feed(values, &stream))
    })
}

fn stream_execute(stream: &Object, commands: &Object) -> Result<(), Raised> {
    guard("Stream.execute", |gil| {
        let (stream, commands) = (streams::stream_of(stream, None)?, commands_of(commands)?);
        let recorded = &*commands.0;
        queue_on(gil, stream.device(), || stream.execute(recorded))?;
        commands.note_writes()
    })
}

fn commands_join(commands: &Object, task: &Object) -> Result<(), Raised> {
    guard("CommandBuffer.join", |_| commands_of(commands)?.0.join(task_of(task)?))
}

fn commands_launch(commands: &Object, function: &Object) -> Result<(), Raised> {
    guard("CommandBuffer.launch", |_| {
        let (buffer, launch) = (commands_of(commands)?, PythonLaunch::new(commands, function)?);
        buffer.2.add(&launch.shown);
        buffer.0.launch(Arc::new(launch))
    })
}
