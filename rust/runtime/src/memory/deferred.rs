//! Buffers whose memory comes and goes with queued work.
//!
//! Such a buffer is a shell with no address. Whoever uses it takes the real buffer out and keeps
//! that, so a release can come at any time and leaves nothing dangling.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Mutex;

use anyhow::Result;

use super::{Buffer, Loan, Request, View};
use crate::threads::lock;
use crate::{Device, Kind, fail, require};

/// An array, or work on arrays, with each shell replaced by its memory. Back ends take nothing else.
pub struct Backed<'a, T: Clone>(Cow<'a, T>);

/// What can be [`Backed`].
pub trait HasViews: Clone {
    fn views(&self) -> impl Iterator<Item = &View>;

    #[inline]
    fn all_views(&self, test: impl Fn(&View) -> bool) -> bool {
        self.views().all(test)
    }

    /// The same with another array for each of [`HasViews::views`].
    fn map_views(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Self>;
}

impl<'a, T: HasViews> Backed<'a, T> {
    /// It allocates the memory that work needs before its commit, and fails after a release.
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

pub(super) struct Deferred {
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
        let message = "the buffer has been released by queue_dealloca; make the deallocation wait \
                       for this use";
        if self.released { Err(kind.error(message)) } else { Ok(()) }
    }
}

impl Buffer {
    /// A buffer of the device's own memory that has none yet.
    pub fn deferred(device: &Device, nbytes: usize) -> Result<Buffer> {
        let request = Request::new(device, nbytes, false)?;
        let shell = Box::new(Deferred { request, state: Mutex::default() });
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

    /// Reserves the one release that a deferred buffer has.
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

    /// Undoes [`Buffer::claim_release`].
    pub fn unclaim_release(&self) {
        if let Some(shell) = self.shell() {
            lock(&shell.state).release_claimed = false;
        }
    }

    /// Lets go of a deferred buffer's memory, which work in flight and mappings keep until they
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

    /// A deferred buffer's memory, allocated now if work needs it before its commit.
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

    /// A deferred buffer's memory, between its commit and its release.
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
