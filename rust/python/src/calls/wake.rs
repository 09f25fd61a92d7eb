//! Telling Python that something it awaits is ready.

use std::sync::Arc;

use anyhow::Result;
use hostline_runtime::threads::process::PerProcess;
use hostline_runtime::threads::queue::Queue;
use hostline_runtime::threads::{done_callbacks, pool};

use crate::{Held, Object, with_gil};

/// What a Python callback is for. Those of one kind run in turn, so that however many are due, one
/// worker waits for the GIL.
pub enum Wakers {
    /// It ends an event loop's wait, and must not block.
    Prompt,
    /// It runs the user's done callbacks, which may take their time.
    Users,
}

pub static PROMPT: Wakers = Wakers::Prompt;
pub static USERS: Wakers = Wakers::Users;

impl Wakers {
    /// A closure that has `callback()` called soon, and never blocks. What that raises is lost.
    pub fn waker(&self, callback: &Object) -> Result<Box<dyn FnOnce() + Send>> {
        static PROMPTS: PerProcess<Arc<Queue>> = PerProcess::new();
        let callback = Held::new(callback.clone());
        let call = move || _ = with_gil(|gil| drop(callback.into_inner(gil).call(&[])));
        Ok(match self {
            Wakers::Prompt => {
                pool::ensure_worker()?;
                Box::new(|| PROMPTS.get_or(Queue::new).push(|_turn| call()))
            }
            Wakers::Users => Box::new(done_callbacks::prepare(call)?),
        })
    }
}
