//! Moves one item at a time and writes nothing else, so it suits any strides and any item size.

use std::hint::black_box;

use super::flush::{move_long, stream_line};
use super::{CHUNK, Prefetcher, Source};
use crate::cpu::blocks::{copy_offsets, count};
use crate::cpu::simd::{LINE, Vector, move_ends, move_short};
use crate::{Axes, Axis};

const SINGLE: Axis = Axis::new(1, 0, 0);

#[derive(Debug)]
pub struct Items {
    itemsize: usize,
    inner: Axis,
    outer: Vec<(isize, isize)>,
    /// The offset of the block's highest item in the source.
    highest: isize,
    /// Items between two reports to the prefetcher.
    group: usize,
    streams: bool,
}

/// The axis of the inner loop: the destination's first, unless that is short.
fn inner_axis(axes: &[Axis], itemsize: usize) -> Option<usize> {
    let long_enough = |axis: &Axis| axis.extent >= 12 || itemsize >= LINE;
    if axes.first().is_some_and(long_enough) {
        return Some(0);
    }
    (0..axes.len()).rev().max_by_key(|&index| axes[index].extent)
}

/// Whether the inner loop repeats one item along a gapless run, which vector stores can do.
fn is_fill(inner: Axis, itemsize: usize) -> bool {
    (inner.src, inner.dst) == (0, itemsize as isize) && matches!(itemsize, 1 | 2 | 4 | 8 | 16)
}

/// Whether an item of an odd size can take one move of the next power of two, in place of two
/// shorter moves. The extra bytes land on the next item of the run, which then overwrites them.
fn can_round_up(inner: Axis, itemsize: usize) -> bool {
    inner.dst == itemsize as isize && itemsize < 32 && !itemsize.is_power_of_two()
}

/// Streams the whole lines of an item of several. Its ends come last, when their lines have arrived:
/// a store that waits for one holds up all stores behind it.
#[inline(always)]
unsafe fn stream_item<V: Vector>(
    from: *const u8,
    to: *mut u8,
    size: usize,
    prefetcher: &mut Prefetcher,
) {
    let (head, tail) = (to.addr().wrapping_neg() % LINE, (to.addr() + size) % LINE);
    let ends = [(0, head), (size - tail, tail)].into_iter().filter(|end| end.1 > 0);
    // SAFETY: the caller's pointers are valid for `size` bytes, and lines start after the head.
    unsafe {
        for (start, _) in ends.clone() {
            V::prefetch(to.add(start));
        }
        for chunk in (head..size - tail).step_by(CHUNK) {
            prefetcher.advance::<V>(CHUNK);
            for line in (chunk..(size - tail).min(chunk + CHUNK)).step_by(LINE) {
                stream_line::<V>(from.add(line), to.add(line));
            }
        }
        for (start, count) in ends {
            move_short(from.add(start), to.add(start), count);
        }
    }
}

impl Items {
    /// Rough cycles for a block.
    pub fn cost(axes: &[Axis], itemsize: usize) -> f32 {
        let one_move = itemsize.is_power_of_two() && itemsize <= 32;
        let inner = inner_axis(axes, itemsize).map_or(SINGLE, |index| axes[index]);
        let moves = if is_fill(inner, itemsize) {
            0.0
        } else if one_move {
            1.0
        } else if can_round_up(inner, itemsize) {
            1.0 + 6.0 / inner.extent as f32
        } else {
            2.8
        };
        count(axes) as f32 * (moves + itemsize as f32 / 32.0 + 8.0 / inner.extent as f32)
    }

    /// With `streams`, items longer than a chunk bypass the caches.
    pub fn new(axes: &[Axis], itemsize: usize, streams: bool) -> Items {
        let mut outer = Axes::from_slice(axes);
        let inner = inner_axis(axes, itemsize).map_or(SINGLE, |index| outer.remove(index));
        Items {
            itemsize,
            inner,
            outer: copy_offsets(&outer),
            highest: axes.iter().map(|axis| (axis.extent as isize - 1) * axis.src.max(0)).sum(),
            group: (CHUNK / itemsize).max(1),
            streams,
        }
    }

    /// # Safety
    /// As for [`super::Kernel::run`].
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self, source: Source, to: *mut u8, prefetcher: &mut Prefetcher) {
        let (from, size) = (source.start, self.itemsize);
        let fills = is_fill(self.inner, size);
        let rounds_up = can_round_up(self.inner, size) && source.holds(self.highest, 2 * size);
        macro_rules! each {
            ($unrolled:literal, |$from:ident, $to:ident, $prefetcher:pat_param| $body:expr) => {
                self.each::<V, $unrolled>(
                    self.inner.extent,
                    from,
                    to,
                    prefetcher,
                    #[inline(always)]
                    |$from, $to, $prefetcher| $body,
                )
            };
        }
        // SAFETY: each arm moves exactly `size` bytes between the places of one item, except those
        // for which `rounds_up` has checked that there is room.
        unsafe {
            match size {
                1 if fills => self.fill::<V, 1>(from, to, prefetcher),
                2 if fills => self.fill::<V, 2>(from, to, prefetcher),
                4 if fills => self.fill::<V, 4>(from, to, prefetcher),
                8 if fills => self.fill::<V, 8>(from, to, prefetcher),
                16 if fills => self.fill::<V, 16>(from, to, prefetcher),
                1 => each!(true, |from, to, _| from.copy_to_nonoverlapping(to, 1)),
                2 => each!(true, |from, to, _| from.copy_to_nonoverlapping(to, 2)),
                4 => each!(true, |from, to, _| from.copy_to_nonoverlapping(to, 4)),
                8 => each!(true, |from, to, _| from.copy_to_nonoverlapping(to, 8)),
                16 => each!(true, |from, to, _| from.copy_to_nonoverlapping(to, 16)),
                32 => each!(false, |from, to, _| from.copy_to_nonoverlapping(to, 32)),
                3 if rounds_up => self.round_up::<V, 4>(from, to, prefetcher),
                5..8 if rounds_up => self.round_up::<V, 8>(from, to, prefetcher),
                9..16 if rounds_up => self.round_up::<V, 16>(from, to, prefetcher),
                17..32 if rounds_up => self.round_up::<V, 32>(from, to, prefetcher),
                3 => each!(false, |from, to, _| move_ends::<2>(from, to, size)),
                5..8 => each!(false, |from, to, _| move_ends::<4>(from, to, size)),
                9..16 => each!(false, |from, to, _| move_ends::<8>(from, to, size)),
                17..32 => each!(false, |from, to, _| move_ends::<16>(from, to, size)),
                33..LINE => each!(false, |from, to, _| move_ends::<32>(from, to, size)),
                LINE..=CHUNK => each!(false, |from, to, _| move_long::<V>(from, to, size)),
                _ if self.streams => each!(false, |from, to, prefetcher| {
                    stream_item::<V>(from, to, size, prefetcher)
                }),
                // Not the C library's copy: at these sizes it can be several times slower on AMD CPUs.
                _ if prefetcher.is_idle() => {
                    each!(false, |from, to, _| move_long::<V>(from, to, size))
                }
                _ => each!(false, |from, to, prefetcher| {
                    for start in (0..size).step_by(CHUNK) {
                        let start = start.min(size - LINE);
                        let count = CHUNK.min(size - start);
                        move_long::<V>(from.add(start), to.add(start), count);
                        prefetcher.advance::<V>(count);
                    }
                }),
            }
        }
    }

    #[inline(always)]
    unsafe fn fill<V: Vector, const SIZE: usize>(
        &self,
        from: *const u8,
        to: *mut u8,
        prefetcher: &mut Prefetcher,
    ) {
        let bytes = self.inner.extent * SIZE;
        // SAFETY: the CPU has `V`. Each run holds `bytes`, and a vector starts at one of its items.
        unsafe {
            V::enabled(
                #[inline(always)]
                move || {
                    for &(src_offset, dst_offset) in &self.outer {
                        let item = from.offset(src_offset).cast::<[u8; SIZE]>().read();
                        let items = [item; LINE];
                        let (vector, to) = (V::load(items.as_ptr().cast()), to.offset(dst_offset));
                        if bytes < V::BYTES {
                            vector.store_start(to, bytes);
                        } else {
                            vector.store(to);
                            let aligned = (V::BYTES - to.addr() % V::BYTES) / SIZE * SIZE;
                            for at in (aligned..bytes - V::BYTES).step_by(V::BYTES) {
                                vector.store(to.add(at));
                            }
                            vector.store(to.add(bytes - V::BYTES));
                        }
                        prefetcher.advance::<V>(bytes);
                    }
                },
            )
        }
    }

    /// Moves `SIZE` bytes for each item but the last of its run; see [`can_round_up`].
    #[inline(always)]
    unsafe fn round_up<V: Vector, const SIZE: usize>(
        &self,
        from: *const u8,
        to: *mut u8,
        prefetcher: &mut Prefetcher,
    ) {
        let (Axis { extent, src, dst, .. }, size) = (self.inner, self.itemsize);
        let last = extent as isize - 1;
        // SAFETY: the caller has checked that the source goes on for `SIZE` bytes from every item.
        // `SIZE` is less than two items, so no move leaves its run. The extra bytes that a move reads
        // may be the destination's, so the two ranges may overlap.
        unsafe {
            self.each::<V, true>(
                extent - 1,
                from,
                to,
                prefetcher,
                #[inline(always)]
                |from, to, _| from.copy_to(to, SIZE),
            );
            for &(src_offset, dst_offset) in &self.outer {
                let from = from.offset(src_offset + last * src);
                move_short(from, to.offset(dst_offset + last * dst), size);
            }
        }
    }

    /// Calls `move_item` for the first `extent` items of each run. It leaves the prefetcher to
    /// `move_item` where an item is longer than a chunk.
    #[inline(always)]
    unsafe fn each<V: Vector, const UNROLLED: bool>(
        &self,
        extent: usize,
        from: *const u8,
        to: *mut u8,
        prefetcher: &mut Prefetcher,
        move_item: impl Fn(*const u8, *mut u8, &mut Prefetcher),
    ) {
        // SAFETY: the CPU has `V`, and the closure only calls `move_item` on the block's items.
        unsafe {
            V::enabled(
                #[inline(always)]
                move || {
                    let Axis { src, dst, .. } = self.inner;
                    let group = if prefetcher.is_idle() { extent } else { self.group };
                    let size = if self.itemsize > CHUNK { 0 } else { self.itemsize };
                    // Seen through, these become a chain of additions, and so one item a cycle.
                    let [two, three, four] =
                        black_box([2, 3, 4].map(|it| (src.wrapping_mul(it), dst.wrapping_mul(it))));
                    for &(src_offset, dst_offset) in &self.outer {
                        let (mut from, mut to) = (from.offset(src_offset), to.offset(dst_offset));
                        let mut left = extent;
                        while left > 0 {
                            let count = left.min(group);
                            let fours = if UNROLLED { count / 4 } else { 0 };
                            for _ in 0..fours {
                                for (src, dst) in [(0, 0), (src, dst), two, three] {
                                    move_item(from.offset(src), to.offset(dst), prefetcher);
                                }
                                (from, to) =
                                    (from.wrapping_offset(four.0), to.wrapping_offset(four.1));
                            }
                            for _ in 4 * fours..count {
                                move_item(from, to, prefetcher);
                                (from, to) = (from.wrapping_offset(src), to.wrapping_offset(dst));
                            }
                            prefetcher.advance::<V>(count * size);
                            left -= count;
                        }
                    }
                },
            )
        }
    }
}
