//! Host functions in the middle of a stream.
//!
//! A [`Call`] becomes a `Site`, which a back end turns into one [`Run`] each time a stream reaches
//! it: once, or on every replay of a graph. The [`Task`] is what the caller sees of those runs.

mod failure;
mod function;
mod lane;
mod race;
mod run;
mod shutdown;
mod site;
mod starvation;
mod task;

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;

pub use failure::{Failure, check};
pub(crate) use failure::{OwnError, Reason, raise_unseen, report, report_transfer, transfer_error};
pub use function::{Function, Report};
pub(crate) use lane::Lane;
pub use run::{Run, Views, current_run};
pub(crate) use run::{Waiter, as_run, check_may_wait, in_callback};
pub use shutdown::shut_down;
pub(crate) use shutdown::{LetGo, has_begun as is_shutting_down, let_go_at_exit};
pub use site::duplicate;
pub(crate) use site::{Setting, Site, check_results};
pub use task::Task;
pub(crate) use task::{Join, Progress};

use crate::profile::{self, Label};
use crate::threads::process::PerProcess;
use crate::threads::queue::Queue;
use crate::transfer::check_reach;
use crate::{Deadline, Device, Stream, View, require};

pub const DEFAULT_MAX_STALL: f64 = 30.0;
/// A kernel never waits without a limit, so `max_stall` has one too: a day.
const LONGEST_STALL: f64 = 86_400.0;

/// When the stream waits for the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// At once.
    Blocking,
    /// At [`Task::join`]. The arguments are snapshots.
    Deferred,
    /// Only while its backlog is full. The arguments are snapshots, and there are no outputs.
    Notify,
}

/// An array that a call fills.
#[derive(Clone)]
pub struct Output {
    pub(crate) view: View,
    /// What a failed call writes, repeated to 16 bytes.
    pub(crate) on_error: [u8; 16],
}

impl Output {
    /// `on_error` is the bytes of one element; `None` is zeros.
    pub fn new(view: View, on_error: Option<&[u8]>) -> Result<Output> {
        let mut pattern = [0; 16];
        if let Some(element) = on_error.filter(|element| element.iter().any(|byte| *byte != 0)) {
            require!(
                element.len() == view.dtype().size() && 16usize.is_multiple_of(element.len()),
                Value,
                "call: on_error cannot be written as {}; leave it at 0",
                view.dtype()
            );
            pattern = std::array::from_fn(|index| element[index % element.len()]);
        }
        Ok(Output { view, on_error: pattern })
    }
}

/// A function with its arrays, ready to be queued.
#[derive(Clone)]
pub struct Call {
    pub function: Arc<dyn Function>,
    pub args: Vec<View>,
    pub outs: Vec<Output>,
    pub mode: Mode,
    /// The function writes [`Run::outs`] instead of calling [`Run::deliver`].
    pub in_place: bool,
    /// Seconds that the stream waits before it is released and the run fails.
    pub max_stall: f64,
    /// What [`current_run`] gives on the CPU device, where a command buffer repeats the call.
    pub run_index: u64,
}

impl Call {
    /// A blocking call with no arrays.
    pub fn new(function: Arc<dyn Function>) -> Call {
        let (mode, max_stall) = (Mode::Blocking, DEFAULT_MAX_STALL);
        let (args, outs) = Default::default();
        Call { function, args, outs, mode, in_place: false, max_stall, run_index: 0 }
    }

    /// Checks all that does not depend on the stream.
    pub fn validate(&self) -> Result<()> {
        require!(
            self.max_stall > 0.0 && self.max_stall <= LONGEST_STALL,
            Value,
            "call: max_stall is {}; give seconds above 0 and up to {LONGEST_STALL}",
            self.max_stall
        );
        require!(
            self.mode != Mode::Notify || self.outs.is_empty(),
            Value,
            "notify: it has no outputs; use a call"
        );
        hostline_layout::cpu::settings()?;
        self.args.iter().try_for_each(|arg| arg.check_transfer("call"))?;
        self.outs.iter().try_for_each(|out| out.view.check_destination("call"))
    }

    /// Queues the call after the stream's earlier work, or records it in the stream's capture. Any
    /// thread may do so, but on a GPU's stream not while holding a lock that the function needs.
    /// Queued work keeps its arrays alive; a graph borrows other libraries' GPU arrays.
    pub fn queue(self, stream: &Stream) -> Result<Task> {
        self.queue_task(stream, false)
    }

    /// As [`Call::queue`], but done on return, and a failure is returned. Of a deferred call, the
    /// snapshots are done on return, and the rest on return from a join that names no stream.
    pub fn run(self, stream: &Stream) -> Result<Task> {
        require!(
            !stream.is_capturing()?,
            Value,
            "call: with an ordinary host array and no stream it is done on return, so it would \
             slip out of the capture; use pinned memory or pass stream="
        );
        check_may_wait("a call that is done on return", stream.backend().lane().home())?;
        let mode = self.mode;
        let task = self.queue_task(stream, true)?;
        match mode {
            Mode::Deferred => _ = stream.backend().wait(Deadline::NEVER)?,
            _ => task.result(Deadline::NEVER)?,
        }
        Ok(task)
    }

    /// Runs a blocking call of host arrays on this thread, in no stream and with no time limit.
    pub fn run_here(self) -> Result<()> {
        static LANE: PerProcess<Arc<Lane>> = PerProcess::new();
        self.validate()?;
        check_reach(
            "call",
            Device::cpu(),
            self.args.iter().chain(self.outs.iter().map(|out| &out.view)),
        )?;
        let site =
            Site::new(&self, Setting::on_host(LANE.get_or(|| Lane::new(Queue::new(), 0)), None))?;
        Run::new(site.clone(), 0).execute();
        site.progress.take_failure()
    }

    fn queue_task(mut self, stream: &Stream, done_on_return: bool) -> Result<Task> {
        self.validate()?;
        check_reach(
            "call",
            stream.device(),
            self.args.iter().chain(self.outs.iter().map(|out| &out.view)),
        )?;
        for view in self.args.iter_mut().chain(self.outs.iter_mut().map(|out| &mut out.view)) {
            if let Cow::Owned(resolved) = view.resolved()? {
                *view = resolved;
            }
        }
        if self.function.needs_gil() {
            starvation::note_gil_was_had();
        }
        let (backend, function) = (stream.backend(), self.function.clone());
        let label = || Label::new("doorbell", function.name());
        let (progress, join) = match stream.cuda() {
            Some(_) => profile::on_stream(backend, label, || backend.call(self))?,
            None => backend.call(self)?,
        };
        let task = Task::new(progress, join, stream.clone(), done_on_return);
        profile::expect_run(&task);
        Ok(task)
    }
}
