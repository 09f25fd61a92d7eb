//! Running a [`Transfer`] on a stream, and when it is done.

use anyhow::Result;

use super::{FirstFailure, Stream};
use crate::backend::cpu::run_pairs;
use crate::failure::{Divert, Failure};
use crate::profile::{self, Label, Range, Track};
use crate::threads::callback::in_callback;
use crate::{Deadline, DeviceKind, Kind, Transfer};

/// A transfer of this size takes microseconds.
const BRIEF_BYTES: usize = 64 << 10;

/// Any thread may call these. All but the last take a transfer that [`crate::Op`] has validated.
impl Stream {
    /// Queues a transfer, and keeps its arrays alive. What goes wrong when it runs is reported as a call's
    /// failure is. On a GPU's stream it can block while the launch queue is full.
    pub(crate) fn transfer(&self, transfer: &Transfer) -> Result<()> {
        self.transfer_diverted(transfer, self.divert().as_ref())
    }

    /// As [`Stream::transfer`], but its failure is offered to `divert` first.
    pub(crate) fn transfer_diverted(
        &self,
        transfer: &Transfer,
        divert: Option<&Divert>,
    ) -> Result<()> {
        if transfer.is_empty() {
            return Ok(());
        }
        let _range = Range::begin(transfer.name());
        self.traced(|| label(transfer), || self.backend().transfer(&transfer.resolved()?, divert))
    }

    /// Whether [`Stream::transfer_now`] would copy on the calling thread, and queue nothing.
    pub(crate) fn runs_on_this_thread(&self, transfer: &Transfer) -> bool {
        transfer.is_on_host() && (in_callback() || self.device().kind() == DeviceKind::Cpu)
    }

    /// As [`Stream::transfer`], but done on return, and with its failure as the result. It follows
    /// the stream's earlier work. On the CPU device it runs on this thread, can be interrupted, and
    /// does not wait for other threads' work that is done on return.
    pub(crate) fn transfer_now(&self, transfer: &Transfer) -> Result<()> {
        if self.runs_on_this_thread(transfer) {
            // A host function must not wait for its own stream, but a launch is given another.
            let queue = self.host_queue().filter(|_| !in_callback() || self.is_launching());
            queue.and_then(|it| it.unattended()).map(|it| it.wait(Deadline::NEVER)).transpose()?;
            return self.transfer_here(transfer, self.device().host_threads());
        }
        let (operation, first) = (transfer.operation(), FirstFailure::default());
        self.device().check_may_wait(&format!(
            "with no stream= this {operation} would block, and waiting"
        ))?;
        self.transfer_diverted(transfer, Some(&first.divert()))?;
        self.backend().wait(Deadline::NEVER)?;
        let failure = first.take();
        let cause = failure.as_ref().and_then(Failure::cause);
        cause.map_or(Ok(()), |cause| {
            Err(transfer.explain(Kind::of(cause).error(format_args!("{cause:#}"))))
        })
    }

    /// A shortcut for a transfer that is done on return. If it needs no wait and takes microseconds,
    /// this runs it and returns true, so the caller does not have to give up the GIL.
    #[inline]
    pub fn transfer_if_brief(&self, transfer: &Transfer) -> Result<bool> {
        let is_idle = self.host_queue().is_some_and(|queue| queue.unattended().is_none());
        if !(is_idle && transfer.nbytes() <= BRIEF_BYTES && transfer.is_on_host()) {
            return Ok(false);
        }
        self.transfer_here(transfer, Some(1)).map(|()| true)
    }

    /// Copies on this thread, and shows the copy in a trace as the stream's.
    #[inline]
    fn transfer_here(&self, transfer: &Transfer, threads: Option<usize>) -> Result<()> {
        let label = || (Track::Stream(self.state().id), label(transfer));
        let _range = Range::begin(transfer.name());
        profile::on_host(&self.state().set, label, || {
            let resolved = transfer.resolved()?;
            run_pairs(resolved.pairs(), None, threads, true)
                .map_err(|error| transfer.explain(error))
        })
    }
}

fn label(transfer: &Transfer) -> Label {
    Label::new(transfer.operation(), transfer.name())
        .moving(transfer.nbytes())
        .within(transfer.span())
}
