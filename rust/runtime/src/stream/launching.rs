//! Remembers, for each thread, the stream of the command buffer's launch that it is running. Work
//! that names no stream goes to that stream, and fails as the buffer's own commands do.

use std::cell::RefCell;

use anyhow::Result;

use super::Stream;
use crate::Device;
use crate::failure::Divert;

type Launching = Option<(Stream, Option<Divert>)>;

thread_local!(static CURRENT: RefCell<Launching> = const { RefCell::new(None) });

/// A thread that is ending has lost the variable, and may still queue work from a destructor.
fn read<T>(read: impl FnOnce(&(Stream, Option<Divert>)) -> Option<T>) -> Option<T> {
    CURRENT.try_with(|it| read(it.borrow().as_ref()?)).ok()?
}

fn replace(launching: Launching) -> Launching {
    CURRENT.try_with(|it| it.replace(launching)).ok()?
}

impl Device {
    /// The stream of the launch that this thread is in, or else the default stream.
    pub fn current_stream(&self) -> Stream {
        read(|(stream, _)| stream.device().same_hardware(self).then(|| stream.clone()))
            .unwrap_or_else(|| self.stream())
    }
}

impl Stream {
    /// Runs `launch` with this as the current stream. The failures of what it queues here are
    /// offered to `divert` first.
    pub(crate) fn launching<T>(&self, divert: Option<&Divert>, launch: impl FnOnce() -> T) -> T {
        struct Restore(Launching);
        impl Drop for Restore {
            fn drop(&mut self) {
                replace(self.0.take());
            }
        }
        let _outer = Restore(replace(Some((self.clone(), divert.cloned()))));
        launch()
    }

    pub(super) fn is_launching(&self) -> bool {
        read(|(stream, _)| Some(stream.id())) == Some(self.id())
    }

    /// Where the failures of what is queued now go first.
    pub(crate) fn divert(&self) -> Option<Divert> {
        read(|(stream, divert)| divert.clone().filter(|_| stream.id() == self.id()))
    }

    /// As [`Device::check_may_wait`], but a launch may wait for the stream that it was given.
    pub(crate) fn check_may_wait(&self, wait: &str) -> Result<()> {
        self.device.check_may_wait(wait).or_else(|error| match self.is_launching() {
            true => Ok(()),
            false => Err(error),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_ending_is_in_no_launch() {
        struct Late;
        impl Drop for Late {
            fn drop(&mut self) {
                assert!(CURRENT.try_with(|_| ()).is_err());
                assert!(!Device::cpu().current_stream().is_launching());
            }
        }
        thread_local!(static LATE: Late = const { Late });
        let body = || LATE.with(|_| Device::cpu().stream().launching(None, || ()));
        std::thread::spawn(body).join().unwrap();
    }
}
