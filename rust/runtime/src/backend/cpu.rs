//! The CPU device, whose streams are queues that worker threads run.

use std::sync::Arc;

use anyhow::Result;
use hostline_layout::cpu;

use super::StreamBackend;
use super::bad_index::move_valid_slices;
use crate::failure::{Divert, Failure, Severity, Submission};
use crate::threads::streams::StreamState;
use crate::threads::wait::check_interrupt;
use crate::transfer::Pair;
use crate::{Backed, Deadline, Device, Kind, Transfer, View};

#[derive(Clone)]
pub(crate) struct CpuStream {
    state: Arc<StreamState>,
    threads: Option<usize>,
}

impl CpuStream {
    pub fn new(state: Arc<StreamState>, device: &Device) -> CpuStream {
        CpuStream { state, threads: device.host_threads() }
    }
}

impl StreamBackend for CpuStream {
    fn state(&self) -> &Arc<StreamState> {
        &self.state
    }

    fn transfer(&self, transfer: &Backed<Transfer>, divert: Option<&Divert>) -> Result<()> {
        cpu::settings()?;
        self.state.work().check_room(1)?;
        let (transfer, threads, divert) =
            (Transfer::clone(transfer), self.threads, divert.cloned());
        let submission = Submission::new(self.state.clone(), false, Severity::Unplanned);
        self.state.work().push(move |_turn| {
            if let Err(error) = transfer.run_here(threads) {
                Failure::of_transfer(transfer.heading(), error, submission).tell(divert.as_ref());
            }
        });
        Ok(())
    }

    fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.state.work().timeline().latest().wait(deadline)
    }
}

impl Transfer {
    /// Runs a transfer between host arrays now. It uses this thread, and at most `threads` in all.
    pub(crate) fn run_here(&self, threads: Option<usize>) -> Result<()> {
        let resolved = self.resolved()?;
        run_pairs(resolved.pairs(), None, threads, false)
    }
}

/// Reads a view of one bool or integer in host memory, and returns whether it is zero.
pub(crate) fn is_zero(flag: &View) -> bool {
    assert!(flag.is_host() && flag.layout().count() == 1);
    // SAFETY: a host view is valid over its span.
    (0..flag.nbytes())
        .all(|at| unsafe { (flag.address() as *const u8).add(at).read_volatile() } == 0)
}

/// Copies pairs of host arrays now. It uses this thread, and at most `threads` in all. If it is
/// `interruptible`, Ctrl-C ends it with an error, as it ends a wait.
#[inline]
pub(crate) fn run_pairs(
    pairs: &[Pair],
    condition: Option<&View>,
    threads: Option<usize>,
    interruptible: bool,
) -> Result<()> {
    assert!(pairs.iter().all(|pair| pair.all_views(View::is_host)));
    if condition.is_some_and(is_zero) {
        return Ok(());
    }
    copy_pairs(pairs, threads, interruptible).inspect_err(|error| {
        // These two kinds are those of a bad index or count, which is found before any write.
        if matches!(Kind::of(error), Kind::Index | Kind::Value) && pairs.iter().any(Pair::can_fail)
        {
            move_valid_slices(pairs, threads);
        }
    })
}

/// As [`run_pairs`], but a bad index or count leaves every destination as it was.
#[inline]
pub(super) fn copy_pairs(
    pairs: &[Pair],
    threads: Option<usize>,
    interruptible: bool,
) -> Result<()> {
    let pairs: &[_] = match pairs {
        [pair] => &[pair.borrowed()],
        _ => &Vec::from_iter(pairs.iter().map(Pair::borrowed)),
    };
    let check = || if interruptible { check_interrupt() } else { Ok(()) };
    // SAFETY: host views are valid over their spans, and a transfer's pairs have been checked.
    unsafe { cpu::copy_pairs(pairs, threads.unwrap_or(usize::MAX), &check) }
}

/// Copies between two host arrays of the same shape and type. It uses this thread, and at most
/// `threads` in all.
pub(crate) fn copy_on_host(src: &View, dst: &View, threads: Option<usize>) -> Result<()> {
    assert!(
        src.is_host() && dst.is_host() && src.shape() == dst.shape() && src.dtype() == dst.dtype()
    );
    let threads = threads.unwrap_or(usize::MAX).min(cpu::settings()?.threads);
    // SAFETY: a host view is valid over its span, and the layouts were just compared.
    unsafe {
        cpu::copy(
            src.address() as *const u8,
            src.layout(),
            dst.address() as *mut u8,
            dst.layout(),
            threads,
        )
    }
}
