//! Temporary memory that the copies of one stream share. A stream runs its copies one after
//! another, so however many are queued, they need only the memory of one.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use anyhow::Result;

use crate::Buffer;
use crate::backend::gpu::Enqueue;
use crate::threads::streams::StreamState;

/// The alignment of all staging memory. Parts of one buffer are aligned to it too.
pub const ALIGNMENT: usize = 256;

/// What a scratch buffer is for. One copy can need one buffer for each purpose at the same time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Device,
    Pinned,
    Overlap,
    /// The temporary between the two halves of a pair that was split.
    Split,
    PinnedSplit,
    /// The table of jobs that a batched kernel reads.
    Table,
}

/// A scratch buffer, which returns to the staging pool once the last work that uses it has ended.
struct Scratch {
    buffer: Buffer,
    purpose: Purpose,
    /// Keeps the stream's state alive. Another library's stream would otherwise get a new state,
    /// and so a new buffer, each time it is named.
    state: Arc<StreamState>,
    handle: usize,
    /// The capture that the buffer belongs to. A graph may run on any stream, so it shares scratch
    /// with nothing outside it.
    capture: Option<u64>,
}

thread_local! {
    /// The buffers that this thread's queued copies use. Threads share none, since two threads'
    /// copies on one stream can interleave.
    static IN_USE: RefCell<Vec<Weak<Scratch>>> = const { RefCell::new(Vec::new()) };
}

/// Returns a pinned copy of `bytes` that nothing else shares. `work` keeps it alive.
pub fn pin(work: &mut Enqueue, bytes: &[u8]) -> Result<Buffer> {
    let pinned = work.context().staging(bytes.len(), true)?;
    // SAFETY: the staging is host memory of that size, and nobody else has it yet.
    unsafe { (pinned.address() as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    work.keep_buffer(&pinned).map(|()| pinned)
}

/// Returns at least `nbytes`, which `work` keeps alive. Once this thread asks again for the same
/// purpose and stream, the work that it queues next may overwrite them.
pub fn take(work: &mut Enqueue, purpose: Purpose, nbytes: usize) -> Result<Buffer> {
    let (state, handle) = (work.stream().state().clone(), work.stream().handle());
    let capture = work.capture_id();
    let suits = |scratch: &Arc<Scratch>| {
        (scratch.purpose, scratch.capture) == (purpose, capture)
            && (scratch.state.id, scratch.handle) == (state.id, handle)
            && scratch.buffer.nbytes() >= nbytes
    };
    // A thread that is ending has lost the list, and may still copy from a destructor.
    let found = IN_USE.try_with(|in_use| {
        let mut in_use = in_use.borrow_mut();
        in_use.retain(|scratch| scratch.strong_count() > 0);
        in_use.iter().rev().filter_map(Weak::upgrade).find(suits)
    });
    let scratch = match found.ok().flatten() {
        Some(scratch) => scratch,
        None => {
            let buffer = work
                .context()
                .staging(nbytes, matches!(purpose, Purpose::Pinned | Purpose::PinnedSplit))?;
            let scratch = Arc::new(Scratch { buffer, purpose, state, handle, capture });
            _ = IN_USE.try_with(|in_use| in_use.borrow_mut().push(Arc::downgrade(&scratch)));
            scratch
        }
    };
    let (address, device) = (scratch.buffer.address(), scratch.buffer.device().clone());
    let place = scratch.buffer.place();
    // SAFETY: the scratch holds at least `nbytes` there.
    let buffer = unsafe { Buffer::owned(address, nbytes, device, place, Box::new(scratch)) };
    work.keep_buffer(&buffer)?;
    Ok(buffer)
}
