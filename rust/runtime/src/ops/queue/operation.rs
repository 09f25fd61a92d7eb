//! One queue operation, from when its waits are over until its signals.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Error, Result};
use smallvec::SmallVec;

use super::backlog::BacklogEntry;
use super::events;
use super::placement::Placement;
use super::shared_streams::SharedStreams;
use super::workers::Busy;
use crate::failure::{Failure, Submission};
use crate::ops::Op;
use crate::profile::{self, Label, Track};
use crate::threads::process::is_exiting;
use crate::timeline::{
    Dependent, Outcome, Propagation, SemaphoreFailure, SemaphoreValue, SemaphoreValues,
    SignalEvent, Until,
};
use crate::{Device, Kind, Semaphore, Transfer, require};

pub(super) struct Operation {
    /// What errors call it, such as `queue_copy`.
    pub name: &'static str,
    /// `None` once it has been started.
    pub work: Option<Op>,
    pub signals: SemaphoreValues,
    /// The waits whose signals had only been issued to a GPU when the operation became ready.
    pub promised: SmallVec<[(SemaphoreValue, SignalEvent); 1]>,
    /// Other processes can still signal these, so they must outlive this process's handles.
    pub _shareable_waits: Vec<Semaphore>,
    pub entry: BacklogEntry,
    /// What a trace shows, if the device was being profiled when the operation was submitted.
    pub label: Option<Box<Label>>,
}

impl Dependent for Operation {
    fn note_promise(&mut self, wait: SemaphoreValue, event: SignalEvent) {
        self.promised.push((wait, event));
    }

    fn activate(&mut self) {
        self.entry.activate();
    }

    fn resume(self: Box<Self>, waits: Outcome, next: &mut Propagation) {
        match waits {
            Ok(()) if self.work.is_some() => self.dispatch(),
            // The exit has failed the wait, so the work is named as dropped.
            Err(_) if self.work.is_some() && is_exiting() => {
                let error = Kind::Runtime.error("the process is exiting, and its wait never ended");
                Failure::of_error(&self.work_name(), unordered(&self.entry.device), error)
                    .list_for_semaphores();
                self.finish(&waits, next);
            }
            // No semaphore is left that could tell the program that the work was skipped.
            Err(ref failure)
                if self.work.is_some() && self.signals.is_empty() && failure.is_of_dropped() =>
            {
                report(&self.entry.device, &self.work_name(), &[], failure.to_error());
                self.finish(&waits, next);
            }
            _ => self.finish(&waits, next),
        }
    }

    fn run_now(self: Box<Self>) {
        self.run(None);
    }
}

impl Operation {
    /// Hands a ready operation to other threads. It never blocks.
    pub fn dispatch(self: Box<Self>) {
        let state = self.entry.state();
        match self.entry.placement {
            Placement::Host => state.copiers.clone().push(self),
            Placement::SharedStream => state.issuer.clone().push(self),
            Placement::OwnStream => state.own_streams.clone().push(self),
        }
    }

    /// Runs work on the host, or issues it to a shared stream. A worker passes its `busy` mark.
    /// Without one this is the thread that submitted the work, which must not be held up.
    pub fn run(mut self: Box<Self>, busy: Option<Busy>) {
        if self.entry.placement == Placement::SharedStream {
            return SharedStreams::issue(self, busy);
        }
        let (work, device) = (self.work.as_ref().expect("it runs once"), &self.entry.device);
        let run = || attempt(self.name, || run_on_host(work, device));
        let result = match self.label.take() {
            Some(label) => profile::on_host(device.streams(), || (Track::Queue, *label), run),
            None => run(),
        };
        self.work = None;
        drop(busy);
        self.end(result);
    }

    /// Gives or fails the signals, by the result of the operation's own work.
    pub fn end(self: Box<Self>, result: Result<()>) {
        let outcome = result.map_err(|it| report(&self.entry.device, self.name, &self.signals, it));
        Propagation::run(|next| self.finish(&outcome, next));
    }

    /// The verdicts of the promised signals that may still fail.
    pub fn verdicts(&self) -> impl Iterator<Item = &Semaphore> {
        self.promised.iter().filter_map(|(_, signal)| signal.verdict.as_ref())
    }

    /// Holds a ready operation until those verdicts are known, and then dispatches it again.
    pub fn hold_for_verdicts(mut self: Box<Self>) {
        let waits: SemaphoreValues = self.verdicts().map(|verdict| (verdict.clone(), 1)).collect();
        let _unissued = self.entry.deactivate();
        waits.iter().for_each(|(verdict, _)| events::note_awaited_verdict(verdict));
        Propagation::run(|next| next.hold(self, &waits, Until::Reached));
    }

    /// Holds the operation until the host has seen the signals that were only promised to it. Work
    /// that has ended does so too, so that no signal shows before its causes, or in spite of their
    /// failure.
    pub fn hold_for_promised(mut self: Box<Self>) {
        let promised = self.promised.drain(..).map(|(wait, _)| wait);
        let waits: SemaphoreValues =
            promised.filter(|(semaphore, value)| semaphore.last_value() < *value).collect();
        Propagation::run(|next| next.hold(self, &waits, Until::Reached));
    }

    /// Names work that has not started, by its function if it has one.
    fn work_name(&self) -> String {
        let Some(Op::Call(call)) = &self.work else { return self.name.into() };
        let name = call.signature.options.name.clone().unwrap_or_else(|| call.function.name());
        format!("the host function {name}")
    }

    fn finish(mut self: Box<Self>, outcome: &Outcome, next: &mut Propagation) {
        // Whoever sees the signal must find the arrays released.
        self.work = None;
        give_signals(&self.entry.device, &self.signals, outcome, next);
    }
}

/// Runs brief work of [`Placement::Host`] whose waits are over. It ends before its submission
/// returns, so it needs no [`Operation`] and no place in the backlog.
pub(super) fn run_at_once(device: &Device, work: Op, signals: &[SemaphoreValue]) {
    let name = work.name_in_queue();
    let outcome = attempt(name, || run_on_host(&work, device));
    drop(work);
    let outcome = outcome.map_err(|error| report(device, name, signals, error));
    Propagation::run(|next| give_signals(device, signals, &outcome, next));
}

/// Lists an operation's own error. Its signals raise it, or with none, `check` does.
fn report(
    device: &Device,
    name: &str,
    signals: &[SemaphoreValue],
    error: Error,
) -> SemaphoreFailure {
    let failure = Failure::of_error(name, unordered(device), error);
    if signals.is_empty() {
        failure.tell(None)
    } else {
        failure.list_for_semaphores()
    }
    SemaphoreFailure::caused_by(&failure.to_error())
}

fn give_signals(
    device: &Device,
    signals: &[SemaphoreValue],
    outcome: &Outcome,
    next: &mut Propagation,
) {
    if outcome.is_err() {
        device.queue_state().failed.fetch_add(1, SeqCst);
    }
    next.signal(signals, outcome);
}

/// Starts an operation's work, unless the process is exiting. A panic becomes an error, since the
/// signals' waiters would otherwise hang.
pub(super) fn attempt(name: &str, start: impl FnOnce() -> Result<()>) -> Result<()> {
    require!(
        !is_exiting(),
        Runtime,
        "{name}: the process is exiting; wait for its signal before the exit"
    );
    let panicked = |_| Err(Kind::Runtime.error(format_args!("{name} panicked")));
    catch_unwind(AssertUnwindSafe(start)).unwrap_or_else(panicked)
}

/// Does the work of [`Placement::Host`] on this thread.
fn run_on_host(work: &Op, device: &Device) -> Result<()> {
    match work {
        Op::Transfer(transfer) => run_transfer(transfer, device),
        // As on a stream, the rest of a buffer runs after a failure. Later buffers do not.
        Op::Execute(programs) => programs.iter().try_for_each(|program| {
            program.check_buffers("queue_execute")?;
            program.transfers().map(|it| run_transfer(it, device)).fold(Ok(()), Result::and)
        }),
        // The buffer's release may have come first, if nothing orders the two.
        Op::Allocate(buffer) => buffer.commit().or_else(|error| match Kind::of(&error) {
            Kind::Value => Ok(()),
            _ => Err(error),
        }),
        Op::Release(buffer) => {
            buffer.release();
            Ok(())
        }
        _ => unreachable!("it has another placement"),
    }
}

fn run_transfer(transfer: &Transfer, device: &Device) -> Result<()> {
    // A released buffer is a misuse of the queue, so its error is not wrapped as a failure.
    transfer.resolved()?.run_here(device.host_threads()).map_err(|error| {
        Failure::of_transfer(transfer.heading(), error, unordered(device)).to_error()
    })
}

/// A queue is no stream, so its failures are listed as those of the device's default stream.
fn unordered(device: &Device) -> Submission {
    device.stream().submission()
}
