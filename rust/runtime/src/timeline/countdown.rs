//! Holds an operation while it has waits left. It depends on nothing else, so the model checker can
//! drive it.

use crate::threads::sync::{Mutex, lock};

pub struct Countdown<Operation>(Mutex<(Option<Operation>, usize)>);

impl<Operation> Countdown<Operation> {
    pub fn new(op: Operation, waits: usize) -> Self {
        Countdown(Mutex::new((Some(op), waits)))
    }

    /// Ends one wait, and lets `note` tell the operation how. Exactly one caller gets it back: the
    /// first whose wait has failed, or else the last.
    pub fn pass(&self, failed: bool, note: impl FnOnce(&mut Operation)) -> Option<Operation> {
        let (op, left) = &mut *lock(&self.0);
        *left -= 1;
        op.as_mut().map(note);
        op.take_if(|_| failed || *left == 0)
    }
}
