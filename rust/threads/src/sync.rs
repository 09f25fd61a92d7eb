//! The primitives of the model-checked modules. The model checker puts its own in their place.

pub use std::sync::atomic::{AtomicU64, Ordering, fence};
pub use std::sync::{Condvar, Mutex, MutexGuard};

/// Locks a mutex whose data stays valid if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
