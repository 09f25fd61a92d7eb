//! Plans copies and conversions for the kernels in `cpp/kernels`, which say how they work.
//!
//! A [`plan`] is for one slice. A [`job`] is a plan with the loop round it: the addresses, and the
//! indices and counts that the kernel will read. One job is a kernel's argument, and needs no
//! memory on the GPU. Many are a [`batch`]: a table, with one launch for each kernel in it.

mod banks;
mod batch;
mod convert;
mod job;
mod params;
mod pieces;
mod plan;
mod problem;
mod status;
mod tile;
mod tiling;

use anyhow::Result;

use crate::{Pair, Typed};
use job::Job;
pub use params::THREADS;
pub use pieces::{Piece, Route};
pub use status::{Status, failure};

/// A stream of the GPU, on which each method queues its work after the one before.
pub trait Queue {
    /// Queues a plain copy between two ranges that lie in one pair's arrays.
    fn copy_bytes(&mut self, src: usize, dst: usize, nbytes: usize) -> Result<()>;

    /// Uploads these bytes, and returns the address, aligned to 8, at which later launches find
    /// them.
    fn upload(&mut self, bytes: &[u8]) -> Result<usize>;

    fn launch(&mut self, launch: Launch) -> Result<()>;
}

/// One kernel, in a one-dimensional grid of blocks of [`THREADS`] threads.
pub struct Launch<'a> {
    pub kernel: &'static str,
    pub blocks: u32,
    /// The blocks share out this many tasks. A grid of any size completes all of them.
    pub tasks: u32,
    pub argument: &'a [u8],
}

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// The condition is one aligned bool or integer. If it is zero when the work runs, nothing
    /// moves.
    pub condition: Option<Typed<'a>>,
    /// A kernel reports a bad index or count in the [`Status`] at this address; see [`failure`].
    /// With zero, it skips what is out of range and reports nothing.
    pub status: usize,
    /// Whether an array is in the host's memory. A few blocks then fill the bus, and the rest of
    /// the GPU is left to other work.
    pub crosses_bus: bool,
}

/// Queues the pairs, in no particular order.
///
/// The GPU reaches all memory that they name. Indices are of int32 or int64, and factors of the
/// arithmetic's type; those and counts are aligned. Two selections of a pair are along one axis.
/// No destination overlaps itself, or what any pair reads or writes.
pub fn queue_pairs(pairs: &[Pair], options: &Options, queue: &mut dyn Queue) -> Result<()> {
    let mut jobs = job::Jobs::new();
    pairs.iter().try_for_each(|pair| job::add(pair, options, &mut jobs))?;
    if let [job] = &jobs[..]
        && let Some((src, dst, nbytes)) = job.as_plain_copy()
    {
        return queue.copy_bytes(src, dst, nbytes);
    }
    jobs.sort_by_key(Job::kernel);
    let mut alike = jobs.chunk_by(|a, b| a.kernel() == b.kernel());
    alike.try_for_each(|jobs| batch::queue(jobs, options, queue))
}
