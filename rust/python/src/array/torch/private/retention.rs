//! Keeps the memory of a torch storage in place while hostline uses it.
//!
//! A reference to the storage is not enough: `resize_` and `share_memory_` give a storage new
//! memory and free the old. So the first [`Retention`] of an allocation changes one field of its
//! storage, and the last one changes it back. torch reads different fields for each kind of memory,
//! so the field differs:
//!
//! | Memory | Field | What `resize_` then does |
//! |---|---|---|
//! | The host's: plain, pinned or borrowed | The deleter becomes [`free_when_unused`] | It succeeds, and the last retention frees the old memory |
//! | A GPU's, whose deleter `record_stream` checks | The context becomes null | The same |
//! | Shared, which torch knows by both of those | It is marked as not resizable | It raises |
//!
//! torch may resize a storage on one thread while the last retention ends on another. Fields are
//! therefore put back by compare-and-swap, and losing that race can only leak the old memory.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use foldhash::HashMap;
use hostline_runtime::threads::lock;
use hostline_runtime::threads::process::PerProcess;

use super::{Internals, Storage};
use crate::interpreter::cached::Key;
use crate::{Gil, Object, name};

/// The retained allocations, by their context. The lock is never held while torch's code runs.
static ALLOCATIONS: PerProcess<Mutex<HashMap<usize, Allocation>>> = PerProcess::new();

struct Allocation {
    /// It is 0 only if torch has moved the allocation to a lazy clone, with our deleter.
    retentions: usize,
    change: Change,
    /// torch's own deleter.
    deleter: usize,
    nbytes: usize,
    /// Whether torch has called [`free_when_unused`].
    is_abandoned: bool,
}

/// What was done to the storage.
#[derive(Clone, Copy)]
enum Change {
    Deleter,
    Context,
    Resizable,
}

/// While this lives, the memory that a storage had when it was made is not freed.
pub struct Retention {
    storage: Object,
    internals: &'static Internals,
    context: usize,
}

impl Retention {
    /// `None` where torch cannot free the memory while the storage lives.
    ///
    /// # Safety
    /// `object` is a `torch.UntypedStorage`, and not a lazy clone that still shares its memory.
    pub unsafe fn new(
        internals: &'static Internals,
        object: &Object,
        is_host: bool,
    ) -> Result<Option<Retention>> {
        // SAFETY: the caller's promise.
        let storage = unsafe { internals.storage(object) };
        let is_plain = storage.plain_memory().is_some();
        let is_shared =
            is_host && !is_plain && object.call_method(name!(c"is_shared"), &[])?.is_true()?;
        let mut allocations = lock(ALLOCATIONS.get());
        let (deleter, context) = (storage.deleter.load(Relaxed), storage.context.load(Relaxed));
        // A GPU's retained allocation has no context now. That context was its address.
        let key = if context == 0 && !is_host { storage.data.load(Relaxed) } else { context };
        match allocations.entry(key) {
            Entry::Occupied(known) => known.into_mut().retentions += 1,
            // A forked child inherits our deleter but not the table, and so never frees the memory.
            Entry::Vacant(_) if context == 0 || deleter == our_deleter() => return Ok(None),
            Entry::Vacant(slot) => {
                let change = if is_shared && storage.is_resizable.swap(false, Relaxed) {
                    Change::Resizable
                } else if is_host && !is_shared {
                    storage.deleter.store(our_deleter(), Relaxed);
                    Change::Deleter
                } else if !is_host && is_plain {
                    storage.context.store(0, Relaxed);
                    Change::Context
                } else {
                    return Ok(None);
                };
                let nbytes = storage.nbytes.load(Relaxed);
                slot.insert(Allocation {
                    retentions: 1,
                    change,
                    deleter,
                    nbytes,
                    is_abandoned: false,
                });
            }
        }
        Ok(Some(Retention { storage: object.clone(), internals, context: key }))
    }
}

impl Drop for Retention {
    fn drop(&mut self) {
        // SAFETY: `new` was promised a storage.
        let (storage, context) = (unsafe { self.internals.storage(&self.storage) }, self.context);
        let mut allocations = lock(ALLOCATIONS.get());
        let Entry::Occupied(mut entry) = allocations.entry(context) else { return };
        entry.get_mut().retentions -= 1;
        let &Allocation { retentions: 0, change, deleter, nbytes, is_abandoned } = entry.get()
        else {
            return;
        };
        let is_ours_to_free = match change {
            Change::Resizable => {
                storage.is_resizable.store(true, Relaxed);
                false
            }
            Change::Deleter if is_abandoned => true,
            Change::Deleter => {
                let is_there = storage.context.load(Relaxed) == context;
                if !(is_there && replace(&storage.deleter, our_deleter(), deleter)) {
                    // A lazy clone has the allocation now, and will call our deleter.
                    return;
                }
                false
            }
            Change::Context => {
                !(storage.data.load(Relaxed) == context && replace(&storage.context, 0, context))
            }
        };
        entry.remove();
        drop(allocations);
        if is_ours_to_free && (is_abandoned || !was_swapped(self.storage.gil(), storage, nbytes)) {
            // SAFETY: the storage has given the allocation up, and this was its last retention.
            unsafe { free(deleter, context) };
        }
    }
}

fn replace(field: &AtomicUsize, ours: usize, original: usize) -> bool {
    field.compare_exchange(ours, original, Relaxed, Relaxed).is_ok()
}

/// Whether a GPU's storage may have new memory for another reason than a resize. Inductor's CUDA
/// graphs can swap an output's memory for a copy of the same size, and free the old by its address.
fn was_swapped(gil: Gil, storage: &Storage, old_nbytes: usize) -> bool {
    let graphs = name!(c"torch._inductor.cudagraph_trees").get(gil);
    storage.nbytes.load(Relaxed) == old_nbytes && !matches!(gil.loaded_module(graphs), Ok(None))
}

fn our_deleter() -> usize {
    free_when_unused as *const () as usize
}

/// The deleter of retained host memory. torch calls it on any thread, perhaps without the GIL.
extern "C" fn free_when_unused(context: *mut c_void) {
    let mut allocations = lock(ALLOCATIONS.get());
    let Entry::Occupied(mut entry) = allocations.entry(context as usize) else { return };
    entry.get_mut().is_abandoned = true;
    if entry.get().retentions == 0 {
        let deleter = entry.remove().deleter;
        drop(allocations);
        // SAFETY: torch has given the allocation up, and nothing retains it.
        unsafe { free(deleter, context as usize) };
    }
}

/// # Safety
/// The two were a storage's deleter and context, and nothing uses that memory any more.
unsafe fn free(deleter: usize, context: usize) {
    // SAFETY: the caller's promise. This is the type of `c10::DeleterFnPtr`.
    unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(usize)>(deleter)(context) }
}
