//! Subscriptions to tasks, fences and streams, on which Python builds `await` and done callbacks.

use std::time::Duration;

use anyhow::Result;
use hostline_runtime::{Fence, require};

use super::call::PyTask;
use super::submit::queue_on;
use super::timeline::{fence_of, fence_to_object, semaphore_of, value_of};
use crate::calls::wake;
use crate::interpreter::convert;
use crate::interpreter::gil::PythonOwned;
use crate::streams::objects::unwrap_stream;
use crate::{Gil, Object, Raised, guard};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        type PySubscription;
        fn fence_when_reached(fence: &Object, callback: &Object) -> Result<Box<PySubscription>>;
        fn task_when_ready(
            task: &Object,
            callback: &Object,
            may_block: bool,
        ) -> Result<Box<PySubscription>>;

        fn semaphore_prepare_wait(
            semaphore: &Object,
            value: &Object,
            timeout: &Object,
        ) -> Result<Object>;
        fn fence_prepare_wait(fence: &Object, timeout: &Object) -> Result<Object>;
        fn stream_prepare_wait(stream: &Object, timeout: &Object) -> Result<Object>;
        fn stream_check(stream: &Object) -> Result<()>;
        fn task_is_ready(task: &Object) -> Result<bool>;
    }
}

pub struct PySubscription(
    #[expect(dead_code, reason = "dropping it cancels")] PythonOwned<Box<dyn Send + Sync>>,
);

fn subscribed(gil: Gil, subscription: impl Send + Sync + 'static) -> Box<PySubscription> {
    Box::new(PySubscription(PythonOwned::new(gil, Box::new(subscription))))
}

fn task_of(task: &Object) -> Result<&PyTask> {
    super::call::unwrap_task(task).ok_or_else(|| task.wrong_type("self", "a Task"))
}

/// Converts a `timeout` argument to seconds, or to `None` if it sets no limit.
fn seconds(timeout: &Object) -> Result<Object> {
    match convert::deadline(timeout)?.remaining() {
        Duration::MAX => Ok(timeout.gil().none()),
        time => timeout.gil().float(time.as_secs_f64()),
    }
}

/// Returns a Python tuple of the fence to wait for and the seconds to wait.
fn prepared(fence: Fence, timeout: &Object) -> Result<Object> {
    timeout.gil().tuple([fence_to_object(timeout.gil(), fence), seconds(timeout)])
}

fn fence_when_reached(fence: &Object, callback: &Object) -> Result<Box<PySubscription>, Raised> {
    guard("Fence.wait_async", |gil| {
        Ok(subscribed(gil, fence_of(fence, "self")?.when_reached(wake::PROMPT.waker(callback)?)?))
    })
}

fn task_when_ready(
    task: &Object,
    callback: &Object,
    may_block: bool,
) -> Result<Box<PySubscription>, Raised> {
    guard("Task", |gil| {
        let wakers = if may_block { &wake::USERS } else { &wake::PROMPT };
        Ok(subscribed(gil, task_of(task)?.0.when_ready(wakers.waker(callback)?)))
    })
}

fn semaphore_prepare_wait(
    semaphore: &Object,
    value: &Object,
    timeout: &Object,
) -> Result<Object, Raised> {
    guard("Semaphore.wait_async", |_| {
        prepared(Fence::at(semaphore_of(semaphore)?, value_of(value)?), timeout)
    })
}

fn fence_prepare_wait(fence: &Object, timeout: &Object) -> Result<Object, Raised> {
    guard("Fence.wait_async", |_| prepared(fence_of(fence, "self")?, timeout))
}

fn stream_prepare_wait(object: &Object, timeout: &Object) -> Result<Object, Raised> {
    guard("Stream.synchronize_async", |gil| {
        let stream = unwrap_stream(object).ok_or_else(|| object.wrong_type("self", "a Stream"))?;
        let timeout = seconds(timeout)?;
        stream.device().check_may_wait("waiting")?;
        let fence =
            fence_to_object(gil, queue_on(gil, stream.device(), || stream.when_synchronized())?)?;
        gil.tuple([Ok(fence), Ok(timeout)])
    })
}

fn stream_check(object: &Object) -> Result<(), Raised> {
    guard("Stream.synchronize_async", |gil| {
        let stream = unwrap_stream(object).ok_or_else(|| object.wrong_type("self", "a Stream"))?;
        queue_on(gil, stream.device(), || stream.check())
    })
}

fn task_is_ready(task: &Object) -> Result<bool, Raised> {
    guard("Task.add_done_callback", |_| {
        let task = &task_of(task)?.0;
        require!(
            !task.is_captured(),
            Value,
            "the task of {} stands for all its replays, and so is never done; to hear of each \
             replay, capture an hl.notify after the call",
            task.name()
        );
        Ok(task.is_ready())
    })
}
