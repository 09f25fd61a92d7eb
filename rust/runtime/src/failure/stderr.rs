//! Printing to stderr from any thread, without waiting for a pipe that is full.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Record;
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::threads::queue::Queue;
use crate::threads::wait::{INTERRUPT_PERIOD, spin};

/// At most this many failures are printed in each period, so that a loop cannot flood a log.
const PRINTS_A_PERIOD: u32 = 5;
const PRINT_PERIOD: Duration = Duration::from_secs(10);
/// The exit names this many different failures besides those.
const MAX_NAMED: usize = 20;
/// With this many texts waiting behind a write that is stuck, the next is dropped.
const MAX_UNWRITTEN: u64 = 64;

/// Has a worker write `text` to stderr. With `wait`, it gives the worker a moment to do so, which
/// keeps the text in order with the caller's own output.
pub(crate) fn print(text: String, wait: bool) {
    static WRITES: PerProcess<Arc<Queue>> = PerProcess::new();
    let writes = WRITES.get_or(Queue::new);
    let ahead = writes.timeline().backlog();
    if ahead >= MAX_UNWRITTEN {
        return;
    }
    let written = writes.submit(false, move |_turn| {
        // Rust's `Stderr` has a lock, which a fork can leave held.
        // SAFETY: the descriptor is only written to, and never closed.
        let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
        _ = stderr.write_all(format!("hostline: {text}").as_bytes());
    });
    if wait && ahead == 0 {
        spin(INTERRUPT_PERIOD, || written.is_reached());
    }
}

impl Record {
    /// Prints this failure, unless it has been printed or too many others have just been.
    pub(super) fn print(&self, wait: bool) {
        if self.is_printed.swap(true, Ordering::Relaxed) {
            return;
        }
        let count = count_print();
        if count <= PRINTS_A_PERIOD {
            return print(format!("{}: {:#}\n{}", self.heading, self.error, self.details()), wait);
        }
        self.is_printed.store(false, Ordering::Relaxed);
        if count == PRINTS_A_PERIOD + 1 {
            print(
                "more calls are failing, and are not printed; hl.check() raises them\n".into(),
                wait,
            );
        }
    }
}

/// At the exit: prints the failures that nobody has seen, and names those that are past the limit.
pub(super) fn print_last<'a>(unseen: impl Iterator<Item = &'a Record>) {
    let mut unprinted = BTreeMap::<&str, u64>::new();
    for record in unseen {
        record.print(true);
        let count = record.not_kept.load(Ordering::Relaxed)
            + u64::from(!record.is_printed.load(Ordering::Relaxed));
        if count > 0 {
            *unprinted.entry(&record.heading.message).or_default() += count;
        }
    }
    if !unprinted.is_empty() {
        let total: u64 = unprinted.values().sum();
        let names =
            unprinted.iter().take(MAX_NAMED).map(|(name, count)| format!("  {name} ({count})\n"));
        print(
            format!("{total} more failures were never raised:\n{}", String::from_iter(names)),
            true,
        );
    }
}

/// Returns how many failures were due to be printed in the current period, this one included.
fn count_print() -> u32 {
    static PERIOD: PerProcess<Mutex<(Instant, u32)>> = PerProcess::new();
    let (start, count) = &mut *lock(PERIOD.get_or(|| Mutex::new((Instant::now(), 0))));
    if start.elapsed() >= PRINT_PERIOD {
        (*start, *count) = (Instant::now(), 0);
    }
    *count = count.saturating_add(1);
    *count
}
