//! Telling Python that something it awaits is ready.

use std::sync::Arc;

use anyhow::Result;
use hostline_runtime::threads::pool;
use hostline_runtime::threads::process::PerProcess;
use hostline_runtime::threads::queue::Queue;

use crate::{Held, Object, with_gil};

/// Callbacks that run in turn, so that however many are due, one worker waits for the GIL.
pub struct Wakers(PerProcess<Arc<Queue>>);

/// They end waits, and must not block.
pub static PROMPT: Wakers = Wakers(PerProcess::new());
/// They run the user's code, which may take its time.
pub static USERS: Wakers = Wakers(PerProcess::new());

impl Wakers {
    /// A closure that has `callback()` called soon, and never blocks. What that raises is lost.
    pub fn waker(&'static self, callback: &Object) -> Result<impl FnOnce() + Send + Sync + use<>> {
        pool::ensure_worker()?;
        let callback = Held::new(callback.clone());
        Ok(move || {
            let call = move |_hold| _ = with_gil(|gil| drop(callback.into_inner(gil).call(&[])));
            self.0.get_or(Queue::new).push(call);
        })
    }
}
