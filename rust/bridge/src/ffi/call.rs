//! Calls of C++ functions in the middle of a stream, and their tasks.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use hostline_runtime::calls::{self, Mode, OnError, Options, Output};
use hostline_runtime::require;
use hostline_runtime::threads::done_callbacks;

use super::cause::{guard, guard_brief, submit};
use super::copy::Operand;
use super::device::{Stream, deadline};
use super::dtype::Scalar;
use super::run::Function;
use super::view::View;
use crate::CxxError;
use crate::exit::WAITING_CALLBACKS;
use crate::foreign::{Closure, Owned, share};

use bridge::{CallMode, CallSettings};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/copy.rs.h");
        include!("hostline/bridge/run.rs.h");
        type Closure = super::Closure;
        type Function = super::Function;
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
        JoinLater,
        /// Only while its backlog is full.
        Notify,
    }

    struct CallSettings {
        mode: CallMode,
        max_stall: f64,
        spin: bool,
    }

    extern "Rust" {
        type Call;
        fn new_call(function: Box<Function>, settings: CallSettings) -> Box<Call>;
        fn add_arg(self: &mut Call, arg: &Operand);
        /// `on_error` is null or valid. With `keep`, a failure writes nothing.
        unsafe fn add_out(
            self: &mut Call,
            out: &Operand,
            on_error: *const Scalar,
            keep: bool,
        ) -> Result<()>;
        fn set_flag(self: &mut Call, flag: &View);
        fn default_max_stall() -> f64;
        /// Throws the oldest failure that nobody has seen.
        fn check() -> Result<()>;
    }

    extern "Rust" {
        type Task;
        fn result(self: &Task, timeout: f64) -> Result<()>;
        fn done(self: &Task) -> bool;
        fn runs(self: &Task) -> u64;
        /// `callback` is given a null argument.
        unsafe fn on_done(self: &Task, callback: Closure) -> Result<()>;
        fn stream(self: &Task) -> Box<Stream>;
        fn join(self: &Task, stream: &Stream) -> Result<()>;
        fn feed(self: &Task, values: Owned, stream: &Stream) -> Result<()>;
        fn close(self: &Task);
    }

    // `submit` returns a box's pointer, so no signature makes cxx generate this.
    impl Box<Task> {}
}

pub struct Call(pub calls::Call);
share!(Opaque Call = "hostline::bridge::Call");

#[allow(clippy::boxed_local, reason = "cxx passes an opaque value only in a box")]
fn new_call(function: Box<Function>, settings: CallSettings) -> Box<Call> {
    let CallSettings { mode, max_stall, spin } = settings;
    let mode = match mode {
        CallMode::JoinLater => Mode::JoinLater,
        CallMode::Notify => Mode::Notify,
        _ => Mode::Blocking,
    };
    let span = super::span::current();
    let options = Options { mode, max_stall, spin, span, in_place: true, ..Options::default() };
    Box::new(Call(calls::Call::new(Arc::new(*function), options)))
}

impl Call {
    fn add_arg(&mut self, arg: &Operand) {
        self.0.signature.args.push(arg.0.clone());
    }

    fn set_flag(&mut self, flag: &View) {
        self.0.signature.options.when = Some(Arc::new(flag.0.clone()));
    }

    unsafe fn add_out(
        &mut self,
        Operand(out): &Operand,
        on_error: *const Scalar,
        keep: bool,
    ) -> Result<(), CxxError> {
        // SAFETY: the caller passes null or a valid pointer.
        let value = unsafe { on_error.as_ref() };
        self.0.signature.options.has_plan |= keep || value.is_some();
        guard_brief("call", || {
            let on_error = match value {
                _ if keep => OnError::Keep,
                Some(value) => {
                    OnError::Fill(value.element_of(&out.view).context("on_error")?.into())
                }
                None => OnError::Unplanned,
            };
            self.0.signature.outs.push(Output { operand: out.clone(), on_error });
            Ok(())
        })
    }
}

fn default_max_stall() -> f64 {
    calls::default_max_stall()
}

fn check() -> Result<(), CxxError> {
    guard("check", calls::check)
}

/// Backs C++'s `Task`. It holds an `Arc` because a `hostline.Task` in Python may share the task.
pub struct Task(pub Arc<calls::Task>);
share!(Opaque Task = "hostline::bridge::Task");

impl Task {
    fn result(&self, timeout: f64) -> Result<(), CxxError> {
        guard("Task.result", || self.0.result(deadline(timeout)?))
    }

    fn done(&self) -> bool {
        self.0.done()
    }

    fn runs(&self) -> u64 {
        self.0.runs()
    }

    unsafe fn on_done(&self, callback: Closure) -> Result<(), CxxError> {
        submit("Task.on_done", || {
            require!(
                !self.0.is_captured(),
                Value,
                "the call of {} is captured or recorded, so it is never done; to hear of each \
                 replay, put a notify after the call",
                self.0.name()
            );
            let run = done_callbacks::prepare(move || {
                WAITING_CALLBACKS.fetch_sub(1, Relaxed);
                // SAFETY: the closure ignores its argument. It prints what it throws.
                _ = unsafe { callback.call(ptr::null()) };
            })?;
            WAITING_CALLBACKS.fetch_add(1, Relaxed);
            self.0.when_ready(run).detach();
            Ok(())
        })
    }

    fn stream(&self) -> Box<Stream> {
        Box::new(Stream(self.0.stream().clone()))
    }

    fn join(&self, stream: &Stream) -> Result<(), CxxError> {
        guard("Task.join", || self.0.join(Some(&stream.0)))
    }

    fn feed(&self, values: Owned, stream: &Stream) -> Result<(), CxxError> {
        submit("Task.feed", || self.0.feed(Arc::new(values), &stream.0))
    }

    fn close(&self) {
        self.0.close();
    }
}
