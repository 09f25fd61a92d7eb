//! The words through which one call's kernels and the host talk. `Mailbox` in `doorbell.cu` has the
//! same layout, and says what each word holds.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use super::board::{self, Status};
use crate::{Buffer, Place};

const REPLY: usize = 0;
const GATE: usize = 64;
// Only the kernel writes the rest, so they lie on a cache line of their own.
const REQUEST: usize = 128;
const SKIPPED: usize = 136;
const LOST: usize = 144;
const LOST_UNRUNG: usize = 152;

/// Why a kernel stopped waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GaveUp {
    /// Not even the host's watchdog replied.
    HostSilent,
    /// A replay waited too long for an earlier one on another stream.
    Overlapping,
}

impl fmt::Display for GaveUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            GaveUp::HostSilent => {
                "the process was stopped (by Ctrl-Z or a debugger, say) or got no CPU for longer \
                 than max_stall, so the GPU went on without it; pass spin=False to have the GPU \
                 wait for a stopped process, or raise max_stall"
            }
            GaveUp::Overlapping => {
                "two replays of it overlapped on different streams, and the later one waited for \
                 the earlier for longer than max_stall; replay them on one stream, or raise \
                 max_stall"
            }
        })
    }
}

/// The header of a call's staging. Its methods count runs from 0, and its words from 1.
#[derive(Clone)]
pub(crate) struct Mailbox(Buffer);

impl Mailbox {
    pub const NBYTES: usize = 256;

    /// Takes over the first [`Mailbox::NBYTES`] of `staging`, which nothing else may touch.
    pub fn new(staging: Buffer) -> Mailbox {
        assert!(staging.place() != Place::Device && staging.nbytes() >= Mailbox::NBYTES);
        assert!(staging.address().is_multiple_of(16));
        let mailbox = Mailbox(staging);
        for offset in [REPLY, GATE, REQUEST, SKIPPED, LOST, LOST_UNRUNG] {
            mailbox.word(offset).store(0, Ordering::Release);
        }
        mailbox
    }

    pub(super) fn address(&self) -> usize {
        self.0.address()
    }

    /// The address of the gate, which is open while it is zero.
    pub(super) fn gate(&self) -> usize {
        self.address() + GATE
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: `new` has checked that this is aligned host memory, and only atomics touch it.
        unsafe { AtomicU64::from_ptr((self.0.address() + offset) as *mut u64) }
    }

    fn read(&self, offset: usize) -> u64 {
        self.word(offset).load(Ordering::Acquire)
    }

    /// Publishes a run's staged results, and lets its stream go on.
    pub fn answer(&self, run: u64, succeeded: bool) {
        self.reply(run, if succeeded { Status::Succeeded } else { Status::Failed });
        // If this is a late answer to a lost run, it may open the gate for a later run. That does
        // no harm, because the launch behind the gate waits for its own answer.
        self.word(GATE).store(0, Ordering::Release);
    }

    /// Tells a run's kernel that the host has copied the call's host arrays.
    pub fn confirm_snapshot(&self, run: u64) {
        self.reply(run, Status::SnapshotTaken);
    }

    /// Replies to a run whose graph has no join, so that no kernel will wait for an answer.
    pub fn confirm_never_joined(&self, run: u64) {
        self.reply(run, Status::NeverJoined);
    }

    fn reply(&self, run: u64, status: Status) {
        board::reply(self.word(REPLY), run, status);
    }

    /// Records whether the graph lacks the launch that ends a run. Call it before any replay.
    pub(super) fn set_never_joined(&self, never: bool) {
        self.word(REPLY)
            .store(if never { Status::NeverJoined as u64 } else { 0 }, Ordering::Release);
    }

    pub fn is_never_joined(&self) -> bool {
        self.read(REPLY) % 4 == Status::NeverJoined as u64
    }

    /// The last run that has rung, whether or not the host has taken that ring yet.
    pub fn last_rung(&self) -> Option<u64> {
        self.read(REQUEST).checked_sub(1)
    }

    /// Returns the run that a ring stands for. A ring has room for only 16 bits of its number.
    pub(super) fn run_of(&self, low_bits: u16) -> u64 {
        let latest = self.read(REQUEST);
        latest.saturating_sub(u64::from((latest as u16).wrapping_sub(low_bits)) + 1)
    }

    /// How many runs never rang, because the GPU skipped them or lost them first.
    pub fn silent_runs(&self) -> u64 {
        self.read(SKIPPED) + self.read(LOST_UNRUNG)
    }

    /// The last run that the GPU gave up on, and why.
    pub fn last_lost(&self) -> Option<(u64, GaveUp)> {
        let word = self.read(LOST);
        let why = if word.is_multiple_of(2) { GaveUp::HostSilent } else { GaveUp::Overlapping };
        Some(((word / 2).checked_sub(1)?, why))
    }

    /// Whether the last run that rang awaits its answer. It is `None` until a run has come.
    pub(super) fn is_unanswered(&self) -> Option<bool> {
        let request = self.read(REQUEST);
        (request + self.silent_runs() > 0).then(|| request > 0 && self.read(REPLY) <= request * 4)
    }
}
