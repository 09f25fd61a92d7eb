//! Copies and conversions between layouts in host memory.
//!
//! A copy is cut up in these steps, from the outside in:
//!
//! | Word | Meaning | Module |
//! |---|---|---|
//! | job | All pairs of one call, with their indices read and checked | [`job`], [`select`] |
//! | task | One pair: a loop over its selected slices | [`task`] |
//! | plan | How one slice is cut and moved. It holds no address, so it is cached | [`plan`] |
//! | panel | A series of blocks that follow the source. Threads take ranges of panels | [`blocks`] |
//! | block | A box of elements that fits the first-level cache, with long runs on both sides | [`extents`] |
//! | run | Bytes that lie next to each other in an array | |
//!
//! One of the [`kernels`] puts each block into the destination's order, while later blocks are
//! prefetched. To *stream* is to write whole cache lines past the caches, which large copies do.
//! A block that is [`convert`]ed, or that is streamed but does not align with the lines, goes
//! through a *stage* in the thread's scratch memory, and a *flush* then writes it out.

mod blocks;
mod burst;
mod convert;
mod extents;
mod float_mode;
mod interrupt;
mod job;
mod kernels;
mod memory;
mod plan;
mod pool;
mod run;
mod select;
mod settings;
mod simd;
mod task;
#[cfg(test)]
mod tests;

use anyhow::Result;

use crate::{Array, Layout, Pair};
pub use float_mode::DefaultFloatMode;
use interrupt::Interrupt;
use job::Job;
pub use memory::HostMemory;
pub use plan::Plan;
use plan::Policy;
pub use select::read_selection;
pub use settings::{Settings, settings};

/// Runs all pairs as one piece of work, on at most `threads` threads. Any thread may call it.
///
/// Indices and counts are read once, at the start. One that is out of range is an `Index` error,
/// and unequal counts are a `Value` error. Overlap within a pair gives the result of going through
/// a temporary. Nothing is written unless all is well.
///
/// `check` is called on this thread about every 20 ms. Its error ends the work, which leaves the
/// destinations written in part, and is returned once no thread touches them any more.
///
/// # Safety
/// Each address is the first element of an array that is valid over its layout's span, and each
/// pair is as [`Pair`] and its parts describe. Item sizes are those of a pair's conversion, or else
/// equal. No destination overlaps itself, or what another pair reads or writes.
pub unsafe fn copy_pairs(
    pairs: &[Pair],
    threads: usize,
    check: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let (settings, mut interrupt) = (settings()?, Interrupt::new(check));
    if let [Pair { src, dst, convert: None }] = pairs
        && src.selection.is_none()
        && dst.selection.is_none()
        && src.array.layout.is_dense()
        && dst.array.layout.is_dense()
    {
        let (src, dst, nbytes) = (src.array.address, dst.array.address, dst.array.layout.nbytes());
        if !burst::may_share(nbytes) || src.addr().abs_diff(dst.addr()) < nbytes {
            // SAFETY: both arrays are `nbytes` from their first elements on.
            return unsafe { move_bytes(src, dst, nbytes, &mut interrupt) };
        }
    }
    let _mode = pairs.iter().any(|pair| pair.convert.is_some()).then(DefaultFloatMode::enter);
    let mut job = Job::default();
    // SAFETY: the caller's conditions, which hold until this returns.
    unsafe { job.prepare(pairs, |nbytes| Policy::new(settings.set, nbytes), &mut interrupt) }?;
    job.run(threads.min(settings.threads), &mut interrupt)
}

/// [`copy_pairs`] for one plain pair, which nothing interrupts.
///
/// # Safety
/// As for [`copy_pairs`].
pub unsafe fn copy(
    src: *const u8,
    from: &Layout,
    dst: *mut u8,
    to: &Layout,
    threads: usize,
) -> Result<()> {
    let src = Array { address: src.cast_mut(), layout: from }.into();
    let dst = Array { address: dst, layout: to }.into();
    // SAFETY: the caller's conditions.
    unsafe { copy_pairs(&[Pair { src, dst, convert: None }], threads, &|| Ok(())) }
}

/// `memmove`, which needs neither a plan nor a temporary, in steps that can be interrupted.
#[inline]
unsafe fn move_bytes(
    src: *const u8,
    dst: *mut u8,
    nbytes: usize,
    interrupt: &mut Interrupt,
) -> Result<()> {
    const STEP: usize = 8 << 20;
    let steps = nbytes.div_ceil(STEP);
    for step in 0..steps {
        if step > 0 {
            interrupt.poll()?;
        }
        let start = STEP * if dst.addr() < src.addr() { step } else { steps - 1 - step };
        // SAFETY: the step lies in both arrays, and in this order none overwrites a later one's source.
        unsafe { src.add(start).copy_to(dst.add(start), STEP.min(nbytes - start)) };
    }
    Ok(())
}
