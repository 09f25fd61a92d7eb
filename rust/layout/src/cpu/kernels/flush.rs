//! Writes a block from scratch memory to the destination, row by row.
//!
//! Streaming stores are fast only for whole, aligned lines. So a row that the next panel goes on
//! with keeps its last bytes back, in a line of its own in scratch memory.

use super::CHUNK;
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
    rows_in_chunk: usize,
    /// Whether all rows start equally far into a line.
    rows_are_alike: bool,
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

/// Each row has room after it for garbage. An odd number of lines spreads the rows over the
/// cache's sets.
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
            rows_in_chunk: CHUNK.div_ceil(row_bytes),
            rows_are_alike: axes[in_row..].iter().all(|axis| axis.dst % LINE as isize == 0),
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
    /// `staged` is the first row of a block in scratch memory, `to` is that block's place, `carry`
    /// is `carry_bytes` that this block of every panel uses, and `ends` is true of the panels
    /// before and after it. All of them stay so until the block is written.
    #[inline(always)]
    pub unsafe fn start(
        &self,
        staged: *const u8,
        carry: *mut u8,
        to: *mut u8,
        ends: RowEnds,
    ) -> PendingFlush<'_> {
        let is_plain = self.streams
            && ends.repeated == 0
            && self.row_bytes <= CHUNK
            && self.row_bytes.is_multiple_of(LINE);
        let mode = if is_plain && self.rows_are_alike && to.addr().is_multiple_of(LINE) {
            FlushMode::Aligned
        } else if is_plain && ends.continues && ends.is_continued {
            FlushMode::Joined
        } else {
            FlushMode::Any
        };
        PendingFlush {
            flush: self,
            mode,
            staged,
            carry,
            to,
            ends,
            row: 0,
            done: ends.repeated,
            credit: 0,
        }
    }
}

#[derive(Clone, Copy)]
enum FlushMode {
    Aligned,
    Joined,
    Any,
}

/// A block on its way out.
#[derive(Clone, Copy)]
pub struct PendingFlush<'a> {
    flush: &'a Flush,
    mode: FlushMode,
    staged: *const u8,
    carry: *mut u8,
    to: *mut u8,
    ends: RowEnds,
    row: usize,
    /// Bytes of that row which are written.
    done: usize,
    /// Bytes that are due, or if negative were written early.
    credit: isize,
}

impl PendingFlush<'_> {
    /// Writes about a chunk more, and returns whether the block is done.
    ///
    /// # Safety
    /// The CPU has `V`.
    #[inline(always)]
    pub unsafe fn write<V: Vector>(&mut self) -> bool {
        // SAFETY: the caller's condition, and `start` chose the mode.
        unsafe {
            match self.mode {
                FlushMode::Aligned => self.write_rows::<V, false>(),
                FlushMode::Joined => self.write_rows::<V, true>(),
                FlushMode::Any => self.write_any::<V>(),
            }
        }
        self.row == self.flush.rows.len()
    }

    /// Short rows of whole lines, with no branch on their alignment. Most blocks of a large
    /// transpose are such.
    #[inline(always)]
    unsafe fn write_rows<V: Vector, const JOINED: bool>(&mut self) {
        let Flush { row_bytes, pitch, ref rows, rows_in_chunk, .. } = *self.flush;
        let (first, base) = (self.row, self.to);
        self.row = rows.len().min(first + rows_in_chunk);
        // SAFETY: as in `stream_run`, for rows that are aligned or else joined at both ends.
        unsafe {
            let (mut row, mut carry) =
                (self.staged.add(first * pitch), self.carry.add(first * LINE));
            for &offset in &rows[first..self.row] {
                let misalignment = if JOINED { base.offset(offset).addr() % LINE } else { 0 };
                let (from, to) = (row.sub(misalignment), base.offset(offset).sub(misalignment));
                let mut done = 0;
                if JOINED {
                    for at in parts::<V>() {
                        join::<V>(carry, from, misalignment, at).stream(to.add(at));
                        V::load(from.add(row_bytes + at)).store(carry.add(at));
                    }
                    done = LINE;
                }
                while done + 3 * LINE <= row_bytes {
                    stream_lines::<V, 3>(from.add(done), to.add(done));
                    done += 3 * LINE;
                }
                while done < row_bytes {
                    stream_lines::<V, 1>(from.add(done), to.add(done));
                    done += LINE;
                }
                (row, carry) = (row.add(pitch), carry.add(LINE));
            }
        }
    }

    #[inline(always)]
    unsafe fn write_any<V: Vector>(&mut self) {
        let PendingFlush { flush, staged, carry, to, ends, mut row, mut done, mut credit, .. } =
            *self;
        let Flush { row_bytes, pitch, ref rows, streams, .. } = *flush;
        let rows = &rows[..];
        credit += CHUNK as isize;
        while credit > 0 && row < rows.len() {
            // SAFETY: both rows hold `row_bytes`, and the staged one has a line on either side.
            unsafe {
                let (from, to) = (staged.add(row * pitch + done), to.offset(rows[row]).add(done));
                // A long row is cut between lines, so that none is written in part.
                let is_long = row_bytes - done > CHUNK + LINE;
                let count = if is_long { CHUNK - to.addr() % LINE } else { row_bytes - done };
                if streams {
                    stream_run::<V>(from, to, count, ends, carry.add(row * LINE));
                } else if count < LINE {
                    move_short(from, to, count);
                } else {
                    move_long::<V>(from, to, count);
                }
                credit -= count as isize;
                (row, done) = if is_long { (row, done + count) } else { (row + 1, ends.repeated) };
            }
        }
        (self.row, self.done, self.credit) = (row, done, credit);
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
fn parts<V: Vector>() -> impl Iterator<Item = usize> {
    (0..LINE / V::BYTES).map(|part| part * V::BYTES)
}

#[inline(always)]
unsafe fn stream_lines<V: Vector, const COUNT: usize>(from: *const u8, to: *mut u8) {
    keep_loop();
    for part in 0..COUNT * LINE / V::BYTES {
        // SAFETY: the caller's pointers are valid for the lines, and `to` is aligned.
        unsafe { V::load(from.add(part * V::BYTES)).stream(to.add(part * V::BYTES)) };
    }
}

/// The vector `at` bytes into a line whose first `count` bytes are in `carry`, and the rest in `from`.
#[inline(always)]
unsafe fn join<V: Vector>(carry: *const u8, from: *const u8, count: usize, at: usize) -> V {
    static MASKS: [[u8; LINE]; 2] = [[0; LINE], [0xff; LINE]];
    // SAFETY: the caller's pointers are valid for a line, and `count` is less than one.
    unsafe {
        let mask = V::load(MASKS.as_ptr().cast::<u8>().add(LINE - count + at));
        V::load(carry.add(at)).blend(V::load(from.add(at)), mask)
    }
}

/// Copies the whole lines of a run with streaming stores, and its ends as `ends` says.
///
/// # Safety
/// As for [`move_long`]. Where `ends` joins it to another run, `from` can be read a line further
/// on that side, and `carry` is the line that they hand over.
#[inline(always)]
pub unsafe fn stream_run<V: Vector>(
    mut from: *const u8,
    mut to: *mut u8,
    count: usize,
    ends: RowEnds,
    carry: *mut u8,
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
            stream_lines::<V, 1>(from, to);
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
