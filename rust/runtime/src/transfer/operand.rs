//! One side of a transfer: an array, or some slices of it.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use hostline_layout::Real;

use crate::memory::HasViews;
use crate::{DType, Device, Layout, Place, Tuple, View, fail, require};

/// An array, or a selection of one.
#[derive(Clone)]
pub struct Operand {
    pub view: View,
    pub selection: Option<Arc<Selection>>,
}

/// Which slices of an array take part. The index and the count are read when the work runs.
#[derive(Clone)]
pub struct Selection {
    pub axis: usize,
    /// The extent along `axis`: the index's length, or a fixed count, or else the array's.
    pub limit: usize,
    /// The index has one axis, of int32 or int64. Without an index, the slices are taken in order.
    pub index: Option<View>,
    /// How many slices are taken. Without a count, a side follows the other side of its copy.
    pub count: Option<Count>,
}

#[derive(Clone)]
pub enum Count {
    Fixed(i64),
    /// An array of one integer, which is read when the work runs.
    Read(View),
}

impl From<View> for Operand {
    fn from(view: View) -> Operand {
        Operand { view, selection: None }
    }
}

impl HasViews for Operand {
    fn views(&self) -> impl Iterator<Item = &View> {
        self.controls().chain([&self.view])
    }

    fn map_views(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Operand> {
        Ok(Operand { view: map(&self.view)?, ..self.map_controls(map)? })
    }
}

impl Operand {
    /// The slices of `view` along `axis` that `index` names, or all in order; of those, the first
    /// `count`. A negative axis counts from the end.
    pub fn select(
        view: View,
        index: Option<View>,
        count: Option<Count>,
        axis: isize,
    ) -> Result<Operand> {
        let rank = view.shape().len();
        let Some(axis) =
            (if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) })
                .filter(|&axis| axis < rank)
        else {
            fail!(Value, "select: {view} has no axis {axis}; give an axis below its rank, {rank}")
        };
        let mut limit = index.as_ref().map_or(Ok(view.shape()[axis]), check_index)?;
        match &count {
            Some(Count::Read(count)) => check_integer("select: the count", count, false)?,
            &Some(Count::Fixed(count)) => {
                require!(
                    (0..=limit as i64).contains(&count),
                    Index,
                    "select: the count is {count}, but the selection's limit is {limit}; use a \
                     count from 0 to {limit}"
                );
                limit = count as usize;
            }
            None => {}
        }
        view.layout().with_extent(axis, limit)?;
        Ok(Operand { view, selection: Some(Arc::new(Selection { axis, limit, index, count })) })
    }

    /// The slices of `view` along `axis` that constant indices name.
    pub(crate) fn take(view: View, axis: usize, indices: &[i64]) -> Result<Operand> {
        let bytes = Vec::from_iter(indices.iter().flat_map(|index| index.to_ne_bytes()));
        let index = View::constant(&bytes, &[indices.len()], DType::parse("int64")?)?;
        Operand::select(view, Some(index), None, axis as isize)
    }

    /// The array's shape, except that a selection has its limit along its axis.
    pub fn shape(&self) -> Cow<'_, [usize]> {
        let mut shape = Cow::Borrowed(self.view.shape());
        self.selection.as_ref().inspect(|it| shape.to_mut()[it.axis] = it.limit);
        shape
    }

    pub fn dtype(&self) -> DType {
        self.view.dtype()
    }

    /// Its size if a selection takes as many slices as it can.
    pub fn nbytes(&self) -> usize {
        match self.selection {
            Some(_) => self.shape().iter().product::<usize>() * self.dtype().size(),
            None => self.view.nbytes(),
        }
    }

    /// The count, if it is read when the work runs.
    pub fn read_count(&self) -> Option<&View> {
        match self.selection.as_ref()?.count.as_ref()? {
            Count::Read(count) => Some(count),
            Count::Fixed(_) => None,
        }
    }

    /// Its *controls*: the index and the count, where they are arrays.
    pub fn controls(&self) -> impl Iterator<Item = &View> {
        let index = self.selection.as_ref().and_then(|selection| selection.index.as_ref());
        index.into_iter().chain(self.read_count())
    }

    /// A copy of the operand in which `map` has replaced each control.
    pub fn map_controls(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Operand> {
        let Some(selection) = &self.selection else { return Ok(self.clone()) };
        let index = selection.index.as_ref().map(&mut *map).transpose()?;
        let count = self.read_count().map(map).transpose()?.map(Count::Read);
        let selection =
            Selection { index, count: count.or(selection.count.clone()), ..**selection };
        Ok(Operand { view: self.view.clone(), selection: Some(Arc::new(selection)) })
    }

    /// The operand that this one's slices are gathered into, or scattered from. It is `dense`, which
    /// has this operand's shape, with the same count and no index.
    pub fn counterpart(&self, dense: View) -> Operand {
        let selection = self.selection.as_ref().filter(|selection| selection.count.is_some());
        let selection = selection.map(|it| Arc::new(Selection { index: None, ..(**it).clone() }));
        Operand { view: dense, selection }
    }

    /// Turns an operand with no elements into the same selection of an array with no memory.
    pub(super) fn emptied(&self) -> Result<Operand> {
        // If the array has elements, the selection takes none, and its extent does not matter.
        let shape =
            if self.view.layout().is_empty() { self.view.shape().into() } else { self.shape() };
        let selection = self.selection.as_deref().cloned().map(|selection| {
            let index = selection.index.filter(|_| selection.limit > 0);
            Arc::new(Selection { index, ..selection })
        });
        Ok(Operand { view: View::constant(&[], &shape, DType::parse("uint8")?)?, selection })
    }

    /// Turns a selection that has no control to read into a plain view.
    pub(super) fn sliced(self) -> Result<Operand> {
        let Some(selection) = &self.selection else { return Ok(self) };
        let layout = self.view.layout().with_extent(selection.axis, selection.limit)?;
        self.view.with_layout(0, layout).map(Operand::from)
    }
}

/// Refuses an array that cannot be an index, and returns the index's length.
fn check_index(index: &View) -> Result<usize> {
    require!(
        matches!(index.dtype().name(), Some("int32" | "int64")),
        Type,
        "select: the index has dtype {}; use int32 or int64",
        index.dtype()
    );
    match index.shape() {
        &[length] => Ok(length),
        shape => fail!(Value, "select: the index has shape {}; give it one axis", Tuple(shape)),
    }
}

/// Refuses what is not one integer, or with `or_bool` one bool.
pub(crate) fn check_integer(what: &str, view: &View, or_bool: bool) -> Result<()> {
    let real = Real::of(view.dtype()).ok();
    require!(
        matches!(real, Some(Real::Int { .. })) || (or_bool && real == Some(Real::Bool)),
        Type,
        "{what} has dtype {}; use an integer type{}",
        view.dtype(),
        if or_bool { " or bool" } else { "" }
    );
    require!(
        view.layout().count() == 1,
        Value,
        "{what} has shape {}; give it one element",
        Tuple(view.shape())
    );
    Ok(())
}

/// The owner of a constant's memory.
struct Constant(Box<[u8]>);

impl View {
    /// A dense array over its own copy of `bytes`. Nothing can change it, so work may read it when
    /// it is queued, and need not wait for the host.
    pub fn constant(bytes: &[u8], shape: &[usize], dtype: DType) -> Result<View> {
        let (layout, constant) = (Layout::dense(shape, dtype.size())?, Constant(bytes.into()));
        let (address, cpu) = (constant.0.as_ptr().expose_provenance(), Device::cpu().clone());
        // SAFETY: the owner holds these bytes, which do not move with it.
        let buffer = unsafe {
            crate::Buffer::owned(address, bytes.len(), cpu, Place::Host, Box::new(constant))
        };
        View::new(buffer, 0, layout, dtype).map(|view| view.with_readonly(true))
    }

    /// All the bytes of a [constant](View::constant)'s buffer.
    pub fn constant_bytes(&self) -> Option<&[u8]> {
        self.buffer().owner().downcast_ref::<Constant>().map(|constant| &*constant.0)
    }
}
