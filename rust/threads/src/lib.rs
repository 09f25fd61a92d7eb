//! The threads behind streams, and the ways to wait for them. None starts before it is needed.

pub mod callback;
pub mod counter;
#[cfg(test)]
mod counter_tests;
pub mod done_callbacks;
mod fifo;
mod inherited;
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

/// A number from 1 up that is never given twice.
pub fn unique_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

/// A number for this thread that no other thread ever has. It works in a destructor too.
pub fn thread_number() -> u64 {
    thread_local!(static NUMBER: u64 = unique_id());
    NUMBER.with(|number| *number)
}

/// Adds to a list that sheds its dead members instead of growing.
pub fn push_weak<T: ?Sized>(members: &mut Vec<std::sync::Weak<T>>, member: std::sync::Weak<T>) {
    if members.len() == members.capacity() {
        members.retain(|member| member.strong_count() > 0);
        members.reserve(members.len());
    }
    members.push(member);
}
