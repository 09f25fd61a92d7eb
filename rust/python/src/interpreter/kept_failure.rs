//! Shows the cycle collector the exception of a failure that tasks and semaphores keep.
//!
//! An exception's traceback often leads back to the object that holds the task or the semaphore.
//! The runtime has one reference to the exception, however many *keepers* share the failure. That
//! reference may be reported only if nothing but the keepers can reach it.
//!
//! So each keeper takes a reference of its own, which it always reports, and says for what *share*
//! of the failure's holders it accounts. If the shares add up to all holders, the latest keeper
//! also reports the runtime's reference.

use std::sync::{Mutex, OnceLock};

use hostline_runtime::calls::Failure;
use hostline_runtime::threads::lock;
use hostline_runtime::threads::process::PerProcess;

use super::error::Exception;
use crate::{Gil, Object};

pub trait Keeper {
    /// The failure, and how many of its holders are reachable through this keeper alone. That is a
    /// fraction if several keepers share one holder. It must not block.
    fn failure(&self) -> Option<(Failure, f64)>;
}

/// The keepers of each exception, by its address.
static KEEPERS: PerProcess<Mutex<foldhash::HashMap<usize, Vec<Listed>>>> = PerProcess::new();

/// A keeper, and the address of its [`KeptFailure`].
struct Listed(*const dyn Keeper, usize);

// SAFETY: the keeper is used only by the collector, while no other thread runs Python.
unsafe impl Send for Listed {}

/// A keeper's own reference to the exception. It is taken when the collector first sees a failure.
#[derive(Default)]
pub struct KeptFailure(OnceLock<Object>);

// SAFETY: the reference is reached only with a `Gil`.
unsafe impl Sync for KeptFailure {}

impl KeptFailure {
    /// # Safety
    /// `self` is a field of `keeper`, which does not move from now until it is dropped. The keeper
    /// drops `self` before its other fields, whose drop may run Python and so the collector.
    pub unsafe fn traverse(
        &self,
        keeper: &(dyn Keeper + 'static),
        gil: Gil,
        visit: &mut dyn FnMut(&Object),
    ) {
        // A reference that is taken below was not counted when this collection began.
        self.0.get().into_iter().for_each(&mut *visit);
        let Some((failure, _)) = keeper.failure() else { return };
        let Some(exception) = failure.own_cause().and_then(Exception::find) else { return };
        let (exception, mut keepers) = (exception.value(gil), lock(KEEPERS.get()));
        let keepers = keepers.entry(exception.as_ptr() as usize).or_default();
        if self.0.set(exception.clone()).is_ok() {
            keepers.push(Listed(keeper, self.id()));
        }
        if keepers.last().is_some_and(|last| last.1 == self.id()) {
            // SAFETY: by the caller's promise, a keeper is valid until it takes itself off the
            // list.
            let kept = keepers.iter().filter_map(|listed| unsafe { &*listed.0 }.failure());
            let shares: f64 = kept.filter(|(it, _)| it.is(&failure)).map(|(_, share)| share).sum();
            // One holder is the variable above.
            if shares + 1e-9 >= (failure.holders() - 1) as f64 {
                visit(exception);
            }
        }
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }
}

impl Drop for KeptFailure {
    fn drop(&mut self) {
        let Some(key) = self.0.get().map(|exception| exception.as_ptr() as usize) else { return };
        let mut all = lock(KEEPERS.get());
        let keepers = all.entry(key).or_default();
        keepers.retain(|listed| listed.1 != self.id());
        if keepers.is_empty() {
            all.remove(&key);
        }
    }
}
