//! Words in shared memory that the kernel marks when their process ends: Linux's robust futexes.
//!
//! The mark comes before the process's memory is torn down. A closed socket or a pidfd tells only
//! after that, which takes seconds for a large process. A fork inherits nothing of it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use anyhow::Result;
use rustix::thread::futex::{OWNER_DIED, WAITERS};

use crate::memory::os_error;
use crate::require;

/// The kernel marks at most this many entries of a list.
const MAX_ENTRIES: usize = 2048;
/// The one bit that the kernel leaves alone when it marks a word.
const HOLDS: u32 = WAITERS;

/// An entry of its owner's [`List`].
#[repr(C)]
pub(super) struct Presence {
    /// An address in the owner's process, which only its kernel reads.
    next: AtomicUsize,
    /// The id of the owner's thread, or 0.
    word: AtomicU32,
}

impl Presence {
    /// Whether its owner ended while it was a holder.
    pub fn is_lost(&self) -> bool {
        self.word.load(Acquire) == OWNER_DIED | HOLDS
    }

    pub fn hold(&self) {
        self.word.fetch_or(HOLDS, Release);
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }
}

/// The kernel's `robust_list_head`.
#[repr(C)]
struct Head {
    first: AtomicUsize,
    word_offset: usize,
    pending: usize,
}

/// The entries that are marked when one thread ends.
pub(super) struct List {
    head: &'static Head,
    thread: u32,
    /// In the order of their links.
    entries: Vec<&'static Presence>,
}

impl List {
    /// Gives this thread a list. The thread must last as long as the process, and must lock no
    /// robust mutex, since this replaces the C library's list.
    pub fn of_this_thread() -> Result<List> {
        let word_offset = offset_of!(Presence, word);
        let head: &Head = Box::leak(Box::new(Head { first: 0.into(), word_offset, pending: 0 }));
        let thread = rustix::thread::gettid().as_raw_nonzero().get() as u32;
        let list = List { head, thread, entries: Vec::new() };
        list.link(0);
        // SAFETY: the head is never freed, and its list is whole at every moment.
        match unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<Head>()) } {
            0 => Ok(list),
            _ => Err(os_error(std::io::Error::last_os_error())),
        }
    }

    pub fn check_room(&self) -> Result<()> {
        require!(
            self.entries.len() < MAX_ENTRIES,
            Memory,
            "this process has {MAX_ENTRIES} shareable semaphores, which is the limit; drop some, \
             and reuse the others with higher values"
        );
        Ok(())
    }

    /// Adds an entry to the list. Returns false if another process owns it.
    ///
    /// # Safety
    /// The entry stays mapped until it is removed.
    pub unsafe fn try_add(&mut self, entry: &Presence) -> bool {
        let take = |word| matches!(word, 0 | OWNER_DIED).then_some(self.thread);
        if entry.word.fetch_update(AcqRel, Relaxed, take).is_err() {
            return false;
        }
        // SAFETY: the caller vouches for it.
        self.entries.push(unsafe { &*std::ptr::from_ref(entry) });
        self.link(self.entries.len());
        self.link(self.entries.len() - 1);
        true
    }

    pub fn remove(&mut self, entry: &Presence) {
        if let Some(index) = self.entries.iter().position(|own| own.address() == entry.address()) {
            self.entries.remove(index);
            self.link(index);
            entry.word.store(0, Release);
        }
    }

    /// Gives up every hold, so that the end of this process fails no semaphore.
    pub fn stop_holding(&self) {
        self.entries.iter().for_each(|entry| _ = entry.word.fetch_and(!HOLDS, Release));
    }

    /// Points what comes before `index` at that entry. After the last comes the head.
    fn link(&self, index: usize) {
        let from = index.checked_sub(1).map_or(&self.head.first, |it| &self.entries[it].next);
        let head = std::ptr::from_ref(self.head) as usize;
        from.store(self.entries.get(index).map_or(head, |entry| entry.address()), Release);
    }
}
