//! `call`, `notify`, `Task` and their companions.

use anyhow::Result;
use hostline_runtime::calls::{self, Failure, Mode, Options, Task};
use hostline_runtime::remote::Returned;
use hostline_runtime::threads::lock;
use hostline_runtime::{Deadline, Op};
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::array::operands::{Imports, name_of};
use crate::array::{Lease, Writes};
use crate::calls::{Keywords, isolated, prepare, refuse_to_block_loop};
use crate::interpreter::collector::Traverse;
use crate::interpreter::convert;
use crate::interpreter::gil::PythonOwned;
use crate::interpreter::kept_failure::{Keeper, KeptFailure};
use crate::{Gil, Held, Object, Raised, collected, guard, streams, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        include!("hostline/python/submit.rs.h");
        type Object = crate::Object;
        type Target<'a> = crate::ffi::submit::Target<'a>;

        #[cxx_name = "wrap"]
        fn wrap_task(task: Box<PyTask>) -> Result<Object>;
        #[cxx_name = "unwrap"]
        fn unwrap_task(object: &Object) -> *const PyTask;
    }

    /// The keywords of every kind of call.
    struct CallKeywords<'a> {
        out: &'a Object,
        in_place: &'a Object,
        join: &'a Object,
        on_error: &'a Object,
        max_stall: &'a Object,
        spin: &'a Object,
        when: &'a Object,
        name: &'a Object,
    }

    /// Those of a notification.
    struct NotifyKeywords<'a> {
        when: &'a Object,
        name: &'a Object,
    }

    extern "Rust" {
        type PyTask;
        /// Returns the task, or in a queue `None`.
        fn call(
            function: &Object,
            args: &Object,
            keywords: CallKeywords,
            target: &Target,
        ) -> Result<Object>;
        fn notify(
            function: &Object,
            args: &Object,
            keywords: NotifyKeywords,
            target: &Target,
        ) -> Result<Object>;
        fn call_here(function: &Object, args: &Object, out: &Object, copies: bool) -> Result<()>;
        fn current_run() -> Result<u64>;
        fn check() -> Result<()>;

        fn task_result(task: &PyTask, timeout: &Object) -> Result<Object>;
        fn task_done(task: &PyTask) -> bool;
        fn task_runs(task: &PyTask) -> u64;
        fn task_join(task: &PyTask, stream: &Object, after: &Object) -> Result<()>;
        fn task_close(task: &PyTask) -> Result<()>;
        fn task_repr(task: &PyTask) -> String;
        fn task_print_failures(task: &PyTask);
        #[cxx_name = "traverse"]
        unsafe fn traverse_task(value: &PyTask, visit: usize, argument: usize) -> i32;
    }
}

use bridge::{CallKeywords, NotifyKeywords, Target};

/// Backs a `hostline.Task`. The second field lists the tensors that `join` will write, so that
/// torch can be told then. The third shows a failure's exception to the cycle collector.
pub struct PyTask(pub TaskRef, Mutex<Writes>, KeptFailure);
collected!(traverse_task, PyTask);

/// The cycle collector must see a task's result and exception, which often refer back to the task.
impl Traverse for PyTask {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        let value = self.0.value().and_then(|value| value.downcast_ref::<Held>());
        value.map(|value| value.get(gil)).into_iter().for_each(&mut *visit);
        // SAFETY: the Python object keeps `self` in a box, so `self` never moves. Its `drop`
        // releases this field first.
        unsafe { self.2.traverse(self, gil, visit) }
    }
}

impl Drop for PyTask {
    fn drop(&mut self) {
        self.2 = KeptFailure::default();
    }
}

impl Keeper for PyTask {
    fn failure(&self) -> Option<(Failure, f64)> {
        let TaskRef::Own(task) = &self.0 else { return None };
        task.seen_failure().map(|failure| (failure, 1.0))
    }
}

/// Owns the runtime's task. A task that Python made needs no `Arc`, which saves each call an
/// allocation.
pub enum TaskRef {
    Own(PythonOwned<Task>),
    SharedWithCpp(PythonOwned<Arc<Task>>),
}

impl Deref for TaskRef {
    type Target = Task;

    fn deref(&self) -> &Task {
        match self {
            TaskRef::Own(task) => task,
            TaskRef::SharedWithCpp(task) => task,
        }
    }
}

/// Returns a `hostline.Task` for a task that a C++ extension has made.
pub fn wrap_cpp_task(gil: Gil, task: Arc<Task>) -> Result<Object> {
    let task = TaskRef::SharedWithCpp(PythonOwned::new(gil, task));
    Ok(bridge::wrap_task(Box::new(PyTask(task, Mutex::default(), KeptFailure::default())))?)
}

impl PyTask {
    pub fn new(gil: Gil, task: Task, at_join: Writes) -> PyTask {
        PyTask(
            TaskRef::Own(PythonOwned::new(gil, task)),
            Mutex::new(at_join),
            KeptFailure::default(),
        )
    }
}

impl<'a> NotifyKeywords<'a> {
    pub fn parse(&self) -> Result<Keywords<'a>> {
        let (name, span) = (name_of(self.name)?, super::span::current(self.name.gil())?);
        let options = Options { mode: Mode::Notify, name, span, ..Options::default() };
        Ok(Keywords { when: self.when.optional(), options, ..Keywords::default() })
    }
}

impl<'a> CallKeywords<'a> {
    pub fn parse(&self) -> Result<Keywords<'a>> {
        let mut keywords = NotifyKeywords { when: self.when, name: self.name }.parse()?;
        (keywords.out, keywords.on_error) = (self.out.optional(), self.on_error.optional());
        keywords.options.mode = if self.join.is_true()? { Mode::Blocking } else { Mode::JoinLater };
        keywords.options.in_place = self.in_place.is_true()?;
        if let Some(max_stall) = self.max_stall.optional() {
            keywords.options.max_stall = max_stall.to_float("max_stall")?;
        }
        keywords.options.spin = self.spin.is_true()?;
        Ok(keywords)
    }
}

fn call(
    function: &Object,
    args: &Object,
    keywords: CallKeywords,
    target: &Target,
) -> Result<Object, Raised> {
    target.guard(["call", "Device.queue_call", "CommandBuffer.call"], |_| {
        submit(function, args, keywords.parse()?, target)
    })
}

fn notify(
    function: &Object,
    args: &Object,
    keywords: NotifyKeywords,
    target: &Target,
) -> Result<Object, Raised> {
    let name = if target.stream().is_some() { "notify" } else { "CommandBuffer.notify" };
    guard(name, |_| submit(function, args, keywords.parse()?, target))
}

fn submit(function: &Object, args: &Object, keywords: Keywords, target: &Target) -> Result<Object> {
    let mut imports = Imports::new(Lease::Long);
    let call = prepare(function, &args.items()?, keywords, &mut imports)?;
    match target.submit(Op::Call(call), &mut imports)? {
        Some(task) => Ok(bridge::wrap_task(Box::new(task))?),
        None => Ok(function.gil().none()),
    }
}

/// Runs `function` on this thread, for a `pure_callback` on the host, which has no stream to wait
/// for. `out` is newly allocated. If `copies` is set, the function gets copies of its host arrays.
fn call_here(function: &Object, args: &Object, out: &Object, copies: bool) -> Result<(), Raised> {
    guard("pure_callback", |gil| {
        let keywords = Keywords { out: Some(out), ..Keywords::default() };
        let mut call = prepare(function, &args.items()?, keywords, &mut Imports::new(Lease::Long))?;
        for arg in call.signature.args.iter_mut().filter(|arg| copies && arg.view.is_host()) {
            arg.view = calls::duplicate(&arg.view, None)?;
        }
        refuse_to_block_loop(gil, &*call.function, "pass a plain function")?;
        call.run_here()
    })
}

pub fn unwrap_task(object: &Object) -> Option<&PyTask> {
    // SAFETY: the shim returns null or a pointer into `object`, which outlives the reference.
    unsafe { bridge::unwrap_task(object).as_ref() }
}

fn current_run() -> Result<u64, Raised> {
    let outside = "this thread is not running a host function; call current_run inside one";
    guard("current_run", |_| {
        calls::current_run().ok_or_else(|| hostline_runtime::Kind::Runtime.error(outside))
    })
}

fn check() -> Result<(), Raised> {
    guard("check", |_| calls::check())
}

fn task_result(task: &PyTask, timeout: &Object) -> Result<Object, Raised> {
    guard("Task.result", |gil| {
        let (task, deadline) = (&*task.0, convert::deadline(timeout)?);
        if timeout.is_none() && !task.is_captured() && !task.done() {
            let refuse = |function: Arc<_>| refuse_to_block_loop(gil, &*function, "await the task");
            task.function().map_or(Ok(()), refuse)?;
        }
        // The GIL is kept only if nothing can block. A captured call's `result` may call the
        // driver.
        match task.is_ready() && !task.is_captured() {
            true => task.result(Deadline::after(Duration::ZERO))?,
            false => without_gil(gil, || task.result(deadline))?,
        }
        if let Some(returned) = task.value().and_then(|value| value.downcast_ref::<Returned>()) {
            return isolated::unpickle(gil, &returned.0);
        }
        let value = task.value().and_then(|value| value.downcast_ref::<Held>());
        Ok(value.map_or_else(|| gil.none(), |value| value.get(gil).clone()))
    })
}

fn task_done(task: &PyTask) -> bool {
    task.0.done()
}

fn task_print_failures(task: &PyTask) {
    task.0.print_failures();
}

fn task_runs(task: &PyTask) -> u64 {
    task.0.runs()
}

/// Joins a `join=False` call. Only `torch.compile` uses `after`, since eager code already runs in
/// order.
fn task_join(task: &PyTask, stream: &Object, _after: &Object) -> Result<(), Raised> {
    guard("Task.join", |gil| {
        let (task, writes) = (&*task.0, &task.1);
        let gpu = Some(task.stream().device()).filter(|device| device.context().is_some());
        let stream = stream.optional().map(|it| streams::stream_of(it, gpu)).transpose()?;
        let joined = without_gil(gil, || task.join(stream.as_ref()));
        // A failed call still writes its outputs, with `on_error`, so torch must be told of it too.
        if joined.as_ref().err().is_none_or(|error| error.is::<Failure>()) {
            let writes = std::mem::take(&mut *lock(writes));
            writes.note()?;
        }
        joined
    })
}

fn task_close(task: &PyTask) -> Result<(), Raised> {
    guard("Task.close", |_| {
        task.0.close();
        Ok(())
    })
}

fn task_repr(task: &PyTask) -> String {
    let state = match (task.0.is_captured(), task.0.done()) {
        (true, _) => format!("captured, {} runs", task.0.runs()),
        (false, true) => "done".into(),
        (false, false) => "pending".into(),
    };
    format!("<hostline.Task of {} on {}: {state}>", task.0.name(), task.0.stream().device())
}
