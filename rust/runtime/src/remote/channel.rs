//! Messages between two processes. A channel is a buffer and a word that says whose turn it is.
//! Only the side whose turn it is touches the buffer, and a long message goes in several turns.

use std::cell::UnsafeCell;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

use anyhow::Result;
use rustix::io::{pread, pwrite};
use rustix::thread::futex;

use super::arena::Arena;
use super::pages::{Extent, Pages, shortage};
use crate::settings;
use crate::threads::wait::{self, INTERRUPT_PERIOD};

/// As many as there can be workers.
pub(super) const MAX_CHANNELS: usize = 1024;
const CHANNEL_BYTES: usize = 1 << 16;
const CAPACITY: usize = CHANNEL_BYTES - 16;

const CHILDS_TURN: u32 = 1;
const ASLEEP: u32 = 1 << 1;
/// The child will not answer on this channel again.
const ABANDONED: u32 = 1 << 2;
const CLOSED: u32 = 1 << 30;

/// Only the first channel spins for long, so that many streams do not mean many spinning threads.
const BRIEF_SPIN: Duration = Duration::from_micros(50);
/// Being woken costs little beside a function that takes this long.
const ANSWER_SPIN: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Parent,
    Child,
}

#[repr(C)]
struct Channel {
    turn: AtomicU32,
    /// How much of the message is left, from the start of `bytes` on.
    remaining: UnsafeCell<usize>,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

const _: () = assert!(size_of::<Channel>() == CHANNEL_BYTES);

/// The channels, then how many are in use. A page takes memory only once it is touched.
pub(super) struct Channels(Pages);

impl Channels {
    const NBYTES: usize = (MAX_CHANNELS + 1) * CHANNEL_BYTES;

    /// New channels, for the next child to find.
    pub fn create(arena: &Arena) -> Result<Channels> {
        let (extent, pages) = arena.extend(Channels::NBYTES, 1)?;
        pwrite(&arena.file, &extent.start.to_ne_bytes(), 0).map_err(shortage(extent.nbytes))?;
        Ok(Channels(pages))
    }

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
    /// The message to send, which the one that is received replaces.
    message: Vec<u8>,
    /// The size of a message that is being received with no memory to keep it in.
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
        Ok(End { index, side, spin, message: Vec::new(), lost: None, sent: None })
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

    /// Sends what was composed, which fits one turn, as the last message on this channel.
    pub fn abandon(mut self, channels: &Channels) {
        let channel = channels.get(self.index);
        channel.turn.fetch_or(ABANDONED, Release);
        self.take_turn(channel);
    }

    /// Sends what was composed, if anything, and receives the other side's message. Returns false
    /// if the channel is closed. After an interruption, calling it again goes on from there.
    pub fn exchange(&mut self, channels: &Channels) -> Result<bool> {
        let channel = channels.get(self.index);
        while self.wait_for_turn(&channel.turn)? {
            if self.take_turn(channel) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves one piece. Returns true, and keeps the turn, if that ends the other side's message.
    fn take_turn(&mut self, channel: &Channel) -> bool {
        // SAFETY: it is this side's turn, so the other leaves the two alone until `pass`.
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
        wait::spin(self.spin, || is_over(turn.load(Acquire)));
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
