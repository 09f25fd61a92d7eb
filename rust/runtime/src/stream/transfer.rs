//! Running a [`Transfer`] on a stream, and when it is done.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::Stream;
use crate::backend::cpu::run_pairs;
use crate::failure::{Divert, Failure};
use crate::profile::{self, Label, Range, Track};
use crate::threads::callback::in_callback;
use crate::threads::lock;
use crate::{Deadline, DeviceKind, Kind, Transfer, require};

/// A transfer of this size takes microseconds.
const BRIEF_BYTES: usize = 64 << 10;

/// Any thread may call these.
impl Stream {
    /// Queues it, keeping its arrays alive. What goes wrong when it runs is reported as a call's
    /// failure is. On a GPU's stream it can block while the launch queue is full.
    pub fn transfer(&self, transfer: &Transfer) -> Result<()> {
        self.transfer_diverted(transfer, self.divert().as_ref())
    }

    pub(crate) fn transfer_diverted(
        &self,
        transfer: &Transfer,
        divert: Option<&Divert>,
    ) -> Result<()> {
        transfer.check_reach(self.device())?;
        if transfer.is_empty() {
            return Ok(());
        }
        let _range = Range::begin(transfer.name());
        self.traced(|| label(transfer), || self.backend().transfer(&transfer.resolved()?, divert))
    }

    /// Queues it, waits for the stream, and gives its failure, which is told to nobody else.
    pub(crate) fn transfer_and_wait(&self, transfer: &Transfer) -> Result<Option<Failure>> {
        let first = Arc::new(Mutex::new(None));
        let slot = Arc::downgrade(&first);
        let keep = |slot: Arc<Mutex<Option<Failure>>>, failure: &Failure| {
            _ = lock(&slot).get_or_insert(failure.clone())
        };
        let divert: Divert =
            Arc::new(move |failure| slot.upgrade().map(|slot| keep(slot, failure)).is_some());
        self.transfer_diverted(transfer, Some(&divert))?;
        self.backend().wait(Deadline::NEVER).map(|_| lock(&first).take())
    }

    /// As [`Stream::transfer`], but done on return, and with its failure as the result. It follows
    /// the stream's earlier work. On the CPU device it runs on this thread, can be interrupted, and
    /// does not wait for other threads' work that is done on return.
    pub fn transfer_now(&self, transfer: &Transfer) -> Result<()> {
        if transfer.is_on_host() && (in_callback() || self.device().kind() == DeviceKind::Cpu) {
            if let Some(queue) = self.host_queue().filter(|_| !in_callback() || self.is_launching())
            {
                queue.wait_for(queue.preceding(), Deadline::NEVER)?;
            }
            return self.transfer_here(transfer, self.device().host_threads());
        }
        let operation = transfer.operation();
        require!(
            !self.is_capturing()?,
            Value,
            "{operation}: with an ordinary host array and no stream it is done on return, which \
             cannot be captured; use pinned memory or pass stream="
        );
        self.device().check_may_wait(&format!("a {operation} that is done on return"))?;
        let failure = self.transfer_and_wait(transfer)?;
        let cause = failure.as_ref().and_then(Failure::cause);
        cause.map_or(Ok(()), |cause| {
            Err(transfer.explain(Kind::of(cause).error(format_args!("{cause:#}"))))
        })
    }

    /// Does what [`Stream::transfer_now`] would if that needs no wait and takes microseconds, and
    /// says whether it did. The caller need not give up a lock for it.
    #[inline]
    pub fn transfer_if_brief(&self, transfer: &Transfer) -> Result<bool> {
        let is_idle = self.host_queue().is_some_and(|queue| queue.has_finished(queue.preceding()));
        if !(is_idle && transfer.nbytes() <= BRIEF_BYTES && transfer.is_on_host()) {
            return Ok(false);
        }
        self.transfer_here(transfer, Some(1)).map(|()| true)
    }

    /// On this thread, in place of an idle stream.
    #[inline]
    fn transfer_here(&self, transfer: &Transfer, threads: Option<usize>) -> Result<()> {
        let label = || (Track::Stream(self.state().id), label(transfer));
        let _range = Range::begin(transfer.name());
        profile::on_host(&self.state().set, label, || {
            let resolved = transfer.resolved()?;
            run_pairs(resolved.pairs(), resolved.condition(), threads, true)
                .map_err(|error| transfer.explain(error))
        })
    }
}

fn label(transfer: &Transfer) -> Label {
    Label::new(transfer.operation(), transfer.name())
        .moving(transfer.nbytes())
        .within(transfer.span())
}
