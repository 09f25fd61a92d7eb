//! Host memory that one run needs for a moment: a snapshot of an argument, or a buffered output.
//!
//! A small call would spend more time in the allocator than in its copies. So each thread remembers
//! its last few small blocks, and uses one again once nothing else holds it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use anyhow::Result;
use hostline_layout::cpu::HostMemory;

use crate::{Buffer, DType, Device, Layout, Place, View};

/// Above this size, the allocator's cost no longer shows.
const SMALL_BYTES: usize = 16 << 10;
const BLOCKS_A_THREAD: usize = 8;

thread_local!(static RECENT: RefCell<VecDeque<Buffer>> = const { RefCell::new(VecDeque::new()) });

/// A dense, writable array whose contents are unspecified.
pub(super) fn array(shape: &[usize], dtype: DType) -> Result<View> {
    let layout = Layout::dense(shape, dtype.size())?;
    let nbytes = layout.nbytes();
    let small = |recent: &RefCell<_>| small_block(&mut recent.borrow_mut(), nbytes);
    // A thread that is ending has no blocks any more.
    let block = (1..=SMALL_BYTES).contains(&nbytes).then(|| RECENT.try_with(small).ok()).flatten();
    let block = block.unwrap_or_else(|| Buffer::allocate(Device::cpu(), nbytes, false, false));
    View::new(block?, 0, layout, dtype)
}

fn small_block(recent: &mut VecDeque<Buffer>, nbytes: usize) -> Result<Buffer> {
    if let Some(free) = recent.iter().find(|it| it.nbytes() == nbytes && it.holders() == 1) {
        // This orders the last holder's writes before those of the next.
        fence(Ordering::Acquire);
        return Ok(free.clone());
    }
    let memory = HostMemory::new(nbytes, false)?;
    let (address, cpu) = (memory.as_ptr() as usize, Device::cpu().clone());
    // SAFETY: `memory` owns these bytes of the host.
    let block = unsafe { Buffer::owned(address, nbytes, cpu, Place::Host, Box::new(memory)) };
    recent.truncate(BLOCKS_A_THREAD - 1);
    recent.push_front(block.clone());
    Ok(block)
}
