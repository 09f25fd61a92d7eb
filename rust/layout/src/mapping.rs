//! A pair of layouts reduced to the fewest axes that describe the same copy.

use std::ops::{Add, Mul};

use smallvec::SmallVec;

use crate::Layout;

/// One loop of a copy, with its strides in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Axis {
    pub extent: usize,
    pub src: isize,
    pub dst: isize,
    /// Zero unless a conversion's scale is an array that varies along this axis.
    pub scale: isize,
    /// Zero unless a conversion's bias is an array that varies along this axis.
    pub bias: isize,
}

impl Axis {
    /// An axis of a plain copy.
    pub const fn new(extent: usize, src: isize, dst: isize) -> Axis {
        Axis { extent, src, dst, scale: 0, bias: 0 }
    }

    /// From one index to the next.
    #[inline(always)]
    pub fn strides(&self) -> Offsets {
        Offsets { src: self.src, dst: self.dst, scale: self.scale, bias: self.bias }
    }
}

pub type Axes = SmallVec<[Axis; 6]>;

/// A distance in bytes in each of a copy's arrays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offsets {
    pub src: isize,
    pub dst: isize,
    pub scale: isize,
    pub bias: isize,
}

impl Add for Offsets {
    type Output = Offsets;

    #[inline(always)]
    fn add(self, other: Offsets) -> Offsets {
        let (src, dst) = (self.src + other.src, self.dst + other.dst);
        Offsets { src, dst, scale: self.scale + other.scale, bias: self.bias + other.bias }
    }
}

impl Mul<isize> for Offsets {
    type Output = Offsets;

    #[inline(always)]
    fn mul(self, times: isize) -> Offsets {
        let (src, dst) = (self.src * times, self.dst * times);
        Offsets { src, dst, scale: self.scale * times, bias: self.bias * times }
    }
}

/// Where each element of a copy comes from and goes to. Both planners start from this.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    /// Innermost first: destination strides are positive and rise. Every extent is above 1, and no
    /// two neighbours could be one axis. A single element has no axes.
    pub axes: Axes,
    /// Bytes from the source's first element to the element that the loops start at.
    pub src_offset: isize,
    /// Bytes from the destination's first element to the one that the loops start at, which has its
    /// lowest address.
    pub dst_offset: isize,
    pub scale_offset: isize,
    pub bias_offset: isize,
    /// Bytes in an element of the destination.
    pub itemsize: usize,
    /// Bytes in an element of the source. It differs from `itemsize` only in a conversion.
    pub src_itemsize: usize,
}

impl Mapping {
    /// The layouts have equal shapes, and are not empty.
    pub fn new(from: &Layout, to: &Layout) -> Mapping {
        Mapping::with_factors(from, to, [None; 2])
    }

    /// As [`Mapping::new`], for a conversion. `factors` has a stride for each axis, for the scale
    /// and for the bias, where they are arrays.
    pub fn with_factors(from: &Layout, to: &Layout, factors: [Option<&[isize]>; 2]) -> Mapping {
        debug_assert!(from.shape() == to.shape() && !from.is_empty());
        let (mut origin, mut axes) = (Offsets::default(), Axes::new());
        for (index, &extent) in to.shape().iter().enumerate().rev().filter(|axis| *axis.1 > 1) {
            let [scale, bias] = factors.map(|strides| strides.map_or(0, |strides| strides[index]));
            let mut strides =
                Offsets { src: from.strides()[index], dst: to.strides()[index], scale, bias };
            if strides.dst < 0 {
                origin = origin + strides * (extent as isize - 1);
                strides = strides * -1;
            }
            let Offsets { src, dst, scale, bias } = strides;
            axes.push(Axis { extent, src, dst, scale, bias });
        }
        axes.sort_unstable_by_key(|axis| axis.dst);
        Mapping {
            src_offset: origin.src,
            dst_offset: origin.dst,
            scale_offset: origin.scale,
            bias_offset: origin.bias,
            src_itemsize: from.itemsize(),
            ..Mapping::of_axes(axes, to.itemsize())
        }
    }

    /// A copy along axes that are in the destination's order already, merged where they can be.
    pub fn of_axes(mut axes: Axes, itemsize: usize) -> Mapping {
        axes.dedup_by(|outer, inner| {
            let strides = |axis: &Axis| [axis.src, axis.dst, axis.scale, axis.bias];
            let onward = strides(inner).map(|stride| stride.checked_mul(inner.extent as isize));
            let merges = onward == strides(outer).map(Some);
            if merges {
                inner.extent *= outer.extent;
            }
            merges
        });
        Mapping { axes, itemsize, src_itemsize: itemsize, ..Mapping::default() }
    }

    /// Makes an innermost axis that has no gaps on either side part of the element, so that
    /// `itemsize` is the longest run that moves as it is. A dense copy is left with no axes.
    /// A conversion has no such runs.
    pub fn with_runs_as_items(mut self) -> Mapping {
        let size = self.itemsize as isize;
        if self.axes.first().is_some_and(|axis| axis.src == size && axis.dst == size) {
            self.itemsize *= self.axes.remove(0).extent;
            self.src_itemsize = self.itemsize;
        }
        self
    }

    /// Where the loops start.
    pub fn origin(&self) -> Offsets {
        let (src, dst) = (self.src_offset, self.dst_offset);
        Offsets { src, dst, scale: self.scale_offset, bias: self.bias_offset }
    }

    /// Bytes that are written.
    pub fn nbytes(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent).product::<usize>() * self.itemsize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_are_dropped_flipped_sorted_and_merged() {
        let from = Layout::new(&[5, 1, 3, 4], &[2, 999, 40, 10], 2).unwrap();
        let to = Layout::new(&[5, 1, 3, 4], &[-24, 7, 8, 2], 2).unwrap();
        let mapping = Mapping::new(&from, &to);
        let expected = [Axis::new(12, 10, 2), Axis::new(5, -2, 24)];
        assert_eq!(mapping.axes[..], expected);
        assert_eq!((mapping.src_offset, mapping.dst_offset), (8, -96));
    }

    #[test]
    fn a_dense_copy_is_one_item() {
        let layout = Layout::dense(&[3, 4, 5], 4).unwrap().transposed(None).unwrap();
        let mapping = Mapping::new(&layout, &layout).with_runs_as_items();
        assert_eq!((mapping.axes.len(), mapping.itemsize), (0, 240));
    }
}
