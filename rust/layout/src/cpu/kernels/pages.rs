//! Moves pages: the slices of a selection, where each slice is one run of bytes on both sides.
//!
//! A page can be as short as a few cache lines, so it gets no blocks and no tables. The hardware
//! cannot guess where the next page lies, so each page prefetches a later one while it is copied.

use std::ops::{Range, RangeInclusive};

use super::Source;
use super::flush::{join, move_long, parts, stream_line};
use crate::cpu::simd::{LINE, Vector, move_short};

/// The sizes of page that this kernel takes. Longer pages would be prefetched too early.
pub const PAGE_BYTES: RangeInclusive<usize> = LINE..=64 << 10;
/// The prefetches run at least this many bytes ahead of the copy.
const LEAD: usize = 4096;
/// Shorter pages are prefetched backwards, which measures faster. A likely reason is that the
/// hardware follows rising addresses past the page's end, and so reads much that is not needed.
const SHORT_PAGE: usize = 1024;

/// One place in a page, in the source and in the destination.
type Place = (*const u8, *mut u8);

/// Copies the page that starts at `page(number)`, for each of `numbers`. With `streams`, whole
/// lines are written past the caches.
///
/// # Safety
/// The CPU has `V`. Each page has `size` bytes on both sides, which is at least a line. The
/// sources lie in `array`, and no destination overlaps a source.
#[inline(always)]
pub unsafe fn move_pages<V: Vector>(
    array: Source,
    numbers: Range<usize>,
    page: impl Fn(usize) -> Place,
    size: usize,
    streams: bool,
) {
    let (ahead, last) = (LEAD.div_ceil(size), numbers.end.saturating_sub(1));
    let mut previous_end = None;
    // SAFETY: every copy stays within its page, and a prefetch takes any address.
    unsafe {
        for number in numbers {
            let (from, to) = page(number);
            let (later_from, later_to) = page(last.min(number + ahead));
            V::prefetch(later_from);
            if !streams {
                // A small copy may be in the caches already, where more prefetches only cost time.
                V::prefetch(later_from.add(LINE));
                move_long::<V>(from, to, size);
                continue;
            }
            V::prefetch(later_from.add(size - 1));
            if later_to != to.wrapping_add(ahead * size) {
                // A store to part of a line waits for that line, and holds up the stores behind it.
                for end in [later_to, later_to.add(size)] {
                    if !end.addr().is_multiple_of(LINE) {
                        V::prefetch(end);
                    }
                }
            }
            write_seam::<V>(array, previous_end, Some((from, to)));
            let head = to.addr().wrapping_neg() % LINE;
            for line in 0..(size - head) / LINE {
                let at = head + line * LINE;
                let later = if size < SHORT_PAGE {
                    (size - 1).saturating_sub((line + 1) * LINE)
                } else {
                    at + LINE
                };
                V::prefetch(later_from.add(later));
                stream_line::<V>(from.add(at), to.add(at));
            }
            previous_end = Some((from.add(size), to.add(size)));
        }
        write_seam::<V>(array, previous_end, None);
    }
}

/// Writes the bytes that fill no whole line, before the `end` of one page and from the `start` of
/// the next. Where the two pages meet in the destination, those bytes are streamed as one line.
///
/// # Safety
/// As for [`move_pages`], whose pages these are.
#[inline(always)]
unsafe fn write_seam<V: Vector>(array: Source, end: Option<Place>, start: Option<Place>) {
    let tail = end.map_or(0, |(_, to)| to.addr() % LINE);
    let head = start.map_or(0, |(_, to)| to.addr().wrapping_neg() % LINE);
    // SAFETY: `tail` and `head` are less than a page. The join reads beyond both pages, and so
    // runs only where those bytes are in the array too.
    unsafe {
        if let (Some((end_from, end_to)), Some((start_from, start_to))) = (end, start)
            && tail > 0
            && end_to == start_to
            && end_from.wrapping_add(head) <= array.end
            && start_from.wrapping_sub(tail) >= array.start
        {
            for at in parts::<V>() {
                join::<V>(end_from.sub(tail), start_from.sub(tail), tail, at)
                    .stream(end_to.sub(tail).add(at));
            }
            return;
        }
        if let Some((from, to)) = end.filter(|_| tail > 0) {
            move_short(from.sub(tail), to.sub(tail), tail);
        }
        if let Some((from, to)) = start.filter(|_| head > 0) {
            move_short(from, to, head);
        }
    }
}
