//! Writes a block from scratch memory to the destination, row by row.
//!
//! Streaming stores are fast only for whole, aligned lines. So a row that the next panel goes on
//! with keeps its last bytes back, in a line of its own in scratch memory.
//!
//! A flush that streams also prefetches, so that memory is being read while it is being written.

use super::Prefetcher;
use crate::cpu::blocks::{copy_offsets, count, destination_run};
use crate::cpu::simd::{LINE, Vector, move_short};
use crate::{Axes, Axis};

#[derive(Debug)]
pub struct Flush {
    /// Bytes in a row, which is contiguous in the destination.
    pub row_bytes: usize,
    /// Bytes between rows in scratch memory.
    pitch: usize,
    /// Where each row goes.
    rows: Vec<isize>,
    pub streams: bool,
}

/// How the rows of a block meet those of its neighbours.
#[derive(Clone, Copy, Default)]
pub struct RowEnds {
    /// Bytes at the start of each row that belong to the panel before.
    pub repeated: usize,
    /// Whether the panel before left its unfinished lines to this one.
    pub continues: bool,
    /// Whether the next panel will finish this one's lines.
    pub is_continued: bool,
}

/// Gives the distance between staged rows. Each row has room after it for garbage, and an odd
/// number of lines spreads the rows over the cache's sets.
fn pitch(row_bytes: usize) -> usize {
    ((row_bytes.div_ceil(LINE) + 1) | 1) * LINE
}

impl Flush {
    /// The block's axes with scratch memory as their destination, and the bytes of it they need.
    pub fn staged_axes(axes: &[Axis], itemsize: usize) -> (Axes, usize) {
        let (in_row, row_bytes) = destination_run(axes, itemsize);
        let (mut staged, mut stride) = (Axes::from_slice(axes), pitch(row_bytes));
        for axis in &mut staged[in_row..] {
            axis.dst = stride as isize;
            stride *= axis.extent;
        }
        (staged, stride)
    }

    /// Rough cycles for a block.
    pub fn cost(axes: &[Axis], itemsize: usize) -> f32 {
        let (in_row, row_bytes) = destination_run(axes, itemsize);
        40.0 + count(&axes[in_row..]) as f32 * (6.0 + row_bytes as f32 / 24.0)
    }

    pub fn new(axes: &[Axis], itemsize: usize, streams: bool) -> Flush {
        let (in_row, row_bytes) = destination_run(axes, itemsize);
        Flush {
            row_bytes,
            pitch: pitch(row_bytes),
            rows: copy_offsets(&axes[in_row..]).iter().map(|row| row.1).collect(),
            streams: streams && row_bytes >= LINE,
        }
    }

    /// Scratch memory for the unfinished lines of one block.
    pub fn carry_bytes(&self) -> usize {
        self.rows.len() * LINE
    }

    /// Asks for the lines that `run` will write only in part, which an ordinary store waits for.
    #[inline(always)]
    pub fn prefetch_ends<V: Vector>(&self, to: *mut u8, ends: RowEnds) {
        let partial = [(!ends.continues, ends.repeated), (!ends.is_continued, self.row_bytes)];
        for (_, end) in partial.into_iter().filter(|end| self.streams && end.0) {
            for &row in &self.rows {
                let address = to.wrapping_offset(row).wrapping_add(end);
                if !address.addr().is_multiple_of(LINE) {
                    // SAFETY: a prefetch takes any address.
                    unsafe { V::prefetch(address) };
                }
            }
        }
    }

    /// # Safety
    /// The CPU has `V`. `staged` is the first row of a block in scratch memory, `to` is that
    /// block's place, `carry` is `carry_bytes` that this block of every panel uses, and `ends` is
    /// true of the panels before and after it.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(
        &self,
        staged: *const u8,
        carry: *mut u8,
        to: *mut u8,
        ends: RowEnds,
        prefetcher: &mut Prefetcher,
    ) {
        let Flush { row_bytes, pitch, ref rows, streams } = *self;
        let is_joined =
            ends.continues && ends.is_continued && ends.repeated == 0 && row_bytes % LINE == 0;
        let count = row_bytes - ends.repeated;
        // SAFETY: both rows hold `row_bytes`, and the staged one has a line on either side.
        unsafe {
            V::enabled(
                #[inline(always)]
                move || {
                    // As local variables these stay in registers, which captured ones do not.
                    let (mut staged, mut carry, to, ends) = (staged, carry, to, ends);
                    let (count, pitch, is_joined, streams) = (count, pitch, is_joined, streams);
                    for &row in rows {
                        let (from, to) =
                            (staged.add(ends.repeated), to.offset(row).add(ends.repeated));
                        if is_joined {
                            stream_joined::<V>(from, to, count, carry, prefetcher);
                        } else if streams {
                            stream_run::<V>(from, to, count, ends, carry, prefetcher);
                        } else if count < LINE {
                            move_short(from, to, count);
                        } else {
                            move_long::<V>(from, to, count);
                        }
                        (staged, carry) = (staged.add(pitch), carry.add(LINE));
                    }
                },
            )
        }
    }
}

/// Keeps the compiler from unrolling a short loop, or turning it into a call.
#[inline(always)]
fn keep_loop() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// Copies at least a line, with aligned stores but for the first and the last.
///
/// # Safety
/// The CPU has `V`, and the pointers are valid for `count` bytes that do not overlap.
#[inline(always)]
pub unsafe fn move_long<V: Vector>(from: *const u8, to: *mut u8, count: usize) {
    let last = count - V::BYTES;
    // SAFETY: no vector starts after `last`.
    unsafe {
        V::load(from).store(to);
        let mut done = V::BYTES - to.addr() % V::BYTES;
        while done + LINE - V::BYTES < last {
            keep_loop();
            for at in parts::<V>() {
                V::load(from.add(done + at)).store(to.add(done + at));
            }
            done += LINE;
        }
        while done < last {
            keep_loop();
            V::load(from.add(done)).store(to.add(done));
            done += V::BYTES;
        }
        V::load(from.add(last)).store(to.add(last));
    }
}

/// Where each vector of a line starts.
#[inline(always)]
pub fn parts<V: Vector>() -> impl Iterator<Item = usize> {
    (0..LINE / V::BYTES).map(|part| part * V::BYTES)
}

/// # Safety
/// The CPU has `V`, the pointers are valid for a line, and `to` is aligned to one.
#[inline(always)]
pub unsafe fn stream_line<V: Vector>(from: *const u8, to: *mut u8) {
    keep_loop();
    for at in parts::<V>() {
        // SAFETY: the caller's conditions.
        unsafe { V::load(from.add(at)).stream(to.add(at)) };
    }
}

/// Gives the vector that lies `at` bytes into a joined line. That line takes its first `count`
/// bytes from `carry`, and the rest from the same places in `from`.
///
/// # Safety
/// The CPU has `V`, both pointers are valid for a line, and `count` is less than a line.
#[inline(always)]
pub unsafe fn join<V: Vector>(carry: *const u8, from: *const u8, count: usize, at: usize) -> V {
    static MASKS: [[u8; LINE]; 2] = [[0; LINE], [0xff; LINE]];
    // SAFETY: the caller's pointers are valid for a line, and `count` is less than one.
    unsafe {
        let mask = V::load(MASKS.as_ptr().cast::<u8>().add(LINE - count + at));
        V::load(carry.add(at)).blend(V::load(from.add(at)), mask)
    }
}

/// [`stream_run`] for whole lines' worth of bytes that are joined at both ends, with no branch on
/// their alignment. Most rows of a large transpose are such.
#[inline(always)]
unsafe fn stream_joined<V: Vector>(
    from: *const u8,
    to: *mut u8,
    count: usize,
    carry: *mut u8,
    prefetcher: &mut Prefetcher,
) {
    let misalignment = to.addr() % LINE;
    // SAFETY: as in `stream_run`.
    unsafe {
        let (from, to) = (from.sub(misalignment), to.sub(misalignment));
        for at in parts::<V>() {
            join::<V>(carry, from, misalignment, at).stream(to.add(at));
            V::load(from.add(count + at)).store(carry.add(at));
        }
        prefetcher.advance::<V>(LINE);
        for line in 1..count / LINE {
            stream_line::<V>(from.add(line * LINE), to.add(line * LINE));
            prefetcher.advance::<V>(LINE);
        }
    }
}

/// Copies the whole lines of a run with streaming stores, and its ends as `ends` says.
///
/// # Safety
/// As for [`move_long`]. Where `ends` joins it to another run, `from` can be read a line further
/// on that side, and `carry` is the line that they hand over.
#[inline(always)]
unsafe fn stream_run<V: Vector>(
    mut from: *const u8,
    mut to: *mut u8,
    count: usize,
    ends: RowEnds,
    carry: *mut u8,
    prefetcher: &mut Prefetcher,
) {
    // SAFETY: `to` moves from the start of its line at the earliest up to `end`, and `from` with
    // it. It is aligned once the head is done, unless nothing is left.
    unsafe {
        let (end, misalignment) = (to.add(count), to.addr() % LINE);
        if misalignment > 0 && ends.continues {
            (from, to) = (from.sub(misalignment), to.sub(misalignment));
            let is_whole = misalignment + count >= LINE;
            for at in parts::<V>() {
                let line = join::<V>(carry, from, misalignment, at);
                if is_whole { line.stream(to.add(at)) } else { line.store(carry.add(at)) }
            }
            if !is_whole {
                if !ends.is_continued {
                    move_short(carry, to, misalignment + count);
                }
                return;
            }
            (from, to) = (from.add(LINE), to.add(LINE));
        } else if misalignment > 0 {
            let head = count.min(LINE - misalignment);
            move_short(from, to, head);
            (from, to) = (from.add(head), to.add(head));
        }
        while to.wrapping_add(LINE) <= end {
            stream_line::<V>(from, to);
            prefetcher.advance::<V>(LINE);
            (from, to) = (from.add(LINE), to.add(LINE));
        }
        if to < end && ends.is_continued {
            for at in parts::<V>() {
                V::load(from.add(at)).store(carry.add(at));
            }
        } else if to < end {
            move_short(from, to, end.offset_from_unsigned(to));
        }
    }
}
