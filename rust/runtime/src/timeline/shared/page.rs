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

/// Any bits are valid, and zeros are a semaphore at 0. Only the parts in use take memory.
#[repr(C)]
pub(super) struct Page {
    pub state: State,
    /// For the threads that sleep on `wakes`, in any process.
    sleepers: Request,
    wakes: AtomicU32,
    /// No slot from here on has ever been taken.
    slots_used: AtomicU32,
    /// Random, and the same under every handle of the semaphore.
    pub id: AtomicU64,
    text_used: AtomicU64,
    slots: [Slot; MAX_PROCESSES],
    /// Processes that fail at once each write a message, and one of them counts.
    text: [AtomicU8; 16 * MAX_MESSAGE_BYTES],
}

/// One process's part.
#[repr(C)]
pub(super) struct Slot {
    pub presence: Presence,
    pub pid: AtomicU32,
    /// For the process's watcher, which has this address.
    pub request: Request,
    pub address: AtomicU64,
}

impl Page {
    pub fn slots(&self) -> &[Slot] {
        &self.slots[..MAX_PROCESSES.min(self.slots_used.load(Acquire) as usize)]
    }

    /// The index of the first slot that `take` gets.
    pub fn take_slot(&self, take: impl FnMut(&Slot) -> bool) -> Result<usize> {
        let Some(index) = self.slots.iter().position(take) else {
            fail!(Memory, "{MAX_PROCESSES} processes hold the semaphore; drop it in some");
        };
        self.slots_used.fetch_max(index as u32 + 1, AcqRel);
        Ok(index)
    }

    /// Says whether this was the first failure.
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
