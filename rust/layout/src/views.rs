//! Other layouts over the same bytes: slices, new shapes and new element sizes.

use std::ops::Range;

use anyhow::Result;
use smallvec::smallvec;

use crate::{Layout, Shape, Strides, Tuple, fail, require};

/// A part of an array: bytes from the array's first element to the part's, and its layout.
pub type Part = (isize, Layout);

/// `index` as a position below `count`. A negative one counts from the end.
fn position(index: isize, count: usize) -> Option<usize> {
    let position = if index < 0 { index + count as isize } else { index };
    usize::try_from(position).ok().filter(|&position| position < count)
}

impl Layout {
    fn axis(&self, axis: isize) -> Result<usize> {
        let Some(axis) = position(axis, self.rank()) else {
            let (shape, rank) = (Tuple(self.shape()), self.rank());
            fail!(Index, "axis {axis} is out of bounds for shape {shape}; keep it below {rank}");
        };
        Ok(axis)
    }

    /// The layout after a change to its shape and strides.
    fn edited(&self, edit: impl FnOnce(&mut Shape, &mut Strides)) -> Result<Layout> {
        let (mut shape, mut strides) = (self.shape().into(), self.strides().into());
        edit(&mut shape, &mut strides);
        Layout::new(&shape, &strides, self.itemsize())
    }

    /// One position of an axis, which goes. A negative axis or index counts from the end.
    pub fn select(&self, axis: isize, index: isize) -> Result<Part> {
        let axis = self.axis(axis)?;
        let extent = self.shape()[axis];
        let Some(index) = position(index, extent) else {
            fail!(Index, "index {index} is out of bounds for axis {axis}; its extent is {extent}");
        };
        Ok((index as isize * self.strides()[axis], self.without_axis(axis)))
    }

    /// Every `step`th position of `range` along an axis. A negative step begins at the last.
    pub fn slice(&self, axis: isize, range: Range<isize>, step: isize) -> Result<Part> {
        let (axis, Range { start, end }) = (self.axis(axis)?, range);
        let (extent, stride) = (self.shape()[axis], self.strides()[axis]);
        require!(step != 0, Value, "step is 0; give a positive or a negative one");
        require!(
            0 <= start && start <= end && end as usize <= extent,
            Index,
            "the range {start} to {end} is not within axis {axis} of shape {}; keep \
             0 <= start <= stop <= {extent}",
            Tuple(self.shape())
        );
        let length = ((end - start) as usize).div_ceil(step.unsigned_abs());
        let first = if step > 0 { start } else { end - 1 };
        let layout = self.edited(|shape, strides| {
            shape[axis] = length;
            // Only a step that is taken is known not to overflow.
            strides[axis] *= if length > 1 { step } else { 1 };
        })?;
        Ok((if length == 0 { 0 } else { first * stride }, layout))
    }

    /// With an axis of extent 1 before `axis`, which is at most the rank.
    pub fn with_new_axis(&self, axis: usize) -> Result<Layout> {
        self.edited(|shape, strides| {
            shape.insert(axis, 1);
            strides.insert(axis, 0);
        })
    }

    /// The same elements in C order in another shape, of which one extent may be -1. As in NumPy,
    /// any axis can be split, and axes can be merged where one steps over all of the next.
    pub fn reshaped(&self, extents: &[isize]) -> Result<Layout> {
        let dense = Layout::dense(&self.complete_shape(extents)?, self.itemsize())?;
        if self.is_dense() {
            return Ok(dense);
        }
        let old = self.shape().iter().zip(self.strides()).rev();
        let mut old = old.filter(|&(&extent, _)| extent > 1);
        let mut strides: Strides = smallvec![0; dense.rank()];
        // The evenly spaced elements that new axes have yet to take, and their spacing.
        let (mut run, mut step) = (1, self.itemsize() as isize);
        for (&extent, stride) in dense.shape().iter().zip(&mut strides).rev() {
            while run % extent != 0 {
                let (&next, &next_step) = old.next().expect("the counts are equal");
                require!(
                    run == 1 || step.checked_mul(run as isize) == Some(next_step),
                    Value,
                    "shape {} with strides {} is not dense along the axes that shape {} merges; \
                     copy it with contiguous first",
                    Tuple(self.shape()),
                    Tuple(self.strides()),
                    Tuple(extents)
                );
                (run, step) = (run * next, if run == 1 { next_step } else { step });
            }
            *stride = step;
            // It can overflow only once the run is used up, and then it is replaced.
            (run, step) = (run / extent, step.saturating_mul(extent as isize));
        }
        Layout::new(dense.shape(), &strides, self.itemsize())
    }

    /// `extents` with its -1 filled in, if it holds as many elements as this layout.
    fn complete_shape(&self, extents: &[isize]) -> Result<Shape> {
        let mut negative = extents.iter().filter(|&&extent| extent < 0);
        require!(
            matches!((negative.next(), negative.next()), (None | Some(-1), None)),
            Value,
            "the shape {} is not valid; no extent may be negative, except for one -1",
            Tuple(extents)
        );
        let product = |shape: &Shape| shape.iter().try_fold(1usize, |all, &n| all.checked_mul(n));
        let mut shape: Shape = extents.iter().map(|extent| extent.unsigned_abs()).collect();
        let known = product(&shape).unwrap_or(0);
        let unknown = extents.iter().position(|&extent| extent < 0);
        if let (Some(axis), 1..) = (unknown, known) {
            shape[axis] = self.count() / known;
        }
        require!(
            product(&shape) == Some(self.count()) && (unknown.is_none() || known > 0),
            Value,
            "shape {} cannot become {}; give a shape of {} elements",
            Tuple(self.shape()),
            Tuple(extents),
            self.count()
        );
        Ok(shape)
    }

    /// The same bytes as elements of another size, which changes the last axis, as in
    /// `numpy.ndarray.view`. A single element counts as an axis of one.
    pub fn reinterpreted(&self, itemsize: usize) -> Result<Layout> {
        if itemsize == self.itemsize() {
            return Ok(self.clone());
        }
        let (mut shape, mut strides): (Shape, Strides) =
            (self.shape().into(), self.strides().into());
        let (extent, stride) = (shape.pop().unwrap_or(1), strides.pop());
        require!(
            extent == 1 || self.is_empty() || stride == Some(self.itemsize() as isize),
            Value,
            "the last axis of shape {} with strides {} is not dense, so its elements cannot change \
             size; copy it with contiguous first",
            Tuple(self.shape()),
            Tuple(self.strides())
        );
        let row = extent * self.itemsize();
        require!(
            row.is_multiple_of(itemsize),
            Value,
            "the {row} bytes along the last axis of shape {} are not a whole number of \
             {itemsize}-byte elements; this reinterprets bytes, and converts no values",
            Tuple(self.shape())
        );
        shape.push(row / itemsize);
        strides.push(itemsize as isize);
        Layout::new(&shape, &strides, itemsize)
    }
}
