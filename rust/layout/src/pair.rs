//! What the planners are given. All of it is borrowed, and is read when the copy runs.

use crate::{Conversion, DType, Layout};

/// Elements in the host's or a device's memory.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    /// The address of the first element.
    pub address: *mut u8,
    pub layout: &'a Layout,
}

/// An array whose values are read as numbers.
#[derive(Clone, Copy)]
pub struct Typed<'a> {
    pub array: Array<'a>,
    pub dtype: DType,
}

/// How many of a selection's slices are moved.
#[derive(Clone, Copy)]
pub enum Count<'a> {
    Fixed(usize),
    /// The count is read from an array that holds one integer of any type.
    Read(Typed<'a>),
}

/// Some slices of an array along one axis.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub axis: usize,
    /// The selection's extent along `axis`: at most the index's length, or without one the array's.
    pub limit: usize,
    /// The index has one axis, of any integer type. Without an index, the slices are taken in
    /// order.
    pub index: Option<Typed<'a>>,
    /// Without a count, the selection has as many slices as the other side has along this axis.
    pub count: Option<Count<'a>>,
}

/// The source or the destination of a pair.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub array: Array<'a>,
    pub selection: Option<Selection<'a>>,
}

impl<'a> From<Array<'a>> for Side<'a> {
    fn from(array: Array<'a>) -> Side<'a> {
        Side { array, selection: None }
    }
}

/// A scale or a bias.
#[derive(Clone, Copy)]
pub enum Factor<'a> {
    Number(f64),
    /// The array may have any real type. It broadcasts to the pair's shape, so a selected slice
    /// takes the factor at its position in the selection, and not at its index.
    Array(Typed<'a>),
}

/// A conversion computes `dst = src * scale + bias`, as [`Conversion::apply`] defines it.
#[derive(Clone, Copy)]
pub struct Convert<'a> {
    pub conversion: Conversion,
    pub scale: Option<Factor<'a>>,
    pub bias: Option<Factor<'a>>,
}

/// One copy or conversion. Its sides have one shape, a selection's limit standing for its axis.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub src: Side<'a>,
    pub dst: Side<'a>,
    pub convert: Option<Convert<'a>>,
}

impl Array<'_> {
    pub fn may_overlap(self, other: Array) -> bool {
        crate::may_share_bytes(self.address.addr(), self.layout, other.address.addr(), other.layout)
    }
}
