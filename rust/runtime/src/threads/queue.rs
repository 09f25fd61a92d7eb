//! A first-in, first-out queue of host work that owns no thread while it is idle or held.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;

use super::fifo::Fifo;
use super::process::PerProcess;
use super::wait::{self, Deadline, Notifier};
use super::{lock, pool};
use crate::require;

/// The most steps that may wait in a stream of the CPU device.
const MAX_BACKLOG: u64 = 1 << 22;
const QUICK_STEP: Duration = Duration::from_micros(60);
const MOST_SPINNING: Duration = Duration::from_millis(1);
/// How long a runner stays for the next step after an attended one, whose caller is awake.
const LINGER: Duration = Duration::from_micros(20);

type Step = Box<dyn FnOnce(Hold) + Send>;

pub struct Queue {
    steps: Fifo<Step>,
    progress: Notifier,
    /// The count of steps when the last that was not attended was pushed.
    unattended: AtomicU64,
    /// The least count of steps that a thread waits for. A wake-up costs more than a call.
    awaited: AtomicU64,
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
        Arc::new(Queue {
            steps: Fifo::new(),
            progress: Notifier::default(),
            unattended: AtomicU64::new(0),
            awaited: AtomicU64::new(u64::MAX),
        })
    }

    /// Runs `step` on a worker after all earlier steps. Any thread may call it. A step that drops
    /// its hold itself must then return promptly, since its thread goes on to the next step.
    pub fn push(self: &Arc<Self>, step: impl FnOnce(Hold) + Send + 'static) {
        self.push_as(false, step);
    }

    /// A step is attended if the thread that pushes it waits for it. No other thread can then know
    /// it to come before work of its own, and so need not wait for it.
    pub fn push_as(self: &Arc<Self>, is_attended: bool, step: impl FnOnce(Hold) + Send + 'static) {
        let needs_runner = self.steps.push(Box::new(step));
        if !is_attended {
            self.unattend();
        }
        if needs_runner {
            self.clone().start_runner();
        }
    }

    /// Counts all steps so far as not attended.
    pub fn unattend(&self) {
        self.unattended.fetch_max(self.queued(), Ordering::Release);
    }

    /// How many steps must have finished before work that is done now, in place of a new step.
    pub fn preceding(&self) -> u64 {
        self.unattended.load(Ordering::Acquire)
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
        let finished = self.steps.finished();
        self.steps.queued() - finished
    }

    /// Waits for the steps pushed so far. Returns false at the deadline.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.wait_for(self.queued(), deadline)
    }

    /// Steps pushed since the queue was made.
    pub fn queued(&self) -> u64 {
        self.steps.queued()
    }

    pub fn has_finished(&self, steps: u64) -> bool {
        self.steps.finished() >= steps
    }

    pub fn wait_for(&self, steps: u64, deadline: Deadline) -> Result<bool> {
        // While steps are quick, the last of them is likely to come sooner than a wake-up would.
        let (mut seen, mut most_spinning) = (self.steps.finished(), None);
        while seen < steps
            && wait::spin(QUICK_STEP.min(deadline.remaining()), || self.steps.finished() > seen)
        {
            seen = self.steps.finished();
            if most_spinning
                .get_or_insert_with(|| Deadline::after(MOST_SPINNING))
                .remaining()
                .is_zero()
            {
                break;
            }
        }
        self.progress.wait(deadline, || {
            if !self.has_finished(steps) && self.awaited.load(Ordering::SeqCst) > steps {
                self.awaited.fetch_min(steps, Ordering::SeqCst);
                fence(Ordering::SeqCst);
            }
            self.has_finished(steps)
        })
    }

    fn start_runner(self: Arc<Self>) {
        pool::spawn(move || {
            while let Some(step) = self.steps.next() {
                let turn = self.steps.finished();
                INSIDE.set((Arc::as_ptr(&self), turn));
                step(Hold { queue: self.clone(), turn });
                if !INSIDE.replace((ptr::null(), 0)).0.is_null() {
                    return;
                }
                if self.preceding() <= turn {
                    wait::spin(LINGER, || self.queued() > turn + 1);
                }
            }
        });
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.queue.steps.finish();
        fence(Ordering::SeqCst);
        if self.queue.awaited.load(Ordering::SeqCst) <= self.turn + 1 {
            // Those who wait for more say so again when they are woken.
            self.queue.awaited.store(u64::MAX, Ordering::SeqCst);
            self.queue.progress.notify();
        }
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
