//! The race between a function's answer and its timeout, and the meeting of the winner with the
//! stream that waits. It depends on nothing else, so the model checker can drive it.

use crate::threads::sync::{Mutex, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Queued,
    AwaitingGil,
    Running,
    /// Someone has won, and is writing the outputs.
    Claimed,
    Settled {
        succeeded: bool,
    },
}

pub struct Race<Waiter>(Mutex<(Stage, Option<Waiter>)>);

impl<Waiter> Race<Waiter> {
    pub fn new() -> Self {
        Race(Mutex::new((Stage::Queued, None)))
    }

    pub fn is_open(&self) -> bool {
        is_open(lock(&self.0).0)
    }

    pub fn is_settled(&self) -> bool {
        matches!(lock(&self.0).0, Stage::Settled { .. })
    }

    pub fn has_waiter(&self) -> bool {
        lock(&self.0).1.is_some()
    }

    /// Moves on and returns the stage before, unless the race is over.
    pub fn advance(&self, stage: Stage) -> Option<Stage> {
        let mut state = lock(&self.0);
        is_open(state.0).then(|| std::mem::replace(&mut state.0, stage))
    }

    /// Exactly one caller wins. It alone may write the outputs, and it must then settle.
    pub fn claim(&self) -> Option<Stage> {
        self.advance(Stage::Claimed)
    }

    /// Returns the waiter, if it has come, for the caller to release.
    pub fn settle(&self, succeeded: bool) -> Option<Waiter> {
        let mut state = lock(&self.0);
        state.0 = Stage::Settled { succeeded };
        state.1.take()
    }

    /// Returns the waiter, with the verdict, if the race is already settled.
    pub fn attach(&self, waiter: Waiter) -> Option<(Waiter, bool)> {
        let mut state = lock(&self.0);
        if let Stage::Settled { succeeded } = state.0 {
            return Some((waiter, succeeded));
        }
        state.1 = Some(waiter);
        None
    }

    /// Takes back a waiter that need not wait for the verdict after all.
    pub fn detach(&self) -> Option<Waiter> {
        lock(&self.0).1.take()
    }
}

fn is_open(stage: Stage) -> bool {
    matches!(stage, Stage::Queued | Stage::AwaitingGil | Stage::Running)
}
