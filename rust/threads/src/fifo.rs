//! The order of a queue: steps start one at a time, and exactly one runner exists while any is
//! left. It starts no thread itself, so the model checker can drive it.

use std::collections::VecDeque;

use crate::sync::{Mutex, lock};

/// An idle queue keeps room for this many steps, and frees the rest.
const KEPT_CAPACITY: usize = 1024;

pub struct Fifo<Step>(Mutex<State<Step>>);

struct State<Step> {
    waiting: VecDeque<Step>,
    has_runner: bool,
}

impl<Step> Fifo<Step> {
    pub fn new() -> Self {
        Fifo(Mutex::new(State { waiting: VecDeque::new(), has_runner: false }))
    }

    /// Adds the step that `make` returns. `make` runs under the lock, so steps that it numbers are
    /// in order. Returns true if the caller must provide the runner.
    #[must_use]
    pub fn push(&self, make: impl FnOnce() -> Step) -> bool {
        let mut state = lock(&self.0);
        state.waiting.push_back(make());
        !std::mem::replace(&mut state.has_runner, true)
    }

    /// If no step is running or waiting, calls `begin` under the lock, and lets the caller run one
    /// step of its own. The caller must then call [`Fifo::resume`].
    pub fn begin_if_idle<T>(&self, begin: impl FnOnce() -> T) -> Option<T> {
        let mut state = lock(&self.0);
        (!std::mem::replace(&mut state.has_runner, true)).then(begin)
    }

    /// The runner calls this once the last step has finished. `None` ends its role.
    ///
    /// An entry may stand for several steps. `split` runs under the lock, and takes the first step
    /// off such an entry, which then stays at the front.
    pub fn next(&self, split: impl FnOnce(&mut Step) -> Option<Step>) -> Option<Step> {
        let mut state = lock(&self.0);
        let step = state.waiting.front_mut().and_then(split).or_else(|| state.waiting.pop_front());
        state.has_runner = step.is_some();
        if step.is_none() {
            state.waiting.shrink_to(KEPT_CAPACITY);
        }
        step
    }

    /// For a thread that has finished a step which its runner left. Returns true if steps are
    /// waiting, and the caller must provide the runner.
    #[must_use]
    pub fn resume(&self) -> bool {
        let mut state = lock(&self.0);
        state.has_runner = !state.waiting.is_empty();
        state.has_runner
    }
}
