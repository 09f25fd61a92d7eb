//! A first-in, first-out queue of host work that owns no thread while it is idle or held.

use std::cell::Cell;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;

use super::process::PerProcess;
use super::turns::Turns;
use super::wait::{Deadline, Notifier};
use super::{lock, pool};
use crate::require;

/// The most steps that may wait in a stream of the CPU device.
const MAX_BACKLOG: u64 = 1 << 22;

type Step = Box<dyn FnOnce(Hold) + Send>;

pub struct Queue {
    turns: Turns<Step>,
    progress: Notifier,
}

/// Keeps a queue at its current step. Drop it, on any thread, to let the next step start.
pub struct Hold {
    queue: Arc<Queue>,
    turn: u64,
}

thread_local! {
    /// The queue and turn whose step this thread is inside, until it drops that step's hold.
    static INSIDE: Cell<(*const Queue, u64)> = const { Cell::new((ptr::null(), 0)) };
}

impl Queue {
    pub fn new() -> Arc<Queue> {
        Arc::new(Queue { turns: Turns::new(), progress: Notifier::default() })
    }

    /// Runs `step` on a worker after all earlier steps. Any thread may call it. A step that drops
    /// its hold itself must then return promptly, since its thread goes on to the next step.
    pub fn push(self: &Arc<Self>, step: impl FnOnce(Hold) + Send + 'static) {
        if self.turns.push(Box::new(step)) {
            self.clone().start_runner();
        }
    }

    /// Refuses more work when the backlog is at its limit.
    pub fn check_room(&self) -> Result<()> {
        require!(
            self.backlog() < MAX_BACKLOG,
            Memory,
            "the stream's backlog is at its limit of {MAX_BACKLOG} operations; synchronize it first"
        );
        Ok(())
    }

    /// Steps that have not finished.
    pub fn backlog(&self) -> u64 {
        let finished = self.turns.finished();
        self.turns.queued() - finished
    }

    /// Waits for the steps pushed so far. Returns false at the deadline.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.wait_for(self.queued(), deadline)
    }

    /// Steps pushed since the queue was made.
    pub fn queued(&self) -> u64 {
        self.turns.queued()
    }

    pub fn has_finished(&self, steps: u64) -> bool {
        self.turns.finished() >= steps
    }

    pub fn wait_for(&self, steps: u64, deadline: Deadline) -> Result<bool> {
        self.progress.wait(deadline, || self.has_finished(steps))
    }

    fn start_runner(self: Arc<Self>) {
        pool::spawn(move || {
            while let Some(step) = self.turns.next() {
                let turn = self.turns.finished();
                INSIDE.set((Arc::as_ptr(&self), turn));
                step(Hold { queue: self.clone(), turn });
                if !INSIDE.replace((ptr::null(), 0)).0.is_null() {
                    return;
                }
            }
        });
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.queue.turns.finish();
        self.queue.progress.notify();
        if INSIDE.get() == (Arc::as_ptr(&self.queue), self.turn) && !std::thread::panicking() {
            INSIDE.set((ptr::null(), 0));
        } else {
            self.queue.clone().start_runner();
        }
    }
}

/// Queues that are waited for together. It keeps none of them alive.
#[derive(Default)]
pub struct QueueSet(PerProcess<Mutex<Vec<Weak<Queue>>>>);

static ALL: QueueSet = QueueSet(PerProcess::new());

/// Waits for the members of every set. Returns false at the deadline.
pub(crate) fn wait_for_all(deadline: Deadline) -> Result<bool> {
    ALL.wait(deadline)
}

/// The members of every set that have steps to run.
pub(crate) fn all_busy() -> Vec<Arc<Queue>> {
    let mut members = ALL.members();
    members.retain(|queue| queue.backlog() > 0);
    members
}

impl QueueSet {
    pub fn add(&self) -> Arc<Queue> {
        let queue = Queue::new();
        self.insert(&queue);
        ALL.insert(&queue);
        queue
    }

    fn insert(&self, queue: &Arc<Queue>) {
        super::push_weak(&mut lock(self.0.get()), Arc::downgrade(queue));
    }

    /// Waits for the steps pushed to any of them so far. Returns false at the deadline.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.members().iter().try_fold(true, |done, queue| Ok(done && queue.wait(deadline)?))
    }

    fn members(&self) -> Vec<Arc<Queue>> {
        lock(self.0.get()).iter().filter_map(Weak::upgrade).collect()
    }
}
