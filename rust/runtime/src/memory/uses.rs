//! Which streams still have work on a buffer, so that an export can be ordered after them.

use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use crate::threads::lock;

/// An event after which a GPU's stream is done with a buffer. It is dropped once the stream has
/// reached it.
pub(crate) trait Use: Send + Sync {
    /// The handle of an event, which lives as long as `self`.
    fn event(&self) -> usize;
}

/// A stream's id, and its last use of the buffer.
type LastUse = (u64, Weak<dyn Use>);

#[derive(Default)]
pub(crate) struct Uses(Mutex<SmallVec<[LastUse; 1]>>);

impl Uses {
    pub fn note(&self, stream: u64, last: Weak<dyn Use>) {
        let mut uses = lock(&self.0);
        uses.retain(|(other, last)| *other != stream && last.strong_count() > 0);
        uses.push((stream, last));
    }

    /// Returns the unfinished uses on all streams but `stream`.
    pub fn elsewhere(&self, stream: u64) -> Vec<Arc<dyn Use>> {
        lock(&self.0).iter().filter(|it| it.0 != stream).filter_map(|it| it.1.upgrade()).collect()
    }
}
