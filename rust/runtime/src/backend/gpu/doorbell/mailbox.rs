//! The words through which one call's kernels and the host talk.

use std::sync::atomic::{AtomicU64, Ordering};

use super::board::{self, Status};
use crate::{Buffer, Place};

const REPLY: usize = 0;
/// The kernel writes these, on another cache line.
const REQUEST: usize = 128;
const SILENT: usize = 136;
const LOST: usize = 144;

/// The header of a call's staging. Runs are counted from 0 here, and from 1 in its words.
#[derive(Clone)]
pub(crate) struct Mailbox(Buffer);

impl Mailbox {
    pub const NBYTES: usize = 256;

    /// Takes the start of `staging`, which nothing else may touch.
    pub fn new(staging: Buffer) -> Mailbox {
        assert!(staging.place() != Place::Device && staging.nbytes() >= Mailbox::NBYTES);
        assert!(staging.address().is_multiple_of(16));
        let mailbox = Mailbox(staging);
        [REPLY, REQUEST, SILENT, LOST]
            .into_iter()
            .for_each(|at| mailbox.word(at).store(0, Ordering::Release));
        mailbox
    }

    pub(super) fn address(&self) -> usize {
        self.0.address()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: `new` has checked that this is aligned host memory, and only atomics touch it.
        unsafe { AtomicU64::from_ptr((self.0.address() + offset) as *mut u64) }
    }

    fn read(&self, offset: usize) -> u64 {
        self.word(offset).load(Ordering::Acquire)
    }

    /// Lets the stream go on, and publishes the results.
    pub fn answer(&self, run: u64, succeeded: bool) {
        self.reply(run, if succeeded { Status::Succeeded } else { Status::Failed });
    }

    pub fn confirm_snapshot(&self, run: u64) {
        self.reply(run, Status::SnapshotTaken);
    }

    /// For a run that no kernel will wait for.
    pub fn confirm_never_joined(&self, run: u64) {
        self.reply(run, Status::NeverJoined);
    }

    fn reply(&self, run: u64, status: Status) {
        board::reply(self.word(REPLY), run, status);
    }

    /// Before any replay: whether the graph lacks the kernel that ends a run.
    pub(super) fn set_never_joined(&self, never: bool) {
        self.word(REPLY)
            .store(if never { Status::NeverJoined as u64 } else { 0 }, Ordering::Release);
    }

    pub fn is_never_joined(&self) -> bool {
        self.read(REPLY) % 4 == Status::NeverJoined as u64
    }

    /// The run that has rung with these low bits of its number.
    pub(super) fn run_of(&self, low_bits: u16) -> u64 {
        let latest = self.read(REQUEST);
        latest.saturating_sub(u64::from((latest as u16).wrapping_sub(low_bits)) + 1)
    }

    /// How many runs the GPU has skipped, or lost before they could ring.
    pub fn silent_runs(&self) -> u64 {
        self.read(SILENT)
    }

    pub(super) fn last_lost(&self) -> Option<u64> {
        self.read(LOST).checked_sub(1)
    }

    /// Whether the last run that rang awaits its answer. `None` if no run has come yet.
    pub(super) fn is_unanswered(&self) -> Option<bool> {
        let request = self.read(REQUEST);
        (request + self.silent_runs() > 0).then(|| request > 0 && self.read(REPLY) <= request * 4)
    }
}
