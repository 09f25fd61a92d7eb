//! Builds each vector of the destination from a few windows of the source, by byte shuffles.
//!
//! This is the kernel for narrow axes: three planes of an image are three windows, and so is every
//! third byte of its pixels. Reversed, stepped and broadcast axes are patterns of the same kind.

use super::{CHUNK, Prefetcher, Source, Target};
use crate::cpu::blocks::{copy_offsets, count, destination_run};
use crate::cpu::simd::{InstructionSet, LINE, SKIP, Vector, Window};
use crate::{Axes, Axis};

/// The numbers of windows that have a loop. Others are rounded up with windows that give nothing.
const WINDOW_COUNTS: [usize; 8] = [1, 2, 3, 4, 6, 8, 12, 16];

#[derive(Debug)]
pub struct Shuffle {
    /// Where each window starts, rising, and which of its bytes goes to each place.
    windows: Vec<(isize, [u8; LINE])>,
    /// The axis along which the pattern repeats, and how many of its indices one vector covers.
    along: Axis,
    step: usize,
    /// The axes outside `along`. In a stage they are walked upwards, so garbage is always
    /// overwritten.
    outer: Axes,
    outer_offsets: Vec<(isize, isize)>,
    /// The bytes of a vector to store, unless all may be.
    mask: Option<u64>,
    /// Whether it is to stream, and its stores are whole lines that lie whole lines apart.
    pub streams: bool,
}

impl Shuffle {
    /// Plans the kernel without its largest table, and gives its rough cycles for a block. Returns
    /// `None` where a vector would need too many windows.
    pub fn sketch(
        axes: &[Axis],
        itemsize: usize,
        target: Target,
        set: &InstructionSet,
    ) -> Option<(Shuffle, f32)> {
        let usable = match target {
            Target::Stage => &axes[..destination_run(axes, itemsize).0],
            _ => axes,
        };
        let position = usable.iter().rposition(|axis| axis.dst as usize <= set.window)?;
        let along = axes[position];
        let step = along.extent.min(set.window / along.dst as usize);
        let mut pattern = Axes::from_slice(&axes[..=position]);
        pattern[position].extent = step;

        let mut items = copy_offsets(&pattern);
        items.sort_unstable();
        let mut windows: Vec<(isize, [u8; LINE])> = Vec::new();
        let mut mask = 0;
        for (src, dst) in items {
            if dst as usize + itemsize > set.window {
                return None;
            }
            if windows.last().is_none_or(|last| (src - last.0) as usize + itemsize > set.window) {
                windows.push((src, [SKIP; LINE]));
            }
            let (start, indices) = windows.last_mut()?;
            for byte in 0..itemsize {
                indices[dst as usize + byte] = ((src - *start) as usize + byte) as u8;
                mask |= 1u64 << (dst as usize + byte);
            }
        }
        let rounded = WINDOW_COUNTS.into_iter().find(|&count| count >= windows.len())?;
        windows.resize(rounded, (windows.last()?.0, [SKIP; LINE]));

        let outer = Axes::from_slice(&axes[position + 1..]);
        let lanes = set.window as f32 / 16.0;
        let mask =
            (target != Target::Stage && mask.count_ones() < set.window as u32).then_some(mask);
        let store = (0.4 + 0.6 * lanes).max(1.5) + mask.map_or(0.0, |_| set.masked_store_cost);
        let vector = store + rounded as f32 * set.shuffle_cost.max(0.5 * lanes);
        let cost = count(&outer) as f32 * (10.0 + along.extent.div_ceil(step) as f32 * vector);
        let streams = target == Target::Stream
            && mask.is_none()
            && step * along.dst as usize == LINE
            && along.extent.is_multiple_of(step)
            && outer.iter().all(|axis| axis.dst % LINE as isize == 0);
        Some((
            Shuffle { windows, along, step, outer, outer_offsets: Vec::new(), mask, streams },
            cost,
        ))
    }

    pub fn with_tables(self) -> Shuffle {
        Shuffle { outer_offsets: copy_offsets(&self.outer), ..self }
    }

    /// # Safety
    /// As for [`super::Kernel::run`].
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self, source: Source, to: *mut u8, prefetcher: &mut Prefetcher) {
        macro_rules! dispatch {
            ($($count:literal)+) => {
                match self.windows.len() {
                    $($count => V::enabled(#[inline(always)] move || {
                        self.run_with::<V, V::Window, $count>(source, to, prefetcher)
                    }),)+
                    _ => unreachable!("the count of windows was rounded"),
                }
            };
        }
        // SAFETY: the caller's conditions, with the right count.
        unsafe { dispatch!(1 2 3 4 6 8 12 16) }
    }

    #[inline(always)]
    unsafe fn run_with<V: Vector, W: Window, const COUNT: usize>(
        &self,
        source: Source,
        to: *mut u8,
        prefetcher: &mut Prefetcher,
    ) {
        let (Axis { extent, src, dst, .. }, step) = (self.along, self.step as isize);
        // The last vector is moved back, so that every window starts at an item of the block.
        let (leading, last) = ((extent - 1) / self.step, extent as isize - step);
        let (group, vector_bytes) = (CHUNK / W::BYTES, (step * dst) as usize);
        // The bytes of a row's last group of vectors.
        let rest = extent * dst as usize - leading.saturating_sub(1) / group * group * vector_bytes;
        // SAFETY: a window starts in the array, and is read in place only if it ends there too.
        // A vector covers items of the block alone, or is masked, or has room in a stage.
        unsafe {
            let mut windows = [(0, W::load(self.windows[0].1.as_ptr())); COUNT];
            for (window, (start, indices)) in windows.iter_mut().zip(&self.windows[..COUNT]) {
                *window = (*start, W::load(indices.as_ptr()));
            }
            let (mask, streams) = (self.mask, self.streams && to.addr().is_multiple_of(LINE));
            let highest = windows[COUNT - 1].0;
            for &(src_offset, dst_offset) in &self.outer_offsets {
                let (from, to) = (source.start.offset(src_offset), to.offset(dst_offset));
                if !source.holds(src_offset + highest + last * src.max(0), W::BYTES) {
                    self.run_near_end::<W>(Source { start: from, ..source }, to);
                    continue;
                }
                let (mut index, mut left) = (0, leading);
                loop {
                    let count = left.min(group);
                    left -= count;
                    prefetcher.advance::<V>(if left > 0 { count * vector_bytes } else { rest });
                    for _ in 0..count {
                        let vector = build(from.offset(index * src), &windows);
                        store(vector, to.offset(index * dst), mask, streams);
                        index += step;
                    }
                    if left == 0 {
                        break;
                    }
                }
                store(
                    build(from.offset(last * src), &windows),
                    to.offset(last * dst),
                    mask,
                    streams,
                );
            }
        }
    }

    /// Runs the pattern along its axis once, and checks every window against the array's end.
    #[cold]
    unsafe fn run_near_end<W: Window>(&self, source: Source, to: *mut u8) {
        let Axis { extent, src, dst, .. } = self.along;
        // SAFETY: as in `run_with`.
        unsafe {
            W::enabled(
                #[inline(always)]
                move || {
                    for index in (0..extent).step_by(self.step) {
                        let index = index.min(extent - self.step) as isize;
                        let mut vector = W::load([0; LINE].as_ptr());
                        for (start, indices) in &self.windows {
                            let offset = index * src + start;
                            let window = match source.holds(offset, W::BYTES) {
                                true => W::load(source.start.offset(offset)),
                                false => W::load(source.padded_line(offset).as_ptr()),
                            };
                            vector = vector.merge(window, W::load(indices.as_ptr()));
                        }
                        store(vector, to.offset(index * dst), self.mask, false);
                    }
                },
            )
        }
    }
}

#[inline(always)]
unsafe fn store<W: Window>(vector: W, to: *mut u8, mask: Option<u64>, streams: bool) {
    // SAFETY: the caller's pointer is valid for the bytes that are stored, and aligned to stream.
    unsafe {
        match mask {
            Some(mask) => vector.store_masked(to, mask),
            None if streams => vector.stream(to),
            None => vector.store(to),
        }
    }
}

#[inline(always)]
unsafe fn build<W: Window, const COUNT: usize>(
    from: *const u8,
    windows: &[(isize, W); COUNT],
) -> W {
    // SAFETY: the caller has checked that every window lies in the array.
    unsafe {
        let mut vector = W::load(from.offset(windows[0].0)).pick(windows[0].1);
        for &(start, indices) in &windows[1..] {
            vector = vector.merge(W::load(from.offset(start)), indices);
        }
        vector
    }
}
