//! Buffers whose memory comes and goes with queued work.
//!
//! `queue_alloca` returns such a *deferred* buffer before it has memory. It is a shell with no
//! address. Work takes the real buffer out of the shell and keeps that alive, so `queue_dealloca`
//! can run at any time and leaves no dangling pointer.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Mutex;

use anyhow::Result;

use super::{Buffer, Loan, Request, View};
use crate::threads::lock;
use crate::{Device, Kind, fail, require};

/// An array, or work on arrays, in which each deferred buffer has been replaced by its memory. Back
/// ends take nothing else, so they never see a buffer with no address.
pub struct Backed<'a, T: Clone>(Cow<'a, T>);

/// An array, or work on arrays, which can be made [`Backed`].
pub trait HasViews: Clone {
    fn views(&self) -> impl Iterator<Item = &View>;

    #[inline]
    fn all_views(&self, test: impl Fn(&View) -> bool) -> bool {
        self.views().all(test)
    }

    /// Returns a copy in which each of [`HasViews::views`] is replaced by what `map` gives for it.
    fn map_views(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Self>;
}

impl<'a, T: HasViews> Backed<'a, T> {
    /// Replaces the deferred buffers in `value`. One that has no memory yet is given some now. It
    /// fails if one has been released.
    #[inline]
    pub(crate) fn new(value: Cow<'a, T>) -> Result<Self> {
        if value.all_views(|view| !view.buffer().is_deferred()) {
            return Ok(Backed(value));
        }
        let mut resolve = |view: &View| Ok(view.over(view.buffer().resolve()?).into_owned());
        Ok(Backed(Cow::Owned(value.map_views(&mut resolve)?)))
    }

    pub fn into_owned(self) -> T {
        self.0.into_owned()
    }
}

impl<T: Clone> Deref for Backed<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl HasViews for View {
    fn views(&self) -> impl Iterator<Item = &View> {
        std::iter::once(self)
    }

    fn map_views(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<View> {
        map(self)
    }
}

/// The owner of a deferred buffer, which holds its memory while it has some.
pub(super) struct Shell {
    request: Request,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    memory: Option<Buffer>,
    committed: bool,
    release_claimed: bool,
    released: bool,
}

impl State {
    fn check_not_released(&self, kind: Kind) -> Result<()> {
        let message = "the buffer has been released by queue_dealloca; make queue_dealloca wait \
             for the work that uses the buffer";
        if self.released { Err(kind.error(message)) } else { Ok(()) }
    }
}

impl Buffer {
    /// Makes a buffer for the device's own memory, without allocating that memory yet.
    pub fn deferred(device: &Device, nbytes: usize) -> Result<Buffer> {
        let request = Request::new(device, nbytes, false)?;
        let shell = Box::new(Shell { request, state: Mutex::default() });
        // SAFETY: a shell gives out no address.
        Ok(unsafe { Buffer::granted(0, nbytes, device.clone(), &request, Loan::default(), shell) })
    }

    /// Gives a deferred buffer its memory, and lets it be mapped. It can wait for a GPU.
    pub fn commit(&self) -> Result<()> {
        if let Some(shell) = self.shell() {
            self.resolve()?;
            lock(&shell.state).committed = true;
        }
        Ok(())
    }

    /// Notes that the release of a deferred buffer is being queued. It fails the second time.
    pub fn claim_release(&self) -> Result<()> {
        let Some(shell) = self.shell() else {
            fail!(Value, "the buffer does not come from queue_alloca; drop it to free it");
        };
        require!(
            !std::mem::replace(&mut lock(&shell.state).release_claimed, true),
            Value,
            "the buffer's deallocation has been queued already; deallocate it once"
        );
        Ok(())
    }

    /// Drops a deferred buffer's memory. Work in flight and mappings keep that memory until they
    /// end. It never blocks.
    pub fn release(&self) {
        if let Some(shell) = self.shell() {
            let mut state = lock(&shell.state);
            state.released = true;
            let _memory = state.memory.take();
            drop(state);
        }
    }

    pub(super) fn check_not_released(&self) -> Result<()> {
        self.shell().map_or(Ok(()), |shell| lock(&shell.state).check_not_released(Kind::Value))
    }

    /// Returns a deferred buffer's memory, and allocates it if need be. Any other buffer gives
    /// `None`.
    fn resolve(&self) -> Result<Option<Buffer>> {
        let Some(shell) = self.shell() else { return Ok(None) };
        let mut fresh = None;
        loop {
            let mut state = lock(&shell.state);
            state.check_not_released(Kind::Value)?;
            if let Some(memory) = state.memory.clone().or(fresh) {
                return Ok(Some(state.memory.insert(memory).clone()));
            }
            drop(state);
            let device = self.device();
            fresh = Some(device.heap().allocate(device.supplier(), &shell.request, device)?);
        }
    }

    /// Returns a deferred buffer's memory. It fails before the commit and after the release. Any
    /// other buffer gives `None`.
    pub fn resolve_committed(&self) -> Result<Option<Buffer>> {
        let Some(shell) = self.shell() else { return Ok(None) };
        let state = lock(&shell.state);
        state.check_not_released(Kind::Buffer)?;
        require!(
            state.committed,
            Buffer,
            "the buffer's queue_alloca has not run yet; wait for its signal first"
        );
        Ok(state.memory.clone())
    }
}
