//! The threads behind streams, the timelines that count their work, and the ways to wait for it.
//! No thread starts before it is needed.
//!
//! | Module | Job |
//! |---|---|
//! | [`process`] | What a fork and the exit do to hostline's state |
//! | [`wait`] | Blocking with a deadline, in a way that Ctrl-C can interrupt |
//! | [`pool`] | The worker threads |
//! | [`counter`], [`timeline`] | How anything knows that work is done |
//! | [`queue`], [`streams`], [`done_callbacks`] | Work that runs in order, and holds no thread while it waits |
//! | [`kept_gil`] | Keeping Python's GIL from one step of a queue to the next |
//! | [`watchdog`] | Time limits |
//! | [`reaper`] | Destructors that may block |
//! | [`callback`] | Whether this thread is inside a host function |
//!
//! # The order of locks
//!
//! A thread that holds one of these locks takes only locks further down. The locks of the runtime
//! (a GPU's poller, a run, a task, the store of failures) all come before them.
//!
//! | Order | Lock | Guards |
//! |---|---|---|
//! | 1 | A stream's `Backlog` | How many notifications wait, and which of them hold up the stream |
//! | 2 | A `TimelineSet` | Its members |
//! | 2 | A queue's `Fifo` | The steps that wait, and whether a thread runs them |
//! | 3 | A `Counter` | Its waiters, and the work that has finished out of order |
//! | 3 | The watchdog | The alarms |
//! | 3 | A `Reaper`'s bin | The items that wait to be released |
//! | 3 | The pool | The jobs that wait, and the idle workers |
//! | 3 | A `Notifier` | Its count of notices |
//!
//! Steps, jobs, alarms and the callbacks of timepoints all run with none of these locks held.

pub mod callback;
pub mod counter;
#[cfg(test)]
mod counter_tests;
pub mod done_callbacks;
mod fifo;
mod inherited;
pub mod kept_gil;
pub mod pool;
pub mod process;
pub mod queue;
pub mod reaper;
pub mod streams;
pub mod sync;
pub mod timeline;
pub mod wait;
pub mod watchdog;

use std::sync::atomic::{AtomicU64, Ordering};

pub use sync::lock;

/// Returns a number from 1 up that this process never gives again.
pub fn unique_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

/// A number for this thread that no other thread ever has. It works in a destructor too.
pub fn thread_number() -> u64 {
    thread_local!(static NUMBER: u64 = unique_id());
    NUMBER.with(|number| *number)
}

/// Adds `member` to the list. A full list first drops its dead members, so that it grows only with
/// the live ones.
pub fn push_weak<T: ?Sized>(members: &mut Vec<std::sync::Weak<T>>, member: std::sync::Weak<T>) {
    if members.len() == members.capacity() {
        members.retain(|member| member.strong_count() > 0);
        members.reserve(members.len());
    }
    members.push(member);
}
