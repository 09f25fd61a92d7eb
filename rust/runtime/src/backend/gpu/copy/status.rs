//! Status words: the words in pinned memory through which kernels report a bad index or count.
//!
//! Nothing polls them. A word is read when its work has ended, and by [`collect_failures`], which
//! is the only way in which a graph's are read.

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

/// The live words, by address. A word is read and its failure is reported under this lock. So once
/// a thread has collected, no other thread is still about to report one.
static WORDS: PerProcess<Mutex<HashMap<usize, Word>>> = PerProcess::new();

struct Word {
    memory: Buffer,
    /// An error that the host's part of the work has found. It is kept here so that a fault which
    /// both sides find is reported once.
    from_host: Arc<Mutex<Option<anyhow::Error>>>,
    /// Reports a failure. For work that runs only once it is removed by the first, since the
    /// kernel's other threads may write the word again.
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

/// Makes a status word for the work queued through `work`. Returns its address, and the function to
/// which the host's part of that work reports errors.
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

/// Reports all that kernels have found so far. It never waits for a GPU.
pub(crate) fn collect_failures() {
    lock(WORDS.get()).values_mut().for_each(Word::collect);
}

/// Whether any queued or captured transfer reads an index or a count.
pub(crate) fn has_status_words() -> bool {
    !lock(WORDS.get()).is_empty()
}
