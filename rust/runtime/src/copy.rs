//! Running a [`Transfer`] on a stream, and when it is done.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::backend::OnFailure;
use crate::backend::cpu::run_pairs;
use crate::profile::{self, Label, Track};
use crate::threads::lock;
use crate::{Deadline, Device, DeviceKind, Stream, Transfer, calls, require};

/// A transfer of this size takes microseconds.
const BRIEF_BYTES: usize = 64 << 10;

/// Keeps the first failure of some transfers, for whoever waits for them.
#[derive(Clone, Default)]
pub(crate) struct FirstFailure(Arc<Mutex<Option<anyhow::Error>>>);

impl FirstFailure {
    pub fn keeper(&self) -> OnFailure {
        let first = self.0.clone();
        Arc::new(move |error| _ = lock(&first).get_or_insert(error))
    }

    pub fn take(&self) -> Result<()> {
        lock(&self.0).take().map_or(Ok(()), Err)
    }
}

/// Any thread may call these.
impl Stream {
    /// Queues it, keeping its arrays alive. What goes wrong when it runs is reported as a call's
    /// failure is. On a GPU's stream it can block while the launch queue is full.
    pub fn transfer(&self, transfer: &Transfer) -> Result<()> {
        self.transfer_telling(transfer, &|| self.reporter(transfer))
    }

    pub(crate) fn reporter(&self, transfer: &Transfer) -> OnFailure {
        let (name, lane) = (transfer.name().to_owned(), self.backend().lane().clone());
        let captured = self.is_capturing().unwrap_or(false);
        Arc::new(move |error| calls::report_transfer(&name, &lane, captured, error))
    }

    /// As [`Stream::transfer`], but its failure goes to `first`.
    pub(crate) fn transfer_keeping(&self, transfer: &Transfer, first: &FirstFailure) -> Result<()> {
        self.transfer_telling(transfer, &|| {
            let (name, lane) = (transfer.name().to_owned(), self.backend().lane().clone());
            let keep = first.keeper();
            Arc::new(move |error| keep(calls::transfer_error(&name, &lane, error)))
        })
    }

    /// As [`Stream::transfer`], with another to tell of a failure, who is asked for only if needed.
    fn transfer_telling(
        &self,
        transfer: &Transfer,
        on_failure: &dyn Fn() -> OnFailure,
    ) -> Result<()> {
        transfer.check_reach(self.device())?;
        if transfer.is_empty() {
            return Ok(());
        }
        let queue = || self.backend().transfer(&*transfer.resolved()?, on_failure);
        profile::on_stream(self.backend(), || label(transfer), queue)
    }

    /// As [`Stream::transfer`], but done on return, after the stream's earlier work, and with its
    /// failure as the result. On the CPU device it runs on this thread, and can be interrupted.
    pub fn transfer_now(&self, transfer: &Transfer) -> Result<()> {
        let in_callback = calls::in_callback();
        if transfer.is_on_host() && (in_callback || self.device().kind() == DeviceKind::Cpu) {
            if !in_callback {
                self.backend().wait(Deadline::NEVER)?;
            }
            return self.transfer_here(transfer, self.device().backend().host_threads());
        }
        let operation = transfer.operation();
        require!(
            !self.is_capturing()?,
            Value,
            "{operation}: with an ordinary host array and no stream it is done on return, which \
             cannot be captured; use pinned memory or pass stream="
        );
        self.device().check_may_wait(&format!("a {operation} that is done on return"))?;
        let failure = FirstFailure::default();
        self.transfer_telling(transfer, &|| failure.keeper())?;
        self.backend().wait(Deadline::NEVER)?;
        failure.take().map_err(|error| transfer.explain(error))
    }

    /// Does what [`Stream::transfer_now`] would if that needs no wait and takes microseconds, and
    /// says whether it did. The caller need not give up a lock for it.
    #[inline]
    pub fn transfer_if_brief(&self, transfer: &Transfer) -> Result<bool> {
        let is_idle = self.host_queue().is_some_and(|queue| queue.backlog() == 0);
        if !(is_idle && transfer.nbytes() <= BRIEF_BYTES && transfer.is_on_host()) {
            return Ok(false);
        }
        self.transfer_here(transfer, Some(1)).map(|()| true)
    }

    /// On this thread, in place of an idle stream.
    #[inline]
    fn transfer_here(&self, transfer: &Transfer, threads: Option<usize>) -> Result<()> {
        let label = || (Track::Stream(self.backend().lane().clone()), label(transfer));
        profile::on_host(self.device(), label, || {
            let resolved = transfer.resolved()?;
            run_pairs(resolved.pairs(), resolved.condition(), threads, true)
                .map_err(|error| transfer.explain(error))
        })
    }
}

impl Transfer {
    /// Runs it for `device`'s queue, from one of its workers, and waits for it.
    pub(crate) fn run_on_worker(&self, device: &Device) -> Result<()> {
        if !self.is_on_host() {
            let first = FirstFailure::default();
            return device.with_idle_stream(|stream| {
                stream.transfer_keeping(self, &first)?;
                stream.backend().wait(Deadline::NEVER).and_then(|_| first.take())
            });
        }
        let (resolved, threads) = (self.resolved()?, device.backend().host_threads());
        run_pairs(resolved.pairs(), resolved.condition(), threads, false)
            .map_err(|it| calls::transfer_error(self.name(), device.stream().backend().lane(), it))
    }
}

fn label(transfer: &Transfer) -> Label {
    Label::new(transfer.operation(), transfer.name()).moving(transfer.nbytes())
}
