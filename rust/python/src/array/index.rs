//! NumPy's basic indexing: integers, slices, `None` and `...`.

use anyhow::Result;
use hostline_layout::{Shape, Strides};
use hostline_runtime::{Layout, View, fail, require};
use pyo3_ffi::*;
use smallvec::smallvec;

use crate::object::status;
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
    let mut axes = layout.shape().iter().copied().zip(layout.strides().iter().copied()).enumerate();
    let mut kept: (Shape, Strides) = Default::default();
    let mut shift = 0;
    for item in &items {
        if item.is_none() {
            kept.extend([(1, 0)]);
        } else if item.is(ellipsis) {
            kept.extend(axes.by_ref().take(layout.rank() - named).map(|(_, axis)| axis));
        } else {
            let (axis, (extent, stride)) = axes.next().expect("the axes were counted");
            if item.passes(PySlice_Check) {
                let (start, step, length) = resolve_slice(item, extent)?;
                // Only a step that is taken is known not to overflow.
                kept.extend([(length, if length > 1 { stride * step } else { stride })]);
                shift += if length > 0 { start * stride } else { 0 };
            } else {
                shift += position(item, axis, extent)? * stride;
            }
        }
    }
    kept.extend(axes.map(|(_, axis)| axis));
    view.with_layout(shift, Layout::new(&kept.0, &kept.1, layout.itemsize())?)
}

/// Start, step and length.
fn resolve_slice(slice: &Object, extent: usize) -> Result<(isize, isize, usize)> {
    let (mut start, mut stop, mut step) = (0, 0, 0);
    // SAFETY: `slice` is a slice, and the pointers are to locals.
    let length = unsafe {
        status(slice.gil(), PySlice_Unpack(slice.as_ptr(), &mut start, &mut stop, &mut step))?;
        PySlice_AdjustIndices(extent as isize, &mut start, &mut stop, step)
    };
    Ok((start, step, length as usize))
}

fn position(item: &Object, axis: usize, extent: usize) -> Result<isize> {
    let (false, Ok(index)) = (item.passes(PyBool_Check), item.to_int::<i128>("index")) else {
        fail!(Index, "{} is not a basic index; use integers, slices, None or ...", item.repr());
    };
    let extent = extent as i128;
    require!(
        (-extent..extent).contains(&index),
        Index,
        "index {index} is out of bounds for axis {axis}; its extent is {extent}"
    );
    Ok(index.rem_euclid(extent) as isize)
}
