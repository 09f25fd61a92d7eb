//! Feeding values to the replays of a captured or recorded call.

use anyhow::Result;
use hostline_runtime::calls::Task;

use super::call::unwrap_task;
use super::submit::queue_on;
use crate::calls::feed::values_for;
use crate::{Object, Raised, guard, streams};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn task_feed(task: &Object, stream: &Object, values: &Object) -> Result<()>;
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
        let feed = if stream.is_none() { Task::feed_every_stream } else { Task::feed };
        let stream = match stream.optional() {
            Some(stream) => streams::stream_of(stream, device.context().map(|_| device))?,
            None => streams::current(gil, device)?,
        };
        queue_on(gil, device, || feed(task, values, &stream))
    })
}
