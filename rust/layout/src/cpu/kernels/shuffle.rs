//! Builds each vector of the destination from a few windows of the source, by byte shuffles.
//!
//! This is the kernel for narrow axes: three planes of an image are three windows, and so is every
//! third byte of its pixels. Reversed, stepped and broadcast axes are patterns of the same kind.

use super::{CHUNK, Pipeline, Source};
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
    /// The axes outside it. They rise in scratch memory, so garbage is always overwritten.
    outer: Axes,
    outer_offsets: Vec<(isize, isize)>,
}

impl Shuffle {
    /// The kernel without its largest table, and rough cycles for a block. `None` where a vector
    /// would need too many windows.
    pub fn sketch(axes: &[Axis], itemsize: usize, set: &InstructionSet) -> Option<(Shuffle, f32)> {
        let (in_row, _) = destination_run(axes, itemsize);
        let position = axes[..in_row].iter().rposition(|axis| axis.dst as usize <= set.window)?;
        let along = axes[position];
        let step = along.extent.min(set.window / along.dst as usize);
        let mut pattern = Axes::from_slice(&axes[..=position]);
        pattern[position].extent = step;

        let mut items = copy_offsets(&pattern);
        items.sort_unstable();
        let mut windows: Vec<(isize, [u8; LINE])> = Vec::new();
        for (src, dst) in items {
            if windows.last().is_none_or(|last| (src - last.0) as usize + itemsize > set.window) {
                windows.push((src, [SKIP; LINE]));
            }
            let (start, indices) = windows.last_mut()?;
            for byte in 0..itemsize {
                indices[dst as usize + byte] = ((src - *start) as usize + byte) as u8;
            }
        }
        let rounded = WINDOW_COUNTS.into_iter().find(|&count| count >= windows.len())?;
        windows.resize(rounded, (windows.last()?.0, [SKIP; LINE]));

        let outer = Axes::from_slice(&axes[position + 1..]);
        let lanes = set.window as f32 / 16.0;
        let vector = 0.4 + 0.6 * lanes + rounded as f32 * set.shuffle_cost.max(0.5 * lanes);
        let cost = count(&outer) as f32 * (6.0 + along.extent.div_ceil(step) as f32 * vector);
        Some((Shuffle { windows, along, step, outer, outer_offsets: Vec::new() }, cost))
    }

    pub fn with_tables(self) -> Shuffle {
        Shuffle { outer_offsets: copy_offsets(&self.outer), ..self }
    }

    /// # Safety
    /// As for [`super::Kernel::run`].
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self, source: Source, to: *mut u8, pipeline: &mut Pipeline) {
        macro_rules! dispatch {
            ($($count:literal)+) => {
                match self.windows.len() {
                    $($count => V::enabled(#[inline(always)] move || {
                        self.run_with::<V, V::Window, $count>(source, to, pipeline)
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
        pipeline: &mut Pipeline,
    ) {
        let (Axis { extent, src, dst, .. }, step) = (self.along, self.step as isize);
        // The last vector is moved back, so that every window starts at an item of the block.
        let (leading, last) = ((extent - 1) / self.step, extent as isize - step);
        // SAFETY: a window starts in the array, and is read in place only if it ends there too.
        // A vector starts in a row of scratch memory, which has room for it after its end.
        unsafe {
            let mut windows = [(0, W::load(self.windows[0].1.as_ptr())); COUNT];
            for (window, (start, indices)) in windows.iter_mut().zip(&self.windows[..COUNT]) {
                *window = (*start, W::load(indices.as_ptr()));
            }
            let highest = windows[COUNT - 1].0;
            for &(src_offset, dst_offset) in &self.outer_offsets {
                let (from, to) = (source.start.offset(src_offset), to.offset(dst_offset));
                if !source.holds(src_offset + highest + last * src.max(0), W::BYTES) {
                    self.run_near_end::<W>(Source { start: from, ..source }, to);
                    continue;
                }
                let (mut index, mut left) = (0, leading);
                while left > 0 {
                    let count = left.min(CHUNK / W::BYTES);
                    for _ in 0..count {
                        build(from.offset(index * src), &windows).store(to.offset(index * dst));
                        index += step;
                    }
                    pipeline.advance::<V>(count * (step * dst) as usize);
                    left -= count;
                }
                pipeline.advance::<V>((extent - index as usize) * dst as usize);
                build(from.offset(last * src), &windows).store(to.offset(last * dst));
            }
        }
    }

    /// The pattern along its axis once, with every window checked against the array's end.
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
                        vector.store(to.offset(index * dst));
                    }
                },
            )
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
