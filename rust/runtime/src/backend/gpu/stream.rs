//! A GPU's streams, hostline's own and other libraries'.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::{Context as _, Result};

use super::driver::StreamHandle;
use super::{Context, Enqueue, system};
use crate::backend::StreamBackend;
use crate::failure::Divert;
use crate::threads::streams::{StreamSet, StreamState};
use crate::threads::{lock, push_weak};
use crate::{Backed, Deadline, Fault, Kind, Owner, Transfer, require};

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
/// How many of the streams that memory was lent on are kept alive. torch has 32 of each priority.
const MAX_BORROWERS: usize = 128;

/// A shared handle.
#[derive(Clone)]
pub struct GpuStream(Arc<Shared>);

struct Shared {
    context: &'static Context,
    handle: StreamHandle,
    state: Arc<StreamState>,
    owner: Option<Owner>,
}

/// The streams of one GPU that hostline knows of.
pub(super) struct Streams {
    pub set: Arc<StreamSet>,
    default: OnceLock<GpuStream>,
    /// So that all wrappers of one handle share a state.
    states: Mutex<HashMap<usize, Weak<StreamState>>>,
    /// The wrappers that keep their streams alive.
    owned: Mutex<Vec<Weak<Shared>>>,
    borrowers: Mutex<VecDeque<GpuStream>>,
    /// Each with the wrapper through which it was last given out.
    lasting: Mutex<Vec<(GpuStream, Weak<Shared>)>>,
}

impl Streams {
    pub fn new() -> Streams {
        let (default, states, owned, borrowers, lasting) = Default::default();
        Streams { set: StreamSet::new(), default, states, owned, borrowers, lasting }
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

    /// The streams that are sure to be alive, each once.
    pub(super) fn live_streams(&'static self) -> Vec<GpuStream> {
        let owned: Vec<_> = lock(&self.streams.owned).iter().filter_map(Weak::upgrade).collect();
        let mut live: Vec<_> = owned.into_iter().map(GpuStream).collect();
        live.push(self.default_stream());
        live.sort_by_key(GpuStream::handle);
        live.dedup_by_key(|stream| stream.handle());
        live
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
        let shared = Arc::new(Shared { context, handle, state, owner });
        if shared.owner.is_some() && shared.handle.get() > PER_THREAD {
            push_weak(&mut lock(&context.streams.owned), Arc::downgrade(&shared));
        }
        GpuStream(shared)
    }

    /// A stream that does not synchronise with the legacy default stream.
    pub fn create(context: &'static Context) -> Result<GpuStream> {
        let _entered = context.enter_relaxed()?;
        let handle = context.driver().create_stream(false)?;
        // The handle may be that of a destroyed stream, whose failures are not this one's.
        lock(&context.streams.states).remove(&handle.get());
        let owner = Box::new(DestroyOnDrop(context, handle.get()));
        Ok(GpuStream::new(context, handle, Some(owner)))
    }

    /// As [`GpuStream::create`], but it is never destroyed, and is given out again once let go.
    pub(crate) fn lasting(context: &'static Context) -> Result<GpuStream> {
        let all = &context.streams.lasting;
        let idle = lock(all).extract_if(.., |(_, given)| given.strong_count() == 0).next();
        let stream = idle.map_or_else(|| GpuStream::create(context), |(stream, _)| Ok(stream))?;
        // Whoever goes through all live streams holds this one for a moment, but not its wrapper.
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
                    "the stream {handle:#x} is not in the primary context of cuda:{gpu}; create it \
                     there"
                );
                Context::open(gpu)?
            }
        };
        Ok(GpuStream::new(context, raw, owner))
    }

    pub fn context(&self) -> &'static Context {
        self.0.context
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

    /// This stream, whose work then takes its turns with `other`'s, and fails as that one's.
    pub(crate) fn on_behalf_of(&self, other: &GpuStream) -> GpuStream {
        // SAFETY: the owner keeps this wrapper, and so whatever keeps its stream.
        let (handle, owner) = (unsafe { StreamHandle::new(self.handle()) }, Box::new(self.clone()));
        let (context, state) = (self.context(), other.state().clone());
        GpuStream(Arc::new(Shared { context, handle, state, owner: Some(owner) }))
    }

    /// Opens the stream for queuing work from this thread.
    pub fn enqueue(&self) -> Result<Enqueue<'_>> {
        Enqueue::new(self)
    }

    /// Notes that another library may use hostline's memory on this stream, so that memory which it
    /// lets go of outlasts the stream's work. A wrapper with no owner cannot be kept for that.
    pub fn note_borrower(&self) {
        let mut borrowers = lock(&self.context().streams.borrowers);
        if self.0.owner.is_some() && borrowers.iter().all(|it| it.handle() != self.handle()) {
            borrowers.push_front(self.clone());
            borrowers.truncate(MAX_BORROWERS);
        }
    }
}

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
        let event = context.completions.spare_event(context)?;
        work.record(&event)?;
        drop(work);
        let reached = event.wait(deadline)?;
        context.completions.recycle(event);
        Ok(reached && context.catch_up(deadline)?)
    }
}
