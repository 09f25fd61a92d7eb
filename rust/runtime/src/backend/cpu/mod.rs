//! The CPU device. A stream is a queue that workers run.

mod call;
mod memory;

use std::sync::Arc;

use anyhow::Result;
use hostline_layout::cpu;
use smallvec::SmallVec;

use super::{DeviceBackend, OnFailure, Queued, StreamBackend, Supplier};
use crate::calls::{Call, Lane};
use crate::threads::process::PerProcess;
use crate::threads::queue::{Queue, QueueSet};
use crate::threads::wait::check_interrupt;
use crate::transfer::Pair;
use crate::{Deadline, Transfer, View};
pub(crate) use memory::{HOST, check_shareable};

pub(crate) struct CpuDevice {
    threads: Option<usize>,
    queues: QueueSet,
    lanes: QueueSet,
}

impl CpuDevice {
    pub fn new(threads: Option<usize>) -> Arc<CpuDevice> {
        Arc::new(CpuDevice { threads, queues: QueueSet::default(), lanes: QueueSet::default() })
    }
}

impl DeviceBackend for CpuDevice {
    fn name(&self) -> String {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
    }

    fn supplier(&self) -> &'static dyn Supplier {
        HOST
    }

    fn default_stream(self: Arc<Self>) -> Arc<dyn StreamBackend> {
        Arc::new(CpuStream { device: self, queue: PerProcess::new(), lane: PerProcess::new() })
    }

    fn create_stream(self: Arc<Self>) -> Result<Arc<dyn StreamBackend>> {
        Ok(self.default_stream())
    }

    fn wait(&self, deadline: Deadline) -> Result<bool> {
        Ok(self.queues.wait(deadline)? && self.lanes.wait(deadline)?)
    }

    fn host_threads(&self) -> Option<usize> {
        self.threads
    }
}

/// A forked child finds it empty: what was queued runs in the parent alone.
pub(crate) struct CpuStream {
    device: Arc<CpuDevice>,
    queue: PerProcess<Arc<Queue>>,
    lane: PerProcess<Arc<Lane>>,
}

impl CpuStream {
    pub fn queue(&self) -> &Arc<Queue> {
        self.queue.get_or(|| self.device.queues.add())
    }
}

impl StreamBackend for CpuStream {
    fn transfer(&self, transfer: &Transfer, on_failure: &dyn Fn() -> OnFailure) -> Result<()> {
        cpu::settings()?;
        self.queue().check_room()?;
        let (transfer, threads, on_failure) = (transfer.clone(), self.device.threads, on_failure());
        self.queue().push(move |_hold| {
            run_pairs(transfer.pairs(), transfer.condition(), threads, false)
                .unwrap_or_else(&*on_failure);
        });
        Ok(())
    }

    fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.queue().wait(deadline)
    }

    fn call(&self, call: Call) -> Result<Queued> {
        call::queue(self, call)
    }

    fn lane(&self) -> &Arc<Lane> {
        self.lane.get_or(|| Lane::new(self.device.lanes.add(), Arc::as_ptr(&self.device) as usize))
    }
}

/// Runs a transfer's pairs, which lie in the host, now: on this thread and at most `threads` in all.
/// If `interruptible`, it asks the embedder whether to go on, as a wait does.
#[inline]
pub(crate) fn run_pairs(
    pairs: &[Pair],
    condition: Option<&View>,
    threads: Option<usize>,
    interruptible: bool,
) -> Result<()> {
    assert!(pairs.iter().flat_map(Pair::views).chain(condition).all(View::is_host));
    // SAFETY: a host view is valid over its span, and a condition has one element.
    let byte = |flag: &View, at| unsafe { (flag.address() as *const u8).add(at).read_volatile() };
    if condition.is_some_and(|flag| (0..flag.nbytes()).all(|at| byte(flag, at) == 0)) {
        return Ok(());
    }
    let pairs = SmallVec::<[_; 1]>::from_iter(pairs.iter().map(Pair::borrowed));
    let check = || if interruptible { check_interrupt() } else { Ok(()) };
    // SAFETY: host views are valid over their spans, and a transfer's pairs have been checked.
    unsafe { cpu::copy_pairs(&pairs, threads.unwrap_or(usize::MAX), &check) }
}

/// Copies now, on this thread and at most `threads` in all, between checked host arrays.
pub(crate) fn copy_on_host(src: &View, dst: &View, threads: Option<usize>) -> Result<()> {
    assert!(src.is_host() && src.shape() == dst.shape() && src.dtype() == dst.dtype());
    // SAFETY: a host view is valid over its span, and its layout was just compared.
    unsafe { write(src.address() as *const u8, src.layout(), dst, threads) }
}

/// Writes `element` all over a checked host array, now.
pub(crate) fn fill_on_host(dst: &View, element: &[u8], threads: Option<usize>) -> Result<()> {
    assert_eq!(element.len(), dst.dtype().size());
    // SAFETY: a broadcast layout spans one element.
    unsafe { write(element.as_ptr(), &dst.layout().to_broadcast(), dst, threads) }
}

/// # Safety
/// `src` is valid over the span of `from`, which has the shape and item size of `dst`.
unsafe fn write(
    src: *const u8,
    from: &crate::Layout,
    dst: &View,
    threads: Option<usize>,
) -> Result<()> {
    assert!(dst.is_host());
    let most = cpu::settings()?.threads;
    let threads = threads.map_or(most, |threads| threads.min(most));
    // SAFETY: the caller vouches for the source, and the destination is a checked host view.
    unsafe { cpu::copy(src, from, dst.address() as *mut u8, dst.layout(), threads) }
}
