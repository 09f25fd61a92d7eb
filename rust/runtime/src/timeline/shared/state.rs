//! What processes agree on about a semaphore. It takes no lock, since a process can be killed at any
//! point, and it depends on nothing else, so the model checker can drive it.

use crate::threads::sync::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use crate::threads::sync::{AtomicU64, fence};

#[derive(Default)]
#[repr(C)]
pub struct State {
    value: AtomicU64,
    /// Says where the first failure's message is. It is 0 until there is a failure.
    failure: AtomicU64,
}

impl State {
    /// The value and the failure. Whoever sees a failure sees every signal that came before it.
    pub fn read(&self) -> (u64, Option<u64>) {
        let failure = self.failure.load(Acquire);
        (self.value.load(Acquire), (failure != 0).then_some(failure))
    }

    /// Raises the value. If `value` is not above the current one, the error holds that.
    pub fn advance(&self, value: u64) -> Result<(), u64> {
        let raise = |current| (current < value).then_some(value);
        self.value.fetch_update(AcqRel, Acquire, raise).map(|_| fence(SeqCst))
    }

    /// Stores a failure, and returns whether it was the first. `message` must not be 0.
    pub fn fail(&self, message: u64) -> bool {
        self.failure.compare_exchange(0, message, AcqRel, Acquire).map(|_| fence(SeqCst)).is_ok()
    }
}

/// The lowest value that some sleepers wait for, or 0 if there are none. With it, a signal that
/// nobody waits for needs no system call.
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

    /// Returns whether a change of the state to `value` must wake the sleepers, who then ask again.
    /// A failure counts as the highest value.
    pub fn take(&self, value: u64) -> bool {
        let clear = |asked| (1..=value).contains(&asked).then_some(0);
        self.0.fetch_update(AcqRel, Relaxed, clear).is_ok()
    }
}
