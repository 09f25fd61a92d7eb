//! Cuts a copy into pieces that fit staging memory. The *near* array is in the GPU that does the
//! copy. The *far* one is across a bus, so each piece is a stretch of it in its own order.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::{Layout, Shape, Strides};

/// Parts of an axis that are a multiple of this keep the near array's alignment.
const ALIGNED_PART: usize = 32;

/// The pieces of one copy. All but the last along the axis that is cut have one shape.
pub struct Route {
    /// The axes stand in the far array's order, outermost first.
    axes: SmallVec<[RouteAxis; 6]>,
    far_shift: isize,
    near_shift: isize,
    itemsize: usize,
}

#[derive(Clone, Copy)]
struct RouteAxis {
    extent: usize,
    /// A piece has this extent along the axis.
    part: usize,
    far: isize,
    near: isize,
}

pub struct Piece {
    /// The shifts are the bytes from each array's first element to the piece's first element.
    pub far_shift: isize,
    pub near_shift: isize,
    /// An axis along which the far array repeats has extent 1 here, so nothing travels twice.
    pub far: Layout,
    pub near: Layout,
}

impl Piece {
    /// Whether some far element stands for several near ones.
    pub fn repeats(&self) -> bool {
        self.far.count() < self.near.count()
    }

    /// The layout that the far elements have once they lie densely in staging, broadcast to the
    /// shape of the near ones.
    pub fn staged(&self) -> Layout {
        let dense = self.far.to_dense();
        let axes = dense.shape().iter().zip(dense.strides());
        let strides: Strides =
            axes.map(|(&extent, &step)| if extent > 1 { step } else { 0 }).collect();
        part_of_a_layout(self.near.shape(), &strides, dense.itemsize())
    }
}

impl Route {
    /// The layouts have equal shapes and item sizes, and are not empty. A piece has at most
    /// `most_bytes` of the far array, or one element.
    pub fn new(far: &Layout, near: &Layout, most_bytes: usize) -> Route {
        let itemsize = far.itemsize();
        let mut route = Route { axes: SmallVec::new(), far_shift: 0, near_shift: 0, itemsize };
        for ((&extent, &far), &near) in far.shape().iter().zip(far.strides()).zip(near.strides()) {
            if extent == 1 {
                continue;
            }
            if far < 0 {
                route.far_shift += (extent as isize - 1) * far;
                route.near_shift += (extent as isize - 1) * near;
            }
            let near = if far < 0 { -near } else { near };
            route.axes.push(RouteAxis { extent, part: extent, far: far.abs(), near });
        }
        route.axes.sort_by_key(|axis| Reverse(axis.far));
        let mut room = most_bytes / itemsize;
        for axis in route.axes.iter_mut().rev().filter(|axis| axis.far != 0) {
            if room < axis.extent {
                let aligned = room / ALIGNED_PART * ALIGNED_PART;
                axis.part = if aligned > 0 { aligned } else { room.max(1) };
            }
            room /= axis.extent;
        }
        route
    }

    /// The first piece is the largest. If it is dense in the far array, so are the others.
    pub fn piece(&self, mut index: usize) -> Piece {
        let (mut far_shift, mut near_shift) = (self.far_shift, self.near_shift);
        let mut shape: Shape = self.axes.iter().map(|axis| axis.part).collect();
        for (axis, part) in self.axes.iter().zip(&mut shape).rev() {
            let parts = axis.extent.div_ceil(axis.part);
            let start = index % parts * axis.part;
            index /= parts;
            *part = axis.part.min(axis.extent - start);
            far_shift += start as isize * axis.far;
            near_shift += start as isize * axis.near;
        }
        let (far, near): (Strides, Strides) = self.axes.iter().map(|it| (it.far, it.near)).unzip();
        let distinct =
            shape.iter().zip(&far).map(|(&part, &step)| if step == 0 { 1 } else { part });
        let far = part_of_a_layout(&distinct.collect::<Shape>(), &far, self.itemsize);
        Piece { far_shift, near_shift, far, near: part_of_a_layout(&shape, &near, self.itemsize) }
    }

    pub fn piece_count(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent.div_ceil(axis.part)).product()
    }
}

fn part_of_a_layout(shape: &[usize], strides: &[isize], itemsize: usize) -> Layout {
    Layout::new(shape, strides, itemsize).expect("a part is no larger than the whole")
}
