//! The stream of the command buffer's launch that this thread is in. Work that names no stream goes
//! there, and what is queued there fails as the buffer's own commands do.

use std::cell::RefCell;

use anyhow::Result;

use super::Stream;
use crate::Device;
use crate::failure::Divert;

type Launching = Option<(Stream, Option<Divert>)>;

thread_local!(static CURRENT: RefCell<Launching> = const { RefCell::new(None) });

impl Device {
    /// The stream of the launch that this thread is in, or else the default stream.
    pub fn current_stream(&self) -> Stream {
        let of_launch = CURRENT.with_borrow(|it| it.as_ref().map(|(stream, _)| stream.clone()));
        of_launch.filter(|it| it.device().same_hardware(self)).unwrap_or_else(|| self.stream())
    }
}

impl Stream {
    pub(crate) fn launching<T>(&self, divert: Option<&Divert>, launch: impl FnOnce() -> T) -> T {
        struct Restore(Launching);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.replace(self.0.take());
            }
        }
        let _outer = Restore(CURRENT.replace(Some((self.clone(), divert.cloned()))));
        launch()
    }

    pub(super) fn is_launching(&self) -> bool {
        CURRENT.with_borrow(|it| it.as_ref().is_some_and(|(stream, _)| stream.id() == self.id()))
    }

    /// Where the failures of what is queued now go first.
    pub(crate) fn divert(&self) -> Option<Divert> {
        self.is_launching().then(|| CURRENT.with_borrow(|it| it.as_ref()?.1.clone()))?
    }

    /// As [`Device::check_may_wait`]. A launch's own stream does not wait for that launch.
    pub(crate) fn check_may_wait(&self, operation: &str) -> Result<()> {
        self.device.check_may_wait(operation).or_else(|error| match self.is_launching() {
            true => Ok(()),
            false => Err(error),
        })
    }
}
