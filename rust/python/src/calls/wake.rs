//! Telling Python that something it awaits is ready.

use std::sync::Arc;

use hostline_runtime::threads::process::PerProcess;
use hostline_runtime::threads::queue::Queue;

use crate::{Held, Object, with_gil};

/// A closure that has `callback()` called soon, and never blocks. Callbacks share one queue, so
/// however many are due, one worker waits for the GIL. They must not block or raise.
pub fn waker(callback: &Object) -> impl FnOnce() + Send + Sync + 'static {
    static DUE: PerProcess<Arc<Queue>> = PerProcess::new();
    let callback = Held::new(callback.clone());
    move || {
        let call = move |_hold| _ = with_gil(|gil| drop(callback.into_inner(gil).call(&[])));
        DUE.get_or(Queue::new).push(call);
    }
}
