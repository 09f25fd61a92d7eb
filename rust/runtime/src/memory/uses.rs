//! Which streams still have work on a buffer, so that an export can be ordered after them.

use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use crate::threads::lock;

/// The point in a GPU's stream after which it is done with a buffer. It goes once it is reached.
pub(crate) trait Use: Send + Sync {
    /// The handle of an event, which lives as long as `self`.
    fn event(&self) -> usize;
}

/// With its stream's id.
type LastUse = (u64, Weak<dyn Use>);

#[derive(Default)]
pub(crate) struct Uses(Mutex<SmallVec<[LastUse; 1]>>);

impl Uses {
    pub fn note(&self, stream: u64, last: Weak<dyn Use>) {
        let mut uses = lock(&self.0);
        uses.retain(|(other, last)| *other != stream && last.strong_count() > 0);
        uses.push((stream, last));
    }

    /// Those of every stream but one.
    pub fn elsewhere(&self, stream: u64) -> Vec<Arc<dyn Use>> {
        lock(&self.0).iter().filter(|it| it.0 != stream).filter_map(|it| it.1.upgrade()).collect()
    }
}
