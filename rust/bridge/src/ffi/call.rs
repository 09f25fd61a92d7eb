//! Calls of C++ functions in the middle of a stream.

use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result};
use hostline_runtime::calls::{self, Mode, OnError, Options, Output};
use hostline_runtime::{self as runtime, require};

use super::cause::{guard, make, submit};
use super::copy::Operand;
use super::device::{Stream, deadline};
use super::dtype::Scalar;
use super::view::View;
use crate::Failure;
use crate::foreign::{Closure, Owned, share};

use bridge::CallMode;

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/copy.rs.h");
        type Closure = super::Closure;
        type Operand = super::Operand;
        type Owned = super::Owned;
        type Scalar = super::Scalar;
        type Stream = super::Stream;
        type View = super::View;
    }

    /// When the stream waits for the function.
    enum CallMode {
        Blocking,
        /// At `Task::join`.
        Deferred,
        /// Only while its backlog is full.
        Notify,
    }

    extern "Rust" {
        type Call;
        /// The argument of `function` is a `Run`.
        unsafe fn new_call(
            function: Closure,
            name: String,
            mode: CallMode,
            max_stall: f64,
        ) -> Box<Call>;
        fn add_arg(self: &mut Call, arg: &Operand);
        /// With `keep`, a failure writes nothing.
        fn add_out(self: &mut Call, out: &Operand, on_error: &Scalar, keep: bool) -> Result<()>;
        fn set_flag(self: &mut Call, flag: &View);
        /// Throws the oldest failure that nobody has seen.
        fn check() -> Result<()>;
    }

    extern "Rust" {
        type Run;
        fn index(self: &Run) -> u64;
        fn arg_count(self: &Run) -> usize;
        fn out_count(self: &Run) -> usize;
        /// Read-only, dense and aligned, in host memory.
        fn arg(self: &Run, index: usize) -> Result<Box<View>>;
        /// Dense and aligned, in host memory.
        fn out(self: &Run, index: usize) -> Result<Box<View>>;
        /// The `data` of what was last fed, or 0.
        fn values(self: &Run) -> usize;
    }

    extern "Rust" {
        type Task;
        fn result(self: &Task, timeout: f64) -> Result<()>;
        fn done(self: &Task) -> bool;
        fn runs(self: &Task) -> u64;
        fn stream(self: &Task) -> Box<Stream>;
        fn join(self: &Task, stream: &Stream) -> Result<()>;
        fn feed(self: &Task, values: Owned, stream: &Stream) -> Result<()>;
        fn close(self: &Task);
    }
}

struct Function {
    closure: Closure,
    name: Arc<str>,
}

impl calls::Function for Function {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &calls::Run) -> Result<()> {
        let values = run.values().and_then(|it| it.downcast_ref()).map_or(0, Owned::address);
        let run =
            Run { index: run.index(), args: run.dense_args()?, outs: run.outs().into(), values };
        // SAFETY: whoever made the call gave a function of a `Run`.
        unsafe { self.closure.call(ptr::from_ref(&run).cast()) }
    }
}

pub struct Call(pub calls::Call);
share!(Opaque Call = "hostline::bridge::Call");

unsafe fn new_call(closure: Closure, name: String, mode: CallMode, max_stall: f64) -> Box<Call> {
    let mode = match mode {
        CallMode::Deferred => Mode::Deferred,
        CallMode::Notify => Mode::Notify,
        _ => Mode::Blocking,
    };
    let span = super::span::current();
    let options = Options { mode, max_stall, span, in_place: true, ..Options::default() };
    Box::new(Call(calls::Call::new(Arc::new(Function { closure, name: name.into() }), options)))
}

impl Call {
    fn add_arg(&mut self, arg: &Operand) {
        self.0.signature.args.push(arg.0.clone());
    }

    fn set_flag(&mut self, flag: &View) {
        self.0.signature.options.when = Some(Arc::new(flag.0.clone()));
    }

    fn add_out(
        &mut self,
        Operand(out): &Operand,
        on_error: &Scalar,
        keep: bool,
    ) -> Result<(), Failure> {
        guard("call", || {
            let on_error = match keep {
                true => OnError::Keep,
                false => {
                    OnError::Fill(on_error.element_of(&out.view).context("on_error")?[..].into())
                }
            };
            self.0.signature.outs.push(Output { operand: out.clone(), on_error });
            Ok(())
        })
    }
}

fn check() -> Result<(), Failure> {
    guard("check", calls::check)
}

pub struct Run {
    index: u64,
    args: calls::Views,
    outs: calls::Views,
    values: usize,
}

fn nth(views: &[runtime::View], index: usize) -> Result<View> {
    let count = views.len();
    require!(index < count, Index, "there is no array {index}; the call has {count}");
    Ok(View(views[index].clone()))
}

impl Run {
    fn index(&self) -> u64 {
        self.index
    }

    fn values(&self) -> usize {
        self.values
    }

    fn arg_count(&self) -> usize {
        self.args.len()
    }

    fn out_count(&self) -> usize {
        self.outs.len()
    }

    fn arg(&self, index: usize) -> Result<Box<View>, Failure> {
        make("Run.arg", || nth(&self.args, index))
    }

    fn out(&self, index: usize) -> Result<Box<View>, Failure> {
        make("Run.out", || nth(&self.outs, index))
    }
}

pub struct Task(pub calls::Task);
share!(Opaque Task = "hostline::bridge::Task");

impl Task {
    fn result(&self, timeout: f64) -> Result<(), Failure> {
        guard("Task.result", || self.0.result(deadline(timeout)?))
    }

    fn done(&self) -> bool {
        self.0.done()
    }

    fn runs(&self) -> u64 {
        self.0.runs()
    }

    fn stream(&self) -> Box<Stream> {
        Box::new(Stream(self.0.stream().clone()))
    }

    fn join(&self, stream: &Stream) -> Result<(), Failure> {
        guard("Task.join", || self.0.join(Some(&stream.0)))
    }

    fn feed(&self, values: Owned, stream: &Stream) -> Result<(), Failure> {
        submit("Task.feed", || self.0.feed(Arc::new(values), &stream.0))
    }

    fn close(&self) {
        self.0.close();
    }
}
