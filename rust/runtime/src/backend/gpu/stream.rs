//! A GPU's streams, hostline's own and other libraries'.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::{Context as _, Result};

use super::driver::StreamHandle;
use super::{Context, Enqueue, system};
use crate::backend::StreamBackend;
use crate::failure::Divert;
use crate::threads::lock;
use crate::threads::streams::{StreamSet, StreamState};
use crate::{Backed, Deadline, Fault, Kind, Owner, Transfer, require};

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// A shared handle to a stream of a GPU. Any thread may use it.
#[derive(Clone)]
pub struct GpuStream(Arc<Shared>);

struct Shared {
    context: &'static Context,
    handle: StreamHandle,
    /// The state of the stream that this one [works for](GpuStream::on_behalf_of). Usually that is
    /// this stream's own.
    state: Arc<StreamState>,
    own_state: Arc<StreamState>,
    /// Keeps the stream alive, where that can be done.
    owner: Option<Owner>,
}

/// The streams of one GPU that hostline knows of.
pub(super) struct Streams {
    pub set: Arc<StreamSet>,
    default: OnceLock<GpuStream>,
    /// The state of each handle, so that all wrappers of one handle share it.
    states: Mutex<HashMap<usize, Weak<StreamState>>>,
    /// The streams of [`GpuStream::lasting`], each with the wrapper that was last given out for it.
    /// A stream is idle once that wrapper is gone.
    lasting: Mutex<Vec<(GpuStream, Weak<Shared>)>>,
}

impl Streams {
    pub fn new() -> Streams {
        let (default, states, lasting) = Default::default();
        Streams { set: StreamSet::new(), default, states, lasting }
    }

    fn state_of(&self, handle: usize) -> Arc<StreamState> {
        // SAFETY: pthread_self has no preconditions.
        let thread = unsafe { libc::pthread_self() } as usize;
        let key = if handle == PER_THREAD { thread } else { handle };
        let mut states = lock(&self.states);
        states.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            if states.len() == states.capacity() {
                states.retain(|_, state| state.strong_count() > 0);
                let live = states.len();
                states.reserve(live);
            }
            let state = self.set.add();
            states.insert(key, Arc::downgrade(&state));
            state
        })
    }
}

impl Context {
    /// The legacy default stream.
    pub fn default_stream(&'static self) -> GpuStream {
        // SAFETY: the default stream always exists.
        let make = || GpuStream::new(self, unsafe { StreamHandle::new(0) }, None);
        self.streams.default.get_or_init(make).clone()
    }

    /// Refuses a default stream while the thread is in another context of this GPU. The handle then
    /// means that context's stream, and work on the primary context's would not be in its order.
    fn check_default_stream(&self) -> Result<()> {
        require!(
            !system::driver()?.is_other_context_current(self.index())?,
            Value,
            "the default stream of cuda:{} cannot be used while a green context, or any other that \
             is not the primary context, is current; leave that context, or pass a stream of the \
             primary context as stream=",
            self.index()
        );
        Ok(())
    }
}

struct DestroyOnDrop(&'static Context, usize);

impl Drop for DestroyOnDrop {
    fn drop(&mut self) {
        // SAFETY: this was the stream's one owner, so it is alive until this destroys it.
        let handle = unsafe { StreamHandle::new(self.1) };
        self.0.release(move |driver| driver.destroy_stream(handle));
    }
}

impl GpuStream {
    fn new(context: &'static Context, handle: StreamHandle, owner: Option<Owner>) -> GpuStream {
        let state = context.streams.state_of(handle.get());
        let own_state = state.clone();
        GpuStream(Arc::new(Shared { context, handle, state, own_state, owner }))
    }

    /// Creates a stream that does not synchronise with the legacy default stream.
    pub fn create(context: &'static Context) -> Result<GpuStream> {
        let _entered = context.enter_relaxed()?;
        let handle = context.driver().create_stream(false)?;
        // The handle may be that of a destroyed stream, whose failures are not this one's.
        lock(&context.streams.states).remove(&handle.get());
        let owner = Box::new(DestroyOnDrop(context, handle.get()));
        Ok(GpuStream::new(context, handle, Some(owner)))
    }

    /// Returns a stream that is never destroyed, for other libraries that remember the streams they
    /// have seen. Once the result is dropped, the stream is given out again.
    pub(crate) fn lasting(context: &'static Context) -> Result<GpuStream> {
        let all = &context.streams.lasting;
        let idle = lock(all).extract_if(.., |(_, given)| given.strong_count() == 0).next();
        let stream = idle.map_or_else(|| GpuStream::create(context), |(stream, _)| Ok(stream))?;
        let given = stream.on_behalf_of(&stream);
        lock(all).push((stream, Arc::downgrade(&given.0)));
        Ok(given)
    }

    /// # Safety
    /// As for [`crate::Stream::from_handle`].
    pub(crate) unsafe fn wrap(
        handle: usize,
        hint: Option<&'static Context>,
        owner: Option<Owner>,
    ) -> Result<GpuStream> {
        let driver = system::driver()?;
        // SAFETY: the caller vouches for the handle.
        let raw = unsafe { StreamHandle::new(if handle == LEGACY { 0 } else { handle }) };
        let is_known = |context: &&Context| {
            lock(&context.streams.states).get(&handle).is_some_and(|it| it.strong_count() > 0)
        };
        let context = match hint.filter(|context| handle <= PER_THREAD || is_known(context)) {
            Some(context) => context,
            None if handle <= PER_THREAD => Context::open(system::current_index()?)?,
            None => {
                let message = || {
                    format!("{handle:#x} is not a CUDA stream; pass a live stream or its handle")
                };
                // The driver follows a handle without checking it.
                require!(is_mapped(handle), Value, "{}", message());
                let found = driver.gpu_of_stream(&raw);
                let (gpu, is_primary) =
                    found.with_context(|| Fault { kind: Kind::Value, message: message() })?;
                require!(
                    is_primary,
                    Value,
                    "the stream {handle:#x} belongs to a green context, or to another that is not \
                     the primary context of cuda:{gpu}; create it in the primary context"
                );
                Context::open(gpu)?
            }
        };
        if handle <= PER_THREAD {
            context.check_default_stream()?;
        }
        Ok(GpuStream::new(context, raw, owner))
    }

    pub fn context(&self) -> &'static Context {
        self.0.context
    }

    /// Whether hostline did not create the stream, and so cannot tell when it is destroyed.
    pub(crate) fn is_foreign(&self) -> bool {
        !self.owner().is_some_and(|owner| owner.is::<DestroyOnDrop>())
    }

    /// Whether there is another handle, such as queued work has, to this wrapper and its owner.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn owner(&self) -> Option<&Owner> {
        self.0.owner.as_ref()
    }

    pub fn handle(&self) -> usize {
        self.0.handle.get()
    }

    pub(super) fn raw(&self) -> &StreamHandle {
        &self.0.handle
    }

    pub(crate) fn state(&self) -> &Arc<StreamState> {
        &self.0.state
    }

    /// The state of this very handle, whose timeline has the work in the GPU's own order.
    pub(crate) fn own_state(&self) -> &Arc<StreamState> {
        &self.0.own_state
    }

    /// Returns a wrapper of this stream whose functions take turns with those of `other`, and whose
    /// failures count as `other`'s.
    pub(crate) fn on_behalf_of(&self, other: &GpuStream) -> GpuStream {
        // SAFETY: the owner keeps this wrapper, and so whatever keeps its stream.
        let (handle, owner) = (unsafe { StreamHandle::new(self.handle()) }, Box::new(self.clone()));
        let (context, state) = (self.context(), other.state().clone());
        let own_state = self.own_state().clone();
        GpuStream(Arc::new(Shared { context, handle, state, own_state, owner: Some(owner) }))
    }

    /// Opens the stream for queuing work from this thread.
    pub fn enqueue(&self) -> Result<Enqueue<'_>> {
        if self.handle() <= PER_THREAD {
            self.context().check_default_stream()?;
        }
        Enqueue::new(self)
    }
}

/// Whether an address could be a handle of the driver: it is aligned, and lies in mapped memory.
pub(super) fn is_mapped(address: usize) -> bool {
    let page = address & !(rustix::param::page_size() - 1);
    // SAFETY: mincore touches no memory in the range, and writes one byte for one page.
    address.is_multiple_of(8) && unsafe { libc::mincore(page as *mut _, 1, &mut 0) } == 0
}

impl StreamBackend for GpuStream {
    fn state(&self) -> &Arc<StreamState> {
        &self.0.state
    }

    fn transfer(&self, transfer: &Backed<Transfer>, divert: Option<&Divert>) -> Result<()> {
        self.enqueue()?.transfer(transfer, divert)
    }

    fn wait(&self, deadline: Deadline) -> Result<bool> {
        let (work, context) = (self.enqueue()?, self.context());
        require!(
            !work.is_captured(),
            Value,
            "cannot wait for a stream that is being captured; end the capture first"
        );
        let (earlier, event) = (self.own_state().on_gpu.latest(), context.spare_event()?);
        work.record(&event)?;
        drop(work);
        let reached = event.wait(deadline)?;
        context.recycle(event);
        // Another thread may still be finishing the earlier marks.
        Ok(reached && context.catch_up(deadline)? && earlier.wait(deadline)?)
    }
}
