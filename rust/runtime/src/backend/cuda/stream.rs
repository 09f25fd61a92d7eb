//! CUDA streams, hostline's own and other libraries'.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context as _, Result};
use cudarc::driver::sys;

use super::{Context, Enqueue, Entered, bell, driver};
use crate::backend::{OnFailure, Queued, StreamBackend};
use crate::calls::{Call, Lane};
use crate::threads::lock;
use crate::threads::queue::QueueSet;
use crate::{Deadline, Kind, Owner, Transfer, require};

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

pub struct CudaStream {
    context: &'static Context,
    handle: usize,
    lane: Arc<Lane>,
    _owner: Option<Owner>,
}

/// The lane of each stream in use, so that all wrappers of one handle share it.
#[derive(Default)]
pub(super) struct Lanes {
    by_handle: Mutex<HashMap<usize, Weak<Lane>>>,
    pub all: QueueSet,
}

impl Lanes {
    fn of(&self, handle: usize) -> Arc<Lane> {
        // SAFETY: pthread_self has no preconditions.
        let thread = unsafe { libc::pthread_self() } as usize;
        let key = if handle == PER_THREAD { thread } else { handle };
        let mut lanes = lock(&self.by_handle);
        lanes.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            if lanes.len() == lanes.capacity() {
                lanes.retain(|_, lane| lane.strong_count() > 0);
                let live = lanes.len();
                lanes.reserve(live);
            }
            let lane = Lane::new(self.all.add(), ptr::from_ref(self) as usize);
            lanes.insert(key, Arc::downgrade(&lane));
            lane
        })
    }
}

struct DestroyOnDrop(&'static Context, usize);

impl Drop for DestroyOnDrop {
    fn drop(&mut self) {
        let handle = self.1;
        // SAFETY: this was the stream's one owner. The driver lets its queued work finish.
        self.0.release_later(move || _ = unsafe { sys::cuStreamDestroy_v2(handle as _) });
    }
}

impl CudaStream {
    fn new(context: &'static Context, handle: usize, owner: Option<Owner>) -> CudaStream {
        CudaStream { context, handle, lane: context.lanes.of(handle), _owner: owner }
    }

    pub(super) fn legacy(context: &'static Context) -> CudaStream {
        CudaStream::new(context, 0, None)
    }

    /// A stream that does not synchronise with the legacy default stream.
    pub fn create(context: &'static Context) -> Result<CudaStream> {
        let _entered = context.enter_relaxed()?;
        let mut handle = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { cu!(cuStreamCreate(&mut handle, flags))? };
        let owner = Box::new(DestroyOnDrop(context, handle as usize));
        Ok(CudaStream::new(context, handle as usize, Some(owner)))
    }

    /// # Safety
    /// As for [`crate::Stream::from_cuda`].
    pub(crate) unsafe fn wrap(
        handle: usize,
        hint: Option<&'static Context>,
        owner: Option<Owner>,
    ) -> Result<CudaStream> {
        driver::gpus()?;
        if handle <= PER_THREAD {
            let context = hint.map_or_else(|| Context::open(driver::current_index()?), Ok)?;
            return Ok(CudaStream::new(context, if handle == LEGACY { 0 } else { handle }, owner));
        }
        let not_a_stream =
            || format!("{handle:#x} is not a CUDA stream; pass a live stream or its handle");
        if let Some(context) = hint
            && lock(&context.lanes.by_handle).get(&handle).is_some_and(|it| it.strong_count() > 0)
        {
            return Ok(CudaStream::new(context, handle, owner));
        }
        // The driver follows a handle without checking it.
        require!(is_mapped(handle), Value, "{}", not_a_stream());
        let mut found = ptr::null_mut();
        // SAFETY: the caller vouches for the handle, and the pointer is to a local.
        unsafe { cu!(cuStreamGetCtx(handle as sys::CUstream, &mut found)) }
            .with_context(|| crate::Fault { kind: Kind::Value, message: not_a_stream() })?;
        let context = Context::open(Entered::new(found).and_then(|_in| driver::current_index())?)?;
        require!(
            context.handle() == found,
            Value,
            "the stream {handle:#x} is not in the primary context of cuda:{}; create it there",
            context.index()
        );
        Ok(CudaStream::new(context, handle, owner))
    }

    pub fn context(&self) -> &'static Context {
        self.context
    }

    pub fn handle(&self) -> sys::CUstream {
        self.handle as sys::CUstream
    }

    /// Opens the stream for queuing work from this thread.
    pub fn enqueue(&self) -> Result<Enqueue<'_>> {
        Enqueue::new(self)
    }
}

pub(super) fn is_mapped(address: usize) -> bool {
    // SAFETY: mincore touches no memory in the range, and writes one byte for one page.
    unsafe {
        let page = address & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
        address.is_multiple_of(8) && libc::mincore(page as *mut _, 1, &mut 0) == 0
    }
}

impl StreamBackend for CudaStream {
    fn transfer(&self, transfer: &Transfer, on_failure: &dyn Fn() -> OnFailure) -> Result<()> {
        self.enqueue()?.transfer(transfer, on_failure)
    }

    fn wait(&self, deadline: Deadline) -> Result<bool> {
        let work = self.enqueue()?;
        require!(
            !work.is_captured(),
            Value,
            "cannot wait for a stream that is being captured; end the capture first"
        );
        let event = self.context.completions.spare_event(self.context)?;
        work.record(&event)?;
        drop(work);
        let reached = event.wait(deadline)?;
        self.context.completions.recycle(event);
        // This wait is a few microseconds at most, and must not make a finished stream look busy.
        Ok(reached && self.context.catch_up(Deadline::after(Duration::from_secs(1)))?)
    }

    fn wait_for_lane(&self, deadline: Deadline) -> Result<bool> {
        Ok(self.lane.queue().wait(deadline)? && self.context.bell()?.wait_for_replays(deadline)?)
    }

    fn call(&self, call: Call) -> Result<Queued> {
        bell::queue(&mut self.enqueue()?, call)
    }

    fn lane(&self) -> &Arc<Lane> {
        &self.lane
    }
}
