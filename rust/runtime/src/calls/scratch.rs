//! Host memory that one run needs for a moment: a snapshot of an argument, or a buffered output.
//!
//! A small call would spend more time in the allocator than in its copies. So each thread remembers
//! its last few small arrays, and uses one again once nothing else holds it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use anyhow::Result;
use hostline_layout::cpu::HostMemory;

use crate::{Buffer, DType, Device, Layout, Place, View};

/// Above this size, the allocator's cost no longer shows.
const SMALL_BYTES: usize = 16 << 10;
const ARRAYS_A_THREAD: usize = 8;

thread_local!(static RECENT: RefCell<VecDeque<View>> = const { RefCell::new(VecDeque::new()) });

/// A dense, writable array whose contents are unspecified.
pub(super) fn array(shape: &[usize], dtype: DType) -> Result<View> {
    let is_free = |it: &&View| {
        it.dtype() == dtype && it.shape().iter().eq(shape) && it.buffer().holders() == 1
    };
    // A thread that is ending has no arrays any more.
    if let Ok(Some(free)) = RECENT.try_with(|it| it.borrow().iter().find(is_free).cloned()) {
        // This orders the last holder's writes before those of the next.
        fence(Ordering::Acquire);
        return Ok(free);
    }
    let layout = Layout::dense(shape, dtype.size())?;
    let nbytes = layout.nbytes();
    if !(1..=SMALL_BYTES).contains(&nbytes) {
        return View::new(Buffer::allocate(Device::cpu(), nbytes, false, false)?, 0, layout, dtype);
    }
    let memory = HostMemory::new(nbytes, false)?;
    let (address, cpu) = (memory.as_ptr() as usize, Device::cpu().clone());
    // SAFETY: `memory` owns these bytes of the host.
    let block = unsafe { Buffer::owned(address, nbytes, cpu, Place::Host, Box::new(memory)) };
    let array = View::new(block, 0, layout, dtype)?;
    _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        recent.truncate(ARRAYS_A_THREAD - 1);
        recent.push_front(array.clone());
    });
    Ok(array)
}
