//! The words in pinned memory through which kernels tell of a bad index or count.
//!
//! Nothing polls them. They are read when their work has ended, and by [`collect_failures`],
//! which is how a graph's are found.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use hostline_layout::gpu;

use super::{OnFailure, scratch};
use crate::backend::gpu::Enqueue;
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::{Buffer, Device, Place};

/// By address. A word is read and its failure told under this lock, so whoever has collected knows
/// that no other thread is about to tell one.
static WORDS: PerProcess<Mutex<HashMap<usize, Word>>> = PerProcess::new();

struct Word {
    memory: Buffer,
    /// The host's part of the work may find the same fault, which is still told only once.
    from_host: Arc<Mutex<Option<anyhow::Error>>>,
    /// Gone once work that runs only once has failed, since its other threads may say so again.
    on_failure: Option<OnFailure>,
    is_captured: bool,
}

impl Word {
    fn collect(&mut self) {
        // SAFETY: the memory is two pinned and aligned words, and kernels write each with one store.
        let words = unsafe { &*(self.memory.address() as *const [AtomicU64; 2]) };
        let status = match words[0].load(Ordering::Relaxed) {
            0 => [0; 2],
            _ => words.each_ref().map(|word| word.swap(0, Ordering::Relaxed)),
        };
        let Some(error) = lock(&self.from_host).take().or_else(|| gpu::failure(status)) else {
            return;
        };
        let on_failure =
            if self.is_captured { self.on_failure.clone() } else { self.on_failure.take() };
        if let Some(tell) = on_failure {
            tell(error);
        }
    }
}

/// Keeps a word in [`WORDS`]. It is dropped with the work, or with the graph.
struct WordInUse(usize);

impl Drop for WordInUse {
    fn drop(&mut self) {
        let mut words = lock(WORDS.get());
        let mut word = words.remove(&self.0);
        word.iter_mut().for_each(Word::collect);
        drop(words);
    }
}

/// The address of a new word for the work queued through `work`, and whom its host part tells.
pub(super) fn watch(work: &mut Enqueue, on_failure: OnFailure) -> Result<(usize, OnFailure)> {
    let memory = scratch::pin(work, &[0; size_of::<gpu::Status>()])?;
    let (address, is_captured) = (memory.address(), work.is_captured());
    let from_host = Arc::new(Mutex::new(None));
    let first = from_host.clone();
    let keeper = Arc::new(move |error| _ = lock(&first).get_or_insert(error));
    let word = Word { memory, from_host, on_failure: Some(on_failure), is_captured };
    lock(WORDS.get()).insert(address, word);
    let (cpu, in_use) = (Device::cpu().clone(), Box::new(WordInUse(address)));
    // SAFETY: the buffer has no bytes; it is only the form in which work keeps things.
    work.keep_buffer(&unsafe { Buffer::owned(address, 0, cpu, Place::Pinned, in_use) })?;
    Ok((address, keeper))
}

/// Tells of all that kernels have found so far. It never waits for a GPU.
pub(crate) fn collect_failures() {
    lock(WORDS.get()).values_mut().for_each(Word::collect);
}

/// Whether any queued or captured transfer reads an index or a count.
pub(crate) fn has_status_words() -> bool {
    !lock(WORDS.get()).is_empty()
}
