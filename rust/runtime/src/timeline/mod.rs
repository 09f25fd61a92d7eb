//! Semaphores and fences, and how a signal or a failure reaches those who wait for it.
//!
//! Whatever waits is kept in the semaphore, so waiting costs no thread. A signal that has been
//! issued to a GPU is a *promise*: other GPU work can wait for its CUDA event before the host has
//! seen it.

mod countdown;
mod events;
mod failure;
mod fence;
mod propagation;
mod semaphore;
mod shared;
mod synchronize;

pub(crate) use counter::Until;
pub(crate) use events::SignalEvent;
pub(crate) use failure::SemaphoreFailure;
pub use fence::Fence;
pub(crate) use fence::{SemaphoreValue, SemaphoreValues, points};
pub(crate) use propagation::{Dependent, Outcome, Propagation};
pub(crate) use semaphore::WeakSemaphore;
pub use semaphore::{Semaphore, Subscription};

use crate::threads::counter;
