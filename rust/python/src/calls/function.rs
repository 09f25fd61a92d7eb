//! A Python callable as a call's function.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use hostline_runtime::calls::{Function, Report, Run, Views, duplicate};
use hostline_runtime::threads::pool;
use hostline_runtime::{Kind, Owner, View};
use pyo3_ffi::{Py_TPFLAGS_HEAPTYPE, PyErr_WriteUnraisable, PyType_GetFlags};

use super::convention::check_in_place;
use super::feed::{Keywords, Names};
use super::{Convention, Invocation, Target, later};
use crate::array::lent::LentArray;
use crate::interpreter::collector::Shown;
use crate::interpreter::error::{self, Exception};
use crate::interpreter::gil::with_gil_for_step;
use crate::interpreter::hooks;
use crate::streams::frameworks;
use crate::{Gil, Held, Object, imported, name, without_gil};

/// Results above this size are copied without the GIL.
const BRIEF_COPY_BYTES: usize = 256 << 10;
/// A replay's GPU arguments up to this size are copied for the function, which costs next to nothing.
const ALWAYS_COPIED_BYTES: usize = 16 << 10;

// What the replays so far have shown of whether a function keeps its arguments.
const UNKNOWN: u8 = 0;
const NEVER_KEPT: u8 = 1;
const HAS_KEPT: u8 = 2;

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
    /// It rises from `UNKNOWN`, through `NEVER_KEPT`, to `HAS_KEPT`.
    keeps_args: AtomicU8,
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
            keeps_args: AtomicU8::new(UNKNOWN),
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
        let copies = self.copy_reused_args(gil, run)?;
        let args = copies.as_deref().unwrap_or(run.args());
        let Invocation { returned, arrays } = self.convention.invoke(target, args, run.outs())?;
        // Without outputs, a future is a return value like any other.
        if self.is_async || self.convention.has_outs() && later::is_future(&returned)? {
            let convention = self.convention.without_args();
            return later::finish_with(run, &returned, convention, self.is_async);
        }
        let is_let_go = answer(run, &self.convention, &returned)?;
        // The function may have returned one of its arrays, which would then seem to be kept.
        drop(returned);
        if is_let_go && copies.is_some() {
            self.check_kept_args(gil, run, args, &arrays);
        }
        Ok(())
    }

    /// Returns the arguments, with copies of those that the next replay overwrites, so that the
    /// function may keep them. A large one is not copied for a function that is known to keep none.
    /// Returns `None` if no argument is overwritten.
    fn copy_reused_args(&self, gil: Gil, run: &Run) -> Result<Option<Views>> {
        if !(0..run.args().len()).any(|index| run.is_arg_reused(index)) {
            return Ok(None);
        }
        let may_keep = self.keeps_args.load(Ordering::Relaxed) != NEVER_KEPT;
        let copy = |(index, arg): (usize, &View)| {
            let copy = || Ok(duplicate(arg, None)?.with_readonly(true));
            match (run.is_arg_reused(index), arg.nbytes() <= ALWAYS_COPIED_BYTES) {
                (true, true) => copy(),
                (true, false) if may_keep => without_gil(gil, copy),
                _ => Ok(arg.clone()),
            }
        };
        run.args().iter().enumerate().map(copy).collect::<Result<_>>().map(Some)
    }

    /// Notes whether the function has kept a GPU's argument, and warns if that was no copy. It
    /// cannot fail the call, since garbage or a pool's thread can hold an array by accident.
    fn check_kept_args(&self, gil: Gil, run: &Run, given: &[View], arrays: &[LentArray]) {
        let is_kept = |&at: &usize| run.is_arg_reused(at) && arrays[at].is_kept();
        let is_original = |at: usize| given[at].address() == run.args()[at].address();
        let mut kept = (0..given.len()).filter(is_kept).peekable();
        let seen = if kept.peek().is_some() { HAS_KEPT } else { NEVER_KEPT };
        self.keeps_args.fetch_max(seen, Ordering::Relaxed);
        if kept.any(|at| given[at].nbytes() > 0 && is_original(at))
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

/// Answers a run with what its function returned, or what its future gave. Returns whether hostline
/// has let go of that value's arrays.
pub(super) fn answer(run: &Run, convention: &Convention, returned: &Object) -> Result<bool> {
    if convention.in_place {
        check_in_place(returned, run.outs())?;
        write_outputs(returned.gil(), run, || run.finish(None));
        return Ok(true);
    }
    if !convention.has_outs() {
        let value = returned.optional().filter(|_| !run.is_replay());
        run.finish(value.map(|value| Box::new(Held::new(value.clone())) as Owner));
        return Ok(true);
    }
    let results = convention.results(returned, run.outs())?;
    let views = &results.views[..];
    write_outputs(returned.gil(), run, || run.deliver(views))?;
    Ok(results.are_borrowed())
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
