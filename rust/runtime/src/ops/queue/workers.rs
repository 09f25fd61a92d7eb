//! A bounded number of workers that take a device's ready operations in order.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::operation::Operation;
use crate::threads::{lock, pool};

pub(super) struct Workers {
    size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ready: VecDeque<Box<Operation>>,
    workers: usize,
    /// How many workers are inside an operation. The others are about to look for one.
    busy: usize,
}

/// Marks a worker as busy. An operation drops it before it gives its signals, so that the next link
/// of a chain stays on the same worker.
pub(super) struct Busy<'a>(&'a Workers);

impl Workers {
    pub fn new(size: usize) -> Arc<Workers> {
        Arc::new(Workers { size, state: Mutex::default() })
    }

    /// Has a worker run `op`. Any thread may call it, and it never blocks.
    pub fn push(self: &Arc<Self>, op: Box<Operation>) {
        let mut state = lock(&self.state);
        state.ready.push_back(op);
        if state.busy + state.ready.len() > state.workers && state.workers < self.size {
            state.workers += 1;
            drop(state);
            let workers = self.clone();
            pool::spawn(move || {
                while let Some(op) = workers.next() {
                    op.run(Some(Busy(&workers)));
                }
            });
        }
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.state).workers == 0
    }

    fn next(&self) -> Option<Box<Operation>> {
        let mut state = lock(&self.state);
        let op = state.ready.pop_front();
        if op.is_some() {
            state.busy += 1;
        } else {
            state.workers -= 1;
            state.ready.shrink_to(1024);
        }
        op
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).busy -= 1;
    }
}
