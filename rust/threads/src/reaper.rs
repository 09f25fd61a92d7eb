//! A reaper is a thread that runs releases which may block. There are two: [`FOREIGN_OBJECTS`], and the
//! runtime's for what a GPU's driver frees, which can wait for a parked stream.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;

use crate::pool::Job;
use crate::process::PerProcess;
use crate::{lock, pool};

/// The reaper waits this long for a batch to gather. Only a batch's first item wakes it, so the
/// others cost no system call.
const GATHER: Duration = Duration::from_millis(10);

/// Destroys the embedder's objects, Python's and C++'s. Their destructors may block, take the GIL or
/// call hostline, so the thread that lets go of one must not run them.
pub static FOREIGN_OBJECTS: Reaper<Job> = Reaper::new(|batch| {
    batch.into_iter().for_each(|destroy| _ = catch_unwind(AssertUnwindSafe(destroy)));
});

/// Passes the items that it is given to `release`, in batches, on its own thread.
pub struct Reaper<T> {
    release: fn(Vec<T>),
    bin: PerProcess<Bin<T>>,
}

struct Bin<T> {
    items: Mutex<Vec<T>>,
    filled: Condvar,
    has_thread: AtomicBool,
}

impl<T: Send + 'static> Reaper<T> {
    pub const fn new(release: fn(Vec<T>)) -> Self {
        Reaper { release, bin: PerProcess::new() }
    }

    /// Has `item` released soon. Any thread may call it, and it never waits for a release.
    pub fn defer(&'static self, item: T) {
        let bin = self.bin.get_or(|| Bin {
            items: Mutex::default(),
            filled: Condvar::new(),
            has_thread: AtomicBool::new(false),
        });
        let mut items = lock(&bin.items);
        items.push(item);
        let is_first = items.len() == 1;
        drop(items);
        if self.start().is_ok() && is_first {
            bin.filled.notify_one();
        }
    }

    /// Starts the reaper's thread if it needs one. If that fails, the items wait for the next try.
    pub fn start(&'static self) -> Result<()> {
        let Some(bin) = self.bin.existing() else { return Ok(()) };
        if bin.has_thread.load(Ordering::Relaxed) || bin.has_thread.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        pool::start_thread("hostline-reaper", || self.run(bin))
            .inspect_err(|_| bin.has_thread.store(false, Ordering::Relaxed))
    }

    /// Whether this process has ever given it an item.
    pub fn has_started(&self) -> bool {
        self.bin.existing().is_some()
    }

    fn run(&self, bin: &Bin<T>) {
        loop {
            let filled = bin.filled.wait_while(lock(&bin.items), |items| items.is_empty());
            drop(filled.unwrap_or_else(PoisonError::into_inner));
            std::thread::sleep(GATHER);
            let batch = std::mem::take(&mut *lock(&bin.items));
            // The panic is printed. Ending the thread would leak all that is released later.
            _ = catch_unwind(AssertUnwindSafe(|| (self.release)(batch)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    #[test]
    fn it_goes_on_after_a_release_panics() {
        static REAPER: Reaper<(Sender<()>, bool)> = Reaper::new(|batch| {
            for (released, panics) in batch {
                released.send(()).unwrap();
                assert!(!panics, "this release panics on purpose");
            }
        });
        let (released, has_released) = channel();
        for panics in [true, false] {
            REAPER.defer((released.clone(), panics));
            has_released.recv_timeout(Duration::from_secs(60)).unwrap();
        }
    }
}
