//! NumPy's basic indexing: integers, slices, `None` and `...`.

use anyhow::Result;
use hostline_layout::Part;
use hostline_runtime::{Layout, View, fail, require};
use pyo3_ffi::*;
use smallvec::smallvec;

use crate::interpreter::object::status;
use crate::{Object, imported};

pub fn select(view: &View, key: &Object) -> Result<View> {
    let ellipsis = imported!(key.gil(), c"builtins", c"Ellipsis")?;
    let items = if key.passes(PyTuple_Check) { key.items()? } else { smallvec![key.clone()] };
    let layout = view.layout();
    let gaps = items.iter().filter(|item| item.is(ellipsis)).count();
    let named = items.iter().filter(|item| !item.is_none()).count() - gaps;
    require!(gaps <= 1, Index, "the index {} has several ellipses; use one", key.repr());
    require!(
        named <= layout.rank(),
        Index,
        "the index {} names {named} axes of {view}; name at most {}",
        key.repr(),
        layout.rank()
    );
    // From the last axis to the first, so that each still has its number.
    let unnamed = layout.rank() - named;
    let mut axis = if gaps == 1 { layout.rank() } else { named };
    let (mut shift, mut layout) = (0, layout.clone());
    for item in items.iter().rev() {
        if item.is_none() {
            layout = layout.with_new_axis(axis)?;
        } else if item.is(ellipsis) {
            axis -= unnamed;
        } else {
            axis -= 1;
            let part = part(&layout, axis, item)?;
            (shift, layout) = (shift + part.0, part.1);
        }
    }
    view.with_layout(shift, layout)
}

fn part(layout: &Layout, axis: usize, item: &Object) -> Result<Part> {
    if !item.passes(PySlice_Check) {
        let (false, Ok(index)) = (item.passes(PyBool_Check), item.to_int("index")) else {
            fail!(
                Index,
                "{} is not a basic index; use 64-bit integers, slices, None or ...",
                item.repr()
            );
        };
        return layout.select(axis as isize, index);
    }
    let (mut start, mut stop, mut step) = (0, 0, 0);
    // SAFETY: `item` is a slice, and the pointers are to locals.
    unsafe {
        status(item.gil(), PySlice_Unpack(item.as_ptr(), &mut start, &mut stop, &mut step))?;
        PySlice_AdjustIndices(layout.shape()[axis] as isize, &mut start, &mut stop, step);
    }
    let (low, high) = if step > 0 { (start, stop) } else { (stop + 1, start + 1) };
    layout.slice(axis as isize, low..high.max(low), step)
}
