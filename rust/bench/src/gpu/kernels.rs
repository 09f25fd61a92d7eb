//! Launches of the kernels in cpp/kernels/bench.cu, whose parameters are all 64-bit words.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::Result;
use hostline_runtime::Buffer;
use hostline_runtime::gpu::Enqueue;

/// What the host and the kernels share, in pinned memory.
#[repr(C)]
#[derive(Default)]
pub struct Mailbox {
    /// The number of the latest sample that the blocking kernel may let through.
    pub released: AtomicU64,
    /// The number of the latest sample whose blocking kernel ran out of time.
    pub expired: AtomicU64,
    /// Nanoseconds and cycles, before the work and after it.
    pub readings: [[AtomicU64; 2]; 2],
}

/// # Safety
/// `params` are the kernel's, and what they point to outlives it.
unsafe fn launch<const N: usize>(
    work: &Enqueue,
    name: &str,
    (blocks, threads): (u32, u32),
    params: [u64; N],
) -> Result<()> {
    // SAFETY: the caller vouches for the parameters.
    unsafe { work.launch(work.context().kernel(name)?, [blocks, 1, 1], [threads, 1, 1], &params) }
}

/// # Safety
/// `mailbox` is pinned, and outlives the kernel.
pub unsafe fn block(work: &Enqueue, mailbox: &Mailbox, sample: u64, limit: Duration) -> Result<()> {
    let (released, expired) = (mailbox.released.as_ptr() as u64, mailbox.expired.as_ptr() as u64);
    let params = [released, expired, sample, limit.as_nanos() as u64];
    // SAFETY: the caller keeps the mailbox alive.
    unsafe { launch(work, "hostline_bench_block", (1, 1), params) }
}

/// # Safety
/// `reading` is pinned, and outlives the kernel.
pub unsafe fn probe(work: &Enqueue, reading: &[AtomicU64; 2], multiprocessors: u32) -> Result<()> {
    let params = [reading.as_ptr() as u64];
    // SAFETY: the caller keeps the reading alive.
    unsafe { launch(work, "hostline_bench_probe", (multiprocessors, 1), params) }
}

/// # Safety
/// `scratch` is device memory aligned to 16 bytes, and outlives the kernel.
pub unsafe fn flush(work: &Enqueue, scratch: &Buffer) -> Result<()> {
    let chunks = scratch.nbytes() as u64 / 16;
    let blocks = chunks.div_ceil(256 * 16).max(1) as u32;
    // SAFETY: the caller keeps the buffer alive, and the kernel stays inside it.
    unsafe {
        launch(work, "hostline_bench_flush", (blocks, 256), [scratch.address() as u64, chunks])
    }
}

/// Queues a kernel that takes a known time.
pub fn spin(work: &Enqueue, time: Duration) -> Result<()> {
    // SAFETY: the kernel touches no memory.
    unsafe { launch(work, "hostline_bench_spin", (1, 1), [time.as_nanos() as u64]) }
}
