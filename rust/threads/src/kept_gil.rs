//! Lets a worker keep Python's GIL from one step of a queue to the next.
//!
//! Beside a busy Python thread, each wait for the GIL costs a whole switch interval. So a step that
//! runs Python may leave the GIL held, if another step is already waiting. The queue releases it
//! before any step that does not run Python, and before the worker does anything else. This crate
//! does not know Python: the step supplies the function that releases the GIL.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

type Release = fn();

thread_local! {
    /// Whether the step that is running may keep the GIL.
    static IS_ALLOWED: Cell<bool> = const { Cell::new(false) };
    /// Set while the GIL is kept, with whether the step that is running has asked for that.
    static KEPT: Cell<Option<(Release, bool)>> = const { Cell::new(None) };
}

/// Whether the caller may [`keep`] the GIL. Only the first question in a step can get a yes, so a
/// call that is nested in another never does.
pub fn take_permission() -> bool {
    IS_ALLOWED.take()
}

/// Leaves the GIL held after this step. The queue calls `release` on this thread when it must go.
pub fn keep(release: fn()) {
    KEPT.set(Some((release, true)));
}

/// Whether the step that is running began with the GIL, which the step before it had kept.
pub fn is_kept() -> bool {
    KEPT.get().is_some()
}

/// Releases the GIL, if this thread has kept it.
pub(crate) fn release() {
    if let Some((release, _)) = KEPT.take() {
        release();
    }
}

/// Runs one step of a queue. `has_next` says whether another step is waiting behind it.
pub(crate) fn around_step(runs_python: bool, has_next: bool, step: impl FnOnce()) {
    if !runs_python {
        release();
    }
    IS_ALLOWED.set(runs_python && has_next);
    step();
    IS_ALLOWED.set(false);
    match KEPT.get() {
        Some((release, true)) => KEPT.set(Some((release, false))),
        _ => release(),
    }
}

/// Shares a value that can take long to drop. If this is its last owner, a kept GIL is released
/// before the value is dropped. A series of steps holds its source in one.
pub(crate) struct SlowToDrop<T>(Option<Arc<T>>);

impl<T> SlowToDrop<T> {
    pub fn new(value: Arc<T>) -> SlowToDrop<T> {
        SlowToDrop(Some(value))
    }
}

impl<T> Deref for SlowToDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes the value")
    }
}

impl<T> Drop for SlowToDrop<T> {
    fn drop(&mut self) {
        if let Some(_value) = self.0.take().and_then(Arc::into_inner) {
            release();
        }
    }
}
