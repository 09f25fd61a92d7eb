//! Catches the failure of queued work for whoever waits for that work.

use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;

use crate::failure::{Divert, Failure};
use crate::threads::lock;

/// Keeps the first failure that it is offered. While it lives, nobody else hears of those failures.
#[derive(Default)]
pub(crate) struct FirstFailure(Arc<Mutex<Option<Failure>>>);

/// The work's handle to a [`FirstFailure`]. The work may outlive its waiter.
pub(crate) struct WeakFirstFailure(Weak<Mutex<Option<Failure>>>);

impl FirstFailure {
    pub fn downgrade(&self) -> WeakFirstFailure {
        WeakFirstFailure(Arc::downgrade(&self.0))
    }

    pub fn divert(&self) -> Divert {
        let first = self.downgrade();
        Arc::new(move |failure| first.offer(failure))
    }

    pub fn take(self) -> Option<Failure> {
        lock(&self.0).take()
    }

    pub fn into_result(self) -> Result<()> {
        self.take().map_or(Ok(()), |failure| Err(failure.to_error()))
    }
}

impl WeakFirstFailure {
    pub fn is_wanted(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Returns false if the waiter has gone, so that the failure must be told elsewhere.
    pub fn offer(&self, failure: &Failure) -> bool {
        let keep =
            |first: &Arc<Mutex<_>>| _ = Option::get_or_insert(&mut lock(first), failure.clone());
        self.0.upgrade().inspect(keep).is_some()
    }
}
