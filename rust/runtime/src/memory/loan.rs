//! Whether another library has seen a buffer's address.
//!
//! Other libraries let go of memory while their GPU work still uses it. So once a GPU or pinned
//! buffer has been lent, its block is reused or unmapped only after a wait for every GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Place, Supplier};

/// A flag that a buffer sets and the owner of its block reads. Ordinary host memory has none,
/// because a GPU is done with such memory when the call that copies it returns.
#[derive(Clone, Default)]
pub(crate) struct Loan(Option<Arc<(AtomicBool, &'static dyn Supplier)>>);

impl Loan {
    pub fn new(place: Place, supplier: &'static dyn Supplier) -> Loan {
        Loan((place != Place::Host).then(|| Arc::new((AtomicBool::new(false), supplier))))
    }

    pub fn mark_lent(&self) {
        self.0.iter().for_each(|loan| loan.0.store(true, Ordering::Relaxed));
    }

    /// Returns the supplier that must hold the block back, if the buffer was ever lent.
    pub fn lender(&self) -> Option<&'static dyn Supplier> {
        self.0.as_ref().filter(|loan| loan.0.load(Ordering::Relaxed)).map(|loan| loan.1)
    }
}
