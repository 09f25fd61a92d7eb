//! A Python callable as a call's function.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use hostline_runtime::calls::{Function, Report, Run};
use hostline_runtime::threads::pool;
use hostline_runtime::{Kind, Owner, View};
use pyo3_ffi::{Py_TPFLAGS_HEAPTYPE, PyType_GetFlags};

use super::convention::check_in_place;
use super::feed::{Keywords, Names};
use super::{Convention, Target, later};
use crate::interpreter::collector::Shown;
use crate::interpreter::error::Exception;
use crate::interpreter::gil::with_gil_for_step;
use crate::interpreter::hooks;
use crate::streams::frameworks;
use crate::{Gil, Held, Object, imported, name, without_gil};

/// Results above this size are copied without the GIL.
const BRIEF_COPY_BYTES: usize = 256 << 10;

pub struct PythonFunction {
    /// For an `async def` function, this is a `hostline._coroutines.OnLoop`.
    pub(super) callable: Held,
    is_async: bool,
    pub(super) names: Names,
    /// The `contextvars` of the line that made the call. Each replay runs in a copy of them.
    context: Held,
    runs_again: AtomicBool,
    name: Arc<str>,
    convention: Convention,
    pub(super) shown: OnceLock<Arc<Shown>>,
}

impl PythonFunction {
    pub fn new(callable: &Object, convention: Convention) -> Result<PythonFunction> {
        let name = callable.getattr(name!(c"__qualname__"));
        let name = name.and_then(|name| Ok(name.as_str()?.into()));
        let on_loop = match may_be_async(callable)? {
            true => hooks::ON_RUNNING_LOOP.get(callable.gil())?.call(&[callable])?,
            false => callable.clone(),
        };
        Ok(PythonFunction {
            name: name.unwrap_or_else(|_| format!("a {}", callable.type_name()).into()),
            is_async: !on_loop.is(callable),
            callable: Held::new(on_loop),
            context: Held::new(
                imported!(callable.gil(), c"contextvars", c"copy_context")?.call(&[])?,
            ),
            names: Names::new(&convention),
            convention,
            runs_again: AtomicBool::new(false),
            shown: OnceLock::new(),
        })
    }

    fn run_with_gil(&self, gil: Gil, run: &Run) -> Result<()> {
        let context = match (self.context.get(gil), self.runs_again.load(Ordering::Relaxed)) {
            (context, true) => context.call_method(name!(c"copy"), &[])?,
            (context, false) => context.clone(),
        };
        let values = run.values().and_then(|values| values.downcast_ref::<Keywords>());
        let target = Target {
            function: self.callable.get(gil),
            context: Some(&context),
            values: values.map(|it| it.values.get(gil)),
        };
        let invocation = self.convention.invoke(target, run.args(), run.outs())?;
        let returned = &invocation.returned;
        // Without outputs, a future is a return value like any other.
        if self.is_async || self.convention.has_outs() && later::is_future(returned)? {
            let convention = self.convention.without_args();
            return later::finish_with(run, returned, convention, self.is_async);
        }
        answer(run, &self.convention, returned)
    }
}

impl Function for PythonFunction {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &Run) -> Result<()> {
        let outcome = with_gil_for_step(|gil| match run.got_gil() {
            true => {
                let outcome = self.run_with_gil(gil, run).map_err(|error| report(gil, error));
                // XLA may run it on the user's own thread.
                _ = pool::on_worker().then(|| frameworks::reset_worker(gil));
                outcome
            }
            false => Ok(()),
        });
        outcome.unwrap_or_else(|| Err(Kind::Runtime.error("Python is shutting down")))
    }

    fn needs_gil(&self) -> bool {
        true
    }

    fn may_keep_args(&self) -> bool {
        true
    }

    fn note_capture(&self) {
        self.runs_again.store(true, Ordering::Relaxed);
    }
}

/// A quick test, which says no for most functions and leaves the rest to `inspect`.
fn may_be_async(callable: &Object) -> Result<bool> {
    const CO_COROUTINE: u32 = 0x80;
    let gil = callable.gil();
    let is = |class: &Object| callable.type_ptr().cast() == class.as_ptr();
    if is(imported!(gil, c"types", c"FunctionType")?) {
        let flags = callable.getattr(name!(c"__code__"))?.getattr(name!(c"co_flags"))?;
        return Ok(flags.to_int::<u32>("co_flags")? & CO_COROUTINE != 0);
    } else if is(imported!(gil, c"types", c"MethodType")?) {
        return may_be_async(&callable.getattr(name!(c"__func__"))?);
    }
    // SAFETY: an object keeps its type alive. Built-in functions and ufuncs have static types.
    Ok(unsafe { PyType_GetFlags(callable.type_ptr()) } & Py_TPFLAGS_HEAPTYPE != 0)
}

/// Answers a run with what its function returned, or what its future gave.
pub(super) fn answer(run: &Run, convention: &Convention, returned: &Object) -> Result<()> {
    if convention.in_place {
        check_in_place(returned, run.outs())?;
        write_outputs(returned.gil(), run, || run.finish(None));
        return Ok(());
    }
    if !convention.has_outs() {
        let value = returned.optional().filter(|_| !run.is_replay());
        run.finish(value.map(|value| Box::new(Held::new(value.clone())) as Owner));
        return Ok(());
    }
    let results = convention.results(returned, run.outs())?;
    let views = &results.views[..];
    write_outputs(returned.gil(), run, || run.deliver(views))
}

/// Runs `write`, and lets go of the GIL for it if the run's outputs are large.
fn write_outputs<T>(gil: Gil, run: &Run, write: impl FnOnce() -> T + Send) -> T {
    let is_brief = run.outs().iter().map(View::nbytes).sum::<usize>() <= BRIEF_COPY_BYTES;
    if is_brief { write() } else { without_gil(gil, write) }
}

/// Refuses to wait for an `async def` function on the thread whose event loop must run it.
pub fn refuse_to_block_loop(gil: Gil, function: &dyn Function, remedy: &str) -> Result<()> {
    match (function as &dyn Any).downcast_ref::<PythonFunction>() {
        Some(function) if function.is_async => {
            let (on_loop, remedy) = (function.callable.get(gil), gil.str(remedy)?);
            on_loop.call_method(name!(c"refuse_to_block"), &[&remedy]).map(drop)
        }
        _ => Ok(()),
    }
}

/// What `function` holds, if it is Python's, for the one command buffer that records it.
pub fn show(gil: Gil, function: &dyn Function) -> Option<&Arc<Shown>> {
    let function: &PythonFunction = (function as &dyn Any).downcast_ref()?;
    let args = function.convention.args.iter().flatten();
    let held = [&function.callable, &function.context].into_iter().chain(args);
    Some(function.shown.get_or_init(|| Shown::new(held.map(|it| it.get(gil)))))
}

/// Adds the traceback as text, so that printing it later needs no GIL.
pub fn report(gil: Gil, error: anyhow::Error) -> anyhow::Error {
    let traceback = |exception: &Exception| {
        let format = hooks::FORMAT_TRACEBACK.get(gil)?;
        // The standard library imports some of what it needs for this only now.
        crate::interpreter::fork::after(|| format.call(&[exception.value(gil)]))?.to_text()
    };
    let details = Exception::find(&error).and_then(|found| traceback(found).ok());
    Report { summary: format!("{error:#}"), details: details.unwrap_or_default(), error }.into()
}
