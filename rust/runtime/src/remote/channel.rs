//! Messages between two processes. A channel is a buffer and a word that says whose turn it is.
//! Only the side whose turn it is touches the buffer, and a long message goes in several turns.

use std::cell::UnsafeCell;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::io::{pread, pwrite};
use rustix::thread::futex;

use super::arena::Arena;
use super::pages::{Extent, Pages, shortage};
use crate::settings;
use crate::threads::wait::{self, INTERRUPT_PERIOD};

/// Each worker of the parent can be in one call, and this is the most workers there can be.
pub(super) const MAX_CHANNELS: usize = 1024;
const CHANNEL_BYTES: usize = 1 << 16;
const CAPACITY: usize = CHANNEL_BYTES - 16;

// The bits of a channel's `turn`.
const CHILDS_TURN: u32 = 1;
/// The side that waits for its turn is asleep, and must be woken.
const ASLEEP: u32 = 1 << 1;
/// The child will not answer on this channel again.
const ABANDONED: u32 = 1 << 2;
const CLOSED: u32 = 1 << 30;

/// Only the first channel spins for long, so that many streams do not mean many spinning threads.
const BRIEF_SPIN: Duration = Duration::from_micros(50);
/// How long the parent spins for an answer. After that, the delay of a wake-up no longer matters.
const ANSWER_SPIN: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Parent,
    Child,
}

#[repr(C)]
struct Channel {
    turn: AtomicU32,
    /// How many bytes of the message are still to be received, including those in `bytes`.
    remaining: UnsafeCell<usize>,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

const _: () = assert!(size_of::<Channel>() == CHANNEL_BYTES);

/// One child's channels, followed by the count of those that are open. A page takes memory only
/// once it is touched.
pub(super) struct Channels(Pages);

impl Channels {
    const NBYTES: usize = (MAX_CHANNELS + 1) * CHANNEL_BYTES;

    /// In the parent: makes new channels, and writes their place where the next child will look.
    pub fn create(arena: &Arena) -> Result<Channels> {
        let (extent, pages) = arena.map(|space| space.take_zeroed(Channels::NBYTES), 1)?;
        pwrite(&arena.file, &extent.start.to_ne_bytes(), 0).map_err(shortage(extent.nbytes))?;
        Ok(Channels(pages))
    }

    /// In the child: maps the channels that the parent made for it.
    pub fn find(file: &OwnedFd) -> Result<Channels> {
        let mut start = [0; size_of::<usize>()];
        pread(file, &mut start, 0)?;
        let extent = Extent { start: usize::from_ne_bytes(start), nbytes: Channels::NBYTES };
        Pages::map(file, extent).map(Channels)
    }

    fn get(&self, index: usize) -> &Channel {
        assert!(index <= MAX_CHANNELS);
        // SAFETY: it lies in the mapping, any bits are valid, and every field is a cell.
        unsafe { &*(self.0.address as *const Channel).add(index) }
    }

    fn count(&self) -> &AtomicU32 {
        &self.get(MAX_CHANNELS).turn
    }

    /// Has the child serve one more channel, and returns its index. Calls must not overlap each
    /// other or `close`.
    pub fn open(&self) -> Option<usize> {
        let index = self.count().load(Acquire) as usize;
        (index < MAX_CHANNELS).then(|| {
            self.count().fetch_add(1, Release);
            wake(self.count());
            index
        })
    }

    /// Ends every wait, in both processes, for good.
    pub fn close(&self) {
        let count = (self.count().fetch_or(CLOSED, AcqRel) & !CLOSED) as usize;
        wake(self.count());
        for channel in (0..count.min(MAX_CHANNELS)).map(|index| self.get(index)) {
            channel.turn.fetch_or(CLOSED, Release);
            wake(&channel.turn);
        }
    }

    pub fn is_abandoned(&self, index: usize) -> bool {
        self.get(index).turn.load(Acquire) & ABANDONED != 0
    }

    /// Sleeps until a channel has been opened. Returns false once they are closed.
    pub fn wait_until_open(&self, index: usize) -> bool {
        loop {
            let count = self.count().load(Acquire);
            if count as usize > index {
                return count & CLOSED == 0;
            }
            _ = futex::wait(self.count(), futex::Flags::empty(), count, None);
        }
    }
}

fn wake(word: &AtomicU32) {
    _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// One side's end of a channel. Each side has at most one.
pub(super) struct End {
    pub index: usize,
    side: Side,
    spin: Duration,
    /// Whether the parent's last answer took too long to spin for. It then sleeps for the next at
    /// once: where cores are scarce, a spinning thread waits for its turn, and a woken one does not.
    expects_slow_answer: bool,
    /// The message that is being sent. Once it has gone, this collects the one that is received.
    message: Vec<u8>,
    /// The size of the incoming message, if there was no memory for it. Its pieces are then
    /// dropped.
    lost: Option<usize>,
    /// How much of the message has gone, or `None` while receiving.
    sent: Option<usize>,
}

impl End {
    pub fn new(index: usize, side: Side) -> Result<End> {
        let spin = match (index, side) {
            (0, Side::Child) => Duration::MAX,
            (0, Side::Parent) => ANSWER_SPIN,
            _ => BRIEF_SPIN,
        };
        let spin = spin.min(settings()?.spin);
        Ok(End {
            index,
            side,
            spin,
            expects_slow_answer: false,
            message: Vec::new(),
            lost: None,
            sent: None,
        })
    }

    /// Starts a message, for the caller to write. It must be this side's turn.
    pub fn compose(&mut self) -> &mut Vec<u8> {
        self.sent = Some(0);
        self.clear();
        &mut self.message
    }

    pub fn clear(&mut self) {
        self.lost = None;
        self.message.clear();
        self.message.shrink_to(CAPACITY);
    }

    pub fn received(&self) -> Result<&[u8]> {
        self.lost.map_or(Ok(&self.message), |nbytes| Err(shortage(nbytes)("out of memory")))
    }

    /// Sends the composed message as the last one on this channel. It must fit in one turn.
    pub fn abandon(mut self, channels: &Channels) {
        let channel = channels.get(self.index);
        channel.turn.fetch_or(ABANDONED, Release);
        self.take_turn(channel);
    }

    /// Sends what was composed, if anything, and receives the other side's message. Returns false
    /// if the channel is closed. After an interruption, calling it again goes on from there.
    pub fn round_trip(&mut self, channels: &Channels) -> Result<bool> {
        let (channel, start) = (channels.get(self.index), Instant::now());
        while self.wait_for_turn(&channel.turn)? {
            if self.take_turn(channel) {
                self.expects_slow_answer =
                    self.side == Side::Parent && start.elapsed() > ANSWER_SPIN;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sends or receives one piece, and passes the turn. If the piece completes the other side's
    /// message, this keeps the turn and returns true.
    fn take_turn(&mut self, channel: &Channel) -> bool {
        // SAFETY: it is this side's turn, so the other leaves both fields alone until `pass`.
        let (remaining, bytes) =
            unsafe { (&mut *channel.remaining.get(), &mut *channel.bytes.get()) };
        if let Some(sent) = self.sent {
            *remaining = self.message.len() - sent;
            let length = CAPACITY.min(*remaining);
            bytes[..length].copy_from_slice(&self.message[sent..][..length]);
            self.sent = (length < *remaining).then_some(sent + length);
            if self.sent.is_none() {
                self.clear();
            }
        } else {
            match self.lost.is_none() && self.message.try_reserve_exact(*remaining).is_ok() {
                true => self.message.extend_from_slice(&bytes[..CAPACITY.min(*remaining)]),
                false => _ = self.lost.get_or_insert(*remaining),
            }
            if *remaining <= CAPACITY {
                return true;
            }
        }
        pass(&channel.turn);
        false
    }

    fn wait_for_turn(&self, turn: &AtomicU32) -> Result<bool> {
        let is_mine = |word: u32| (word & CHILDS_TURN != 0) == (self.side == Side::Child);
        let is_over = |word: u32| is_mine(word) || word & CLOSED != 0;
        let period = futex::Timespec { tv_sec: 0, tv_nsec: INTERRUPT_PERIOD.as_nanos() as _ };
        let period = (self.side == Side::Parent).then_some(&period);
        let spin = if self.expects_slow_answer { Duration::ZERO } else { self.spin };
        wait::spin(spin, || is_over(turn.load(Acquire)));
        loop {
            match turn
                .fetch_update(AcqRel, Acquire, |word| (!is_over(word)).then_some(word | ASLEEP))
            {
                // An answer that came before the child's end still counts.
                Err(word) => {
                    return Ok(is_mine(word) && (word & CLOSED == 0 || self.takes_answer()));
                }
                Ok(word) => {
                    if futex::wait(turn, futex::Flags::empty(), word | ASLEEP, period).is_err() {
                        wait::check_interrupt()?;
                    }
                }
            }
        }
    }

    fn takes_answer(&self) -> bool {
        self.side == Side::Parent && self.sent.is_none()
    }
}

fn pass(turn: &AtomicU32) {
    let before = turn.fetch_update(AcqRel, Acquire, |word| Some((word ^ CHILDS_TURN) & !ASLEEP));
    if before.is_ok_and(|word| word & ASLEEP != 0) {
        wake(turn);
    }
}
