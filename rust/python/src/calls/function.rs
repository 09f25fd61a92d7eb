//! A Python callable as a call's function.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use hostline_runtime::calls::{Function, Report, Run};
use hostline_runtime::threads::pool;
use hostline_runtime::{Kind, Owner, View};
use pyo3_ffi::{Py_REFCNT, PyErr_WriteUnraisable};

use super::feed::Names;
use super::{Answer, Convention, Outs, Target};
use crate::interpreter::collector::Shown;
use crate::interpreter::error::{self, Exception};
use crate::interpreter::hooks;
use crate::streams::frameworks;
use crate::{Gil, Held, Object, imported, name, with_gil, without_gil};

/// Results above this size are copied without the GIL.
const BRIEF_COPY_BYTES: usize = 256 << 10;

pub struct PythonFunction {
    pub(super) callable: Held,
    pub(super) names: Names,
    /// That of the line that made the call. Each replay runs in a copy of it.
    context: Held,
    name: Arc<str>,
    convention: Convention,
    has_warned: AtomicBool,
    shown: OnceLock<Arc<Shown>>,
}

impl PythonFunction {
    pub fn new(callable: &Object, convention: Convention) -> Result<PythonFunction> {
        let name = callable.getattr(name!(c"__qualname__"));
        let name = name.and_then(|name| Ok(name.as_str()?.into()));
        Ok(PythonFunction {
            name: name.unwrap_or_else(|_| format!("a {}", callable.type_name()).into()),
            callable: Held::new(callable.clone()),
            context: Held::new(
                imported!(callable.gil(), c"contextvars", c"copy_context")?.call(&[])?,
            ),
            names: Names::new(&convention),
            convention,
            has_warned: AtomicBool::new(false),
            shown: OnceLock::new(),
        })
    }

    fn run_with_gil(&self, gil: Gil, run: &Run) -> Result<()> {
        let context = self.context.get(gil).call_method(name!(c"copy"), &[])?;
        let values = run.values().and_then(|values| values.downcast_ref::<Held>());
        let target = Target {
            function: self.callable.get(gil),
            context: Some(&context),
            values: values.map(|it| it.get(gil)),
        };
        let answer = self.convention.invoke(target, run.args(), run.outs())?;
        let results = &answer.results[..];
        if self.convention.in_place || matches!(self.convention.outs, Outs::None) {
            let has_value = !self.convention.in_place && !run.is_replay();
            let value = answer.returned.optional().filter(|_| has_value);
            run.finish(value.map(|value| Box::new(Held::new(value.clone())) as Owner));
        } else if results.iter().map(View::nbytes).sum::<usize>() <= BRIEF_COPY_BYTES {
            run.deliver(results)?;
        } else {
            without_gil(gil, || run.deliver(results))?;
        }
        if run.is_replay() {
            self.warn_of_kept_argument(gil, run, answer);
        }
        Ok(())
    }

    fn warn_of_kept_argument(&self, gil: Gil, run: &Run, answer: Answer) {
        // SAFETY: the array is alive.
        let is_kept = |array: &Object| unsafe { Py_REFCNT(array.as_ptr()) } > 1;
        let arrays = answer.into_arrays().unwrap_or_default();
        let mut arrays = arrays.iter().enumerate();
        if arrays.any(|(index, array)| run.is_arg_reused(index) && is_kept(array))
            && !self.has_warned.swap(true, Ordering::Relaxed)
            && let Err(failure) = hooks::WARN_OF_KEPT_ARGUMENT
                .get(gil)
                .and_then(|warn| warn.call(&[&gil.str(&self.name)?]))
        {
            error::raise(&error::to_exception(gil, &failure));
            // SAFETY: an exception is set, and the callable is alive.
            unsafe { PyErr_WriteUnraisable(self.callable.get(gil).as_ptr()) };
        }
    }
}

impl Function for PythonFunction {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &Run) -> Result<()> {
        let outcome = with_gil(|gil| match run.got_gil() {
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
