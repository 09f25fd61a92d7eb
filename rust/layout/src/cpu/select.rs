//! Reads indices and counts, each once, and checks them. Only the private copies are used after
//! that, so another thread that changes the originals cannot send a copy out of bounds.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;

use super::{HostMemory, Interrupt};
use crate::{Array, Count, DType, Layout, Pair, Real, Selection, Typed, fail, require};

const INDICES_PER_POLL: isize = 1 << 16;

/// The slices that one side takes along `axis`, all within its array.
pub struct Indices {
    pub axis: usize,
    pub list: Arc<Vec<isize>>,
}

/// The index array that a job has most recently read for a source, and for a destination. The pairs
/// of a list often have the same one, as the layers of a KV cache do, and then share one copy of it.
pub type LastRead = [Option<(IndexKey, Arc<Vec<isize>>)>; 2];

/// All that decides which values [`read_indices`] gives and accepts.
#[derive(PartialEq)]
pub struct IndexKey {
    address: *mut u8,
    stride: isize,
    dtype: DType,
    count: usize,
    extent: usize,
}

/// A side as it is in this run.
pub struct Selected<'a> {
    /// The whole array, before any selection.
    pub array: Array<'a>,
    /// The array's strides, with the extents that the counts leave.
    pub layout: Cow<'a, Layout>,
    pub indices: Option<Indices>,
}

impl<'a> Selected<'a> {
    pub fn whole(array: Array<'a>) -> Selected<'a> {
        Selected { array, layout: Cow::Borrowed(array.layout), indices: None }
    }

    /// Whether both take slices of one array, and no slice is taken by both.
    pub fn takes_other_slices_than(
        &self,
        other: &Selected,
        interrupt: &mut Interrupt,
    ) -> Result<bool> {
        let (Some(own), Some(others)) = (&self.indices, &other.indices) else { return Ok(false) };
        if (self.array.address, self.array.layout, own.axis)
            != (other.array.address, other.array.layout, others.axis)
        {
            return Ok(false);
        }
        // A bit for each slice. Only the pages that are touched cost anything.
        let nbytes = self.array.layout.shape()[own.axis].div_ceil(8);
        let Ok(memory) = HostMemory::new(nbytes, true) else { return Ok(false) };
        // SAFETY: `memory` is that many zeros, and nothing else refers to them.
        let taken = unsafe { std::slice::from_raw_parts_mut(memory.as_ptr(), nbytes) };
        for part in own.list.chunks(INDICES_PER_POLL as usize) {
            part.iter().for_each(|&index| taken[index as usize / 8] |= 1 << (index % 8));
            interrupt.poll()?;
        }
        for part in others.list.chunks(INDICES_PER_POLL as usize) {
            if part.iter().any(|&index| taken[index as usize / 8] >> (index % 8) & 1 == 1) {
                return Ok(false);
            }
            interrupt.poll()?;
        }
        Ok(true)
    }
}

/// Reads a pair's indices and counts. Returns its source and its destination, which then have one
/// shape.
///
/// # Safety
/// The pair's indices and counts can be read.
pub unsafe fn select<'a>(
    pair: &Pair<'a>,
    last_read: &mut LastRead,
    interrupt: &mut Interrupt,
) -> Result<[Selected<'a>; 2]> {
    let sides = [(&pair.src, "source"), (&pair.dst, "destination")];
    let mut selected = sides.map(|(side, _)| Selected::whole(side.array));
    let mut counted = None;
    for (position, (side, name)) in sides.into_iter().enumerate() {
        let Some(selection) = &side.selection else { continue };
        let axis = selection.axis;
        let Some(count) = selection.count else {
            // The other side's extent is the limit, or its own count.
            let limit =
                counted.filter(|(along, _)| *along == axis).map_or(selection.limit, |it| it.1);
            selected[position].layout =
                Cow::Owned(selected[position].layout.with_extent(axis, limit)?);
            continue;
        };
        // SAFETY: the caller's condition.
        let count = unsafe { read_count(count, selection.limit, name) }?;
        if let Some((_, other)) = counted.filter(|(along, _)| *along == axis) {
            require!(
                count == other,
                Value,
                "the source of a copy selects {other} slices and its destination {count}; \
                 give both the same count"
            );
        }
        counted = Some((axis, count));
        for side in &mut selected {
            side.layout = Cow::Owned(side.layout.with_extent(axis, count)?);
        }
    }
    for (((side, name), selected), last) in sides.into_iter().zip(&mut selected).zip(last_read) {
        let Some(Selection { axis, index: Some(index), .. }) = side.selection else { continue };
        let (count, extent) = (selected.layout.shape()[axis], side.array.layout.shape()[axis]);
        let Typed { array: Array { address, layout }, dtype } = index;
        let key = IndexKey { address, stride: layout.strides()[0], dtype, count, extent };
        let list = match last.take() {
            Some((last_key, list)) if last_key == key => list,
            // SAFETY: the caller's condition, and the count is within the limit.
            _ => Arc::new(unsafe { read_indices(extent, axis, index, count, name, interrupt) }?),
        };
        *last = Some((key, list.clone()));
        selected.indices = Some(Indices { axis, list });
    }
    Ok(selected)
}

/// The count of a selection from `extent` slices, and that many indices if it has an index.
///
/// # Safety
/// Its index and count can be read.
pub unsafe fn read_selection(
    selection: &Selection,
    extent: usize,
) -> Result<(usize, Option<Vec<isize>>)> {
    let &Selection { axis, limit, index, count } = selection;
    // SAFETY: the caller's condition, and the count is within the limit.
    unsafe {
        let count = count.map_or(Ok(limit), |count| read_count(count, limit, "array"))?;
        Ok((
            count,
            index
                .map(|index| {
                    read_indices(
                        extent,
                        axis,
                        index,
                        count,
                        "array",
                        &mut Interrupt::new(&|| Ok(())),
                    )
                })
                .transpose()?,
        ))
    }
}

unsafe fn read_count(count: Count, limit: usize, side: &str) -> Result<usize> {
    let count = match count {
        Count::Fixed(count) => count as i128,
        // SAFETY: the array has one element.
        Count::Read(count) => unsafe { read_integer(count.array.address, Real::of(count.dtype)?) },
    };
    require!(
        (0..=limit as i128).contains(&count),
        Index,
        "the count of the selected {side} is {count}, but its limit is {limit}; \
         use a count from 0 to {limit}"
    );
    Ok(count as usize)
}

unsafe fn read_indices(
    extent: usize,
    axis: usize,
    index: Typed,
    count: usize,
    name: &str,
    interrupt: &mut Interrupt,
) -> Result<Vec<isize>> {
    let real = Real::of(index.dtype)?;
    let (mut list, stride) = (Vec::new(), index.array.layout.strides()[0]);
    if list.try_reserve_exact(count).is_err() {
        fail!(Memory, "cannot allocate a copy of {count} indices; free memory, or select fewer")
    }
    for position in 0..count as isize {
        if (position + 1) % INDICES_PER_POLL == 0 {
            interrupt.poll()?;
        }
        // SAFETY: the index has at least `count` elements.
        let value = unsafe { read_integer(index.array.address.offset(position * stride), real) };
        require!(
            (0..extent as i128).contains(&value),
            Index,
            "index {value}, at position {position}, is out of range for axis {axis} of the \
             selected {name}, which has {extent} slices; use indices from 0 up to, but not \
             including, {extent}"
        );
        list.push(value as isize);
    }
    Ok(list)
}

/// The read is volatile, so that the compiler cannot repeat it after the check.
#[inline(always)]
unsafe fn read_integer(at: *const u8, real: Real) -> i128 {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    // SAFETY: the caller's pointer is to an element of this size.
    real.decode_integer(unsafe {
        match real.size() {
            1 => at.read_volatile().into(),
            2 => at.cast::<Unaligned<u16>>().read_volatile().0.into(),
            4 => at.cast::<Unaligned<u32>>().read_volatile().0.into(),
            _ => at.cast::<Unaligned<u64>>().read_volatile().0,
        }
    })
}
