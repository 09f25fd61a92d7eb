//! The memory that the processes of one semaphore share.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::Result;
use rustix::thread::futex;

use super::presence::Presence;
use super::state::{Request, State};
use crate::fail;

const MAX_PROCESSES: usize = 1024;
/// A longer message is cut.
const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// The shared memory itself. Any bits are valid, and all zeros are a semaphore at 0. Only the parts
/// in use take physical memory.
#[repr(C)]
pub(super) struct Page {
    pub state: State,
    /// The lowest value that a thread sleeping on `wakes` waits for, in any process.
    sleepers: Request,
    wakes: AtomicU32,
    /// The number of slots that have ever been taken. Searches stop there.
    slots_used: AtomicU32,
    /// A random number by which a process knows two handles to be of one semaphore.
    pub id: AtomicU64,
    text_used: AtomicU64,
    slots: [Slot; MAX_PROCESSES],
    /// Processes that fail at once each write a message, and one of them counts.
    text: [AtomicU8; 16 * MAX_MESSAGE_BYTES],
}

/// What the page keeps for one process.
#[repr(C)]
pub(super) struct Slot {
    pub presence: Presence,
    pub pid: AtomicU32,
    /// The lowest value at which the process's watcher must be woken.
    pub request: Request,
    /// Where that watcher listens.
    pub address: AtomicU64,
}

impl Page {
    pub fn slots(&self) -> &[Slot] {
        &self.slots[..MAX_PROCESSES.min(self.slots_used.load(Acquire) as usize)]
    }

    /// The index of the first slot that `take` gets.
    pub fn take_slot(&self, take: impl FnMut(&Slot) -> bool) -> Result<usize> {
        let Some(index) = self.slots.iter().position(take) else {
            fail!(
                Memory,
                "{MAX_PROCESSES} processes hold the semaphore, which is the limit; drop it in \
                 some of them"
            );
        };
        self.slots_used.fetch_max(index as u32 + 1, AcqRel);
        Ok(index)
    }

    /// Stores a failure, and returns whether it was the first.
    pub fn fail(&self, message: &str) -> bool {
        let message = &message.as_bytes()[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let start = self.text_used.fetch_add(message.len() as u64, Relaxed) as u32;
        let room = self.text.iter().skip(start as usize);
        room.zip(message).for_each(|(cell, byte)| cell.store(*byte, Relaxed));
        self.state.fail(u64::from(start) << 32 | (message.len() as u64 + 1))
    }

    pub fn message(&self, failure: u64) -> String {
        let (start, length) = ((failure >> 32) as usize, (failure as u32).saturating_sub(1));
        let cells = self.text.iter().skip(start).take(length as usize);
        String::from_utf8_lossy(&Vec::from_iter(cells.map(|cell| cell.load(Relaxed)))).into()
    }

    pub fn is_short_of(&self, value: u64) -> bool {
        matches!(self.state.read(), (current, None) if current < value)
    }

    /// Sleeps for at most `time`, until the semaphore may have reached `value` or failed.
    pub fn sleep(&self, value: u64, time: Duration) {
        let wakes = self.wakes.load(Acquire);
        self.sleepers.ask(value);
        if self.is_short_of(value) {
            _ = futex::wait(
                &self.wakes,
                futex::Flags::empty(),
                wakes,
                time.try_into().ok().as_ref(),
            );
        }
    }

    pub fn wake_sleepers(&self, value: u64) {
        if self.sleepers.take(value) {
            self.wakes.fetch_add(1, Release);
            _ = futex::wake(&self.wakes, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}
