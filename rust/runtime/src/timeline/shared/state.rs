//! What processes agree on about a semaphore. It takes no lock, since a process can be killed at any
//! point, and it depends on nothing else, so the model checker can drive it.

use crate::threads::sync::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use crate::threads::sync::{AtomicU64, fence};

#[derive(Default)]
#[repr(C)]
pub struct State {
    value: AtomicU64,
    /// Says where the first failure's message is. 0 before it.
    failure: AtomicU64,
}

impl State {
    /// The value and the failure. Whoever sees a failure sees every signal that came before it.
    pub fn read(&self) -> (u64, Option<u64>) {
        let failure = self.failure.load(Acquire);
        (self.value.load(Acquire), (failure != 0).then_some(failure))
    }

    /// Gives the current value if `value` does not rise above it.
    pub fn advance(&self, value: u64) -> Result<(), u64> {
        let raise = |current| (current < value).then_some(value);
        self.value.fetch_update(AcqRel, Acquire, raise).map(|_| fence(SeqCst))
    }

    /// Says whether this was the first failure. `message` is not 0.
    pub fn fail(&self, message: u64) -> bool {
        self.failure.compare_exchange(0, message, AcqRel, Acquire).map(|_| fence(SeqCst)).is_ok()
    }
}

/// The lowest value that some sleepers wait for; 0 if there are none. It spares a signal that nobody
/// waits for its system call.
#[derive(Default)]
#[repr(C)]
pub struct Request(AtomicU64);

impl Request {
    /// Asks to be woken at `value`. Read the state again before sleeping.
    pub fn ask(&self, value: u64) {
        let lower = |asked| Some(if asked == 0 { value } else { value.min(asked) });
        _ = self.0.fetch_update(AcqRel, Relaxed, lower);
        fence(SeqCst);
    }

    /// For whoever has changed the state: whether to wake the sleepers, who must then ask again. A
    /// failure counts as the highest value.
    pub fn take(&self, value: u64) -> bool {
        let clear = |asked| (1..=value).contains(&asked).then_some(0);
        self.0.fetch_update(AcqRel, Relaxed, clear).is_ok()
    }
}
