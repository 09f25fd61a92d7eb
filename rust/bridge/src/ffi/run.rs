//! A C++ function as a call's function, and the runs that it is given.

use std::ptr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use hostline_runtime::threads::lock;
use hostline_runtime::{self as runtime, Kind, calls, require};

use super::cause::{guard, guard_brief};
use super::view::View;
use crate::CxxError;
use crate::foreign::{Closure, Owned, Thrown, share};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/view.rs.h");
        type Closure = super::Closure;
        type Thrown = super::Thrown;
        type View = super::View;
    }

    extern "Rust" {
        type Function;
        /// The argument of `closure` is a `Run`.
        unsafe fn new_function(closure: Closure, name: String) -> Box<Function>;
    }

    extern "Rust" {
        type Run;
        fn index(self: &Run) -> u64;
        fn arg_count(self: &Run) -> usize;
        fn out_count(self: &Run) -> usize;
        /// The view is read-only, dense and aligned, in host memory.
        fn arg(self: &Run, index: usize) -> Result<Box<View>>;
        /// The view is dense and aligned, in host memory.
        fn out(self: &Run, index: usize) -> Result<Box<View>>;
        /// Returns the `data` of what was last fed, or 0.
        fn values(self: &Run) -> Result<usize>;
        /// Returns a run that outlives the function. Destroying it before `end` fails the call.
        fn defer(self: &Run) -> Result<Box<Run>>;
        /// Ends a run that `defer` has returned. It fails if `thrown` holds an exception.
        fn end(self: &Run, thrown: Thrown) -> Result<()>;
    }
}

pub struct Function {
    closure: Closure,
    name: Arc<str>,
}
share!(Opaque Function = "hostline::bridge::Function");

unsafe fn new_function(closure: Closure, name: String) -> Box<Function> {
    Box::new(Function { closure, name: name.into() })
}

impl calls::Function for Function {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &calls::Run) -> Result<()> {
        let run = Run::new(Source::Running(run), run.dense_args()?);
        // SAFETY: whoever made the function gave a closure that takes a `Run`.
        unsafe { self.closure.call(ptr::from_ref(&run).cast()) }
    }
}

/// Backs both C++'s `Run` and its `Pending`.
pub struct Run {
    index: u64,
    arg_count: usize,
    out_count: usize,
    /// Holds the runtime's run and its dense arguments, until `finish` or `fail` ends a deferred
    /// run.
    open: Mutex<Option<(Source, calls::Views)>>,
}

enum Source {
    /// The function is running, and the `Run` lives on its thread's stack.
    Running(*const calls::Run),
    Pending(Box<calls::Pending>),
}

impl Source {
    fn run(&self) -> &calls::Run {
        match self {
            // SAFETY: `Function::run` drops its `Run` before the reference that it was given ends.
            Source::Running(run) => unsafe { &**run },
            Source::Pending(pending) => pending,
        }
    }
}

fn has_ended() -> anyhow::Error {
    Kind::Value.error("this run has ended; call finish or fail once, and as its last use")
}

fn nth(views: &[runtime::View], index: usize) -> Result<Box<View>> {
    let count = views.len();
    require!(index < count, Index, "there is no array {index}; the call has {count}");
    Ok(Box::new(View(views[index].clone().for_run())))
}

impl Run {
    fn new(source: Source, args: calls::Views) -> Run {
        let (index, out_count) = (source.run().index(), source.run().outs().len());
        Run { index, arg_count: args.len(), out_count, open: Mutex::new(Some((source, args))) }
    }

    fn while_open<T>(
        &self,
        operation: &'static str,
        body: impl FnOnce(&calls::Run, &calls::Views) -> Result<T>,
    ) -> Result<T, CxxError> {
        guard_brief(operation, || {
            let open = lock(&self.open);
            let (source, args) = open.as_ref().ok_or_else(has_ended)?;
            body(source.run(), args)
        })
    }

    fn index(&self) -> u64 {
        self.index
    }

    fn arg_count(&self) -> usize {
        self.arg_count
    }

    fn out_count(&self) -> usize {
        self.out_count
    }

    fn arg(&self, index: usize) -> Result<Box<View>, CxxError> {
        self.while_open("Run.arg", |_, args| nth(args, index))
    }

    fn out(&self, index: usize) -> Result<Box<View>, CxxError> {
        self.while_open("Run.out", |run, _| nth(run.outs(), index))
    }

    fn values(&self) -> Result<usize, CxxError> {
        self.while_open("Run.values", |run, _| {
            Ok(run.values().and_then(|values| values.downcast_ref()).map_or(0, Owned::address))
        })
    }

    fn defer(&self) -> Result<Box<Run>, CxxError> {
        self.while_open("Run.defer", |run, args| {
            Ok(Box::new(Run::new(Source::Pending(run.defer()?.into()), args.clone())))
        })
    }

    fn end(&self, thrown: Thrown) -> Result<(), CxxError> {
        guard("Pending", || {
            let (source, args) = lock(&self.open).take().ok_or_else(has_ended)?;
            drop(args);
            match thrown.into_result() {
                Ok(()) => source.run().finish(None),
                Err(exception) => source.run().fail(exception),
            }
            Ok(())
        })
    }
}
