//! The order of a queue: steps start one at a time, and exactly one runner exists while any is
//! left. It starts no thread itself, so the model checker can drive it.

use std::collections::VecDeque;

use crate::threads::sync::{AtomicU64, Mutex, Ordering, lock};

pub struct Fifo<Step> {
    state: Mutex<State<Step>>,
    queued: AtomicU64,
    finished: AtomicU64,
}

struct State<Step> {
    waiting: VecDeque<Step>,
    has_runner: bool,
}

impl<Step> Fifo<Step> {
    pub fn new() -> Self {
        let state = Mutex::new(State { waiting: VecDeque::new(), has_runner: false });
        Fifo { state, queued: AtomicU64::new(0), finished: AtomicU64::new(0) }
    }

    /// Returns true if the caller must provide the runner.
    #[must_use]
    pub fn push(&self, step: Step) -> bool {
        let mut state = lock(&self.state);
        state.waiting.push_back(step);
        self.queued.store(self.queued.load(Ordering::Relaxed) + 1, Ordering::Release);
        !std::mem::replace(&mut state.has_runner, true)
    }

    /// For the runner, once the last step has finished. `None` ends its role.
    pub fn next(&self) -> Option<Step> {
        let mut state = lock(&self.state);
        let step = state.waiting.pop_front();
        state.has_runner = step.is_some();
        if step.is_none() {
            state.waiting.shrink_to(1024);
        }
        step
    }

    /// Publishes the current step's writes. Whoever calls it is the runner from then on.
    pub fn finish(&self) {
        self.finished.fetch_add(1, Ordering::Release);
    }

    pub fn queued(&self) -> u64 {
        self.queued.load(Ordering::Acquire)
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }
}
