//! Where an array's elements lie, relative to its first one.

use std::fmt;
use std::ops::Range;

use anyhow::Result;
use smallvec::{SmallVec, smallvec};

use crate::{fail, require};

pub const MAX_RANK: usize = 64;

pub type Shape = SmallVec<[usize; 4]>;
pub type Strides = SmallVec<[isize; 4]>;

/// A shape with strides in bytes. Its size and its span are known to fit an `isize`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Shape,
    strides: Strides,
    itemsize: usize,
}

/// As `SmallVec::from_slice`, whose call of `memcpy` costs far more than a few moves.
#[inline]
fn copy_of<T: Copy + Default>(items: &[T]) -> SmallVec<[T; 4]> {
    if items.len() > 4 {
        return SmallVec::from_slice(items);
    }
    let inline = std::array::from_fn(|index| items.get(index).copied().unwrap_or_default());
    SmallVec::from_buf_and_len(inline, items.len())
}

impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Layout {
        Layout { shape: copy_of(&self.shape), strides: copy_of(&self.strides), ..*self }
    }
}

impl Layout {
    pub fn new(shape: &[usize], strides: &[isize], itemsize: usize) -> Result<Layout> {
        check_size(shape, itemsize)?;
        require!(
            shape.len() == strides.len(),
            Value,
            "shape {} and strides {} differ in length; give one stride for each axis",
            Tuple(shape),
            Tuple(strides)
        );
        let span = shape.iter().zip(strides).try_fold(itemsize, |span, (extent, stride)| {
            span.checked_add(extent.saturating_sub(1).checked_mul(stride.unsigned_abs())?)
        });
        require!(
            span.is_some_and(|span| isize::try_from(span).is_ok()),
            Value,
            "the span of shape {} with strides {} overflows 63 bits; use smaller strides",
            Tuple(shape),
            Tuple(strides)
        );
        Ok(Layout { shape: copy_of(shape), strides: copy_of(strides), itemsize })
    }

    /// C order with no gaps.
    pub fn dense(shape: &[usize], itemsize: usize) -> Result<Layout> {
        check_size(shape, itemsize)?;
        Ok(Self::packed(copy_of(shape), itemsize))
    }

    /// The same shape in C order with no gaps.
    pub fn to_dense(&self) -> Layout {
        Self::packed(copy_of(&self.shape), self.itemsize)
    }

    /// The same shape with every stride zero: one element seen everywhere.
    pub fn to_broadcast(&self) -> Layout {
        Layout { strides: smallvec![0; self.rank()], ..self.clone() }
    }

    /// As `numpy.broadcast_to`: axes of extent 1, and new leading ones, repeat their elements.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Layout> {
        let mut own = self.shape.iter().zip(&self.strides).rev();
        let (mut strides, mut fits): (Strides, _) = (smallvec![0; shape.len()], true);
        for ((stride, extent), own) in strides.iter_mut().zip(shape).rev().zip(&mut own) {
            fits &= own.0 == extent || *own.0 == 1;
            *stride = if *own.0 == 1 { 0 } else { *own.1 };
        }
        require!(
            fits && own.len() == 0,
            Value,
            "shape {} does not broadcast to {}; counted from the last axis, each extent must be \
             equal or 1",
            Tuple(&self.shape),
            Tuple(shape)
        );
        Layout::new(shape, &strides, self.itemsize)
    }

    /// Undoes broadcasting: an axis with stride zero keeps one element.
    pub fn without_repeats(&self) -> Layout {
        let axes = self.shape.iter().zip(&self.strides);
        let shape = axes.map(|(&extent, &stride)| if stride == 0 { extent.min(1) } else { extent });
        Layout { shape: shape.collect(), ..self.clone() }
    }

    /// The same strides with another extent along one axis.
    pub fn with_extent(&self, axis: usize, extent: usize) -> Result<Layout> {
        let mut shape = self.shape.clone();
        shape[axis] = extent;
        Layout::new(&shape, &self.strides, self.itemsize)
    }

    /// One slice along an axis, which stays with extent 1.
    pub fn first_slice(&self, axis: usize) -> Layout {
        let mut slice = self.clone();
        slice.shape[axis] = self.shape[axis].min(1);
        slice
    }

    /// One slice along an axis, without that axis.
    pub fn without_axis(&self, axis: usize) -> Layout {
        let mut slice = self.clone();
        slice.shape.remove(axis);
        slice.strides.remove(axis);
        slice
    }

    fn packed(shape: Shape, itemsize: usize) -> Layout {
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut step = itemsize;
        for (stride, &extent) in strides.iter_mut().zip(&shape).rev() {
            *stride = step as isize;
            step *= extent.max(1);
        }
        Layout { shape, strides, itemsize }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub fn itemsize(&self) -> usize {
        self.itemsize
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn nbytes(&self) -> usize {
        self.count() * self.itemsize
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the elements lie in C order with no gaps.
    pub fn is_dense(&self) -> bool {
        let mut step = self.itemsize;
        self.is_empty()
            || self.shape.iter().zip(&self.strides).rev().all(|(&extent, &stride)| {
                let fits = extent == 1 || stride == step as isize;
                step *= extent;
                fits
            })
    }

    /// The bytes between the lowest and the highest element, relative to the first.
    pub fn span(&self) -> Range<isize> {
        if self.is_empty() {
            return 0..0;
        }
        let mut span = 0..self.itemsize as isize;
        for (&extent, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (extent as isize - 1) * stride;
            *(if reach < 0 { &mut span.start } else { &mut span.end }) += reach;
        }
        span
    }

    /// Reorders the axes as `numpy.transpose` does; `None` reverses them.
    pub fn transposed(&self, axes: Option<&[isize]>) -> Result<Layout> {
        let rank = self.rank();
        let mut result = self.clone();
        let Some(axes) = axes else {
            result.shape.reverse();
            result.strides.reverse();
            return Ok(result);
        };
        require!(
            axes.len() == rank,
            Value,
            "axes {} do not match an array of rank {rank}; name every axis once",
            Tuple(axes)
        );
        let mut seen = 0u64;
        for (position, &axis) in axes.iter().enumerate() {
            let index = if axis < 0 { axis + rank as isize } else { axis } as usize;
            require!(
                index < rank,
                Value,
                "axis {axis} is out of range for an array of rank {rank}; use -{rank} to {}",
                rank - 1
            );
            require!(
                seen & 1 << index == 0,
                Value,
                "axis {axis} repeats in {}; name every axis once",
                Tuple(axes)
            );
            seen |= 1 << index;
            result.shape[position] = self.shape[index];
            result.strides[position] = self.strides[index];
        }
        Ok(result)
    }
}

fn check_size(shape: &[usize], itemsize: usize) -> Result<()> {
    require!(
        shape.len() <= MAX_RANK,
        Value,
        "rank {} is above the limit of {MAX_RANK}; merge some axes",
        shape.len()
    );
    match shape.iter().try_fold(itemsize, |bytes, &extent| bytes.checked_mul(extent.max(1))) {
        Some(bytes) if isize::try_from(bytes).is_ok() => Ok(()),
        _ => fail!(
            Value,
            "the size of shape {} with {itemsize}-byte elements overflows 63 bits; \
             use a smaller shape",
            Tuple(shape)
        ),
    }
}

/// Shows a slice as Python shows a tuple.
pub struct Tuple<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for Tuple<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self.0.iter().map(T::to_string).collect();
        write!(f, "({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
    }
}
