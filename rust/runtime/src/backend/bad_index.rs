//! What the host moves when an index is out of range.
//!
//! A GPU's kernel finds a bad index only when it gets there, so it skips that slice and moves all
//! others. The host checks its indices first and has then moved nothing. This moves the same slices
//! afterwards, so that both devices leave the same bytes behind.

use anyhow::Result;
use hostline_layout::cpu;

use super::cpu::copy_pairs;
use crate::transfer::{Pair, side};
use crate::{Device, Layout, Operand, Request, View};

/// Moves each slice of some host pairs whose counts and indices are in range.
#[cold]
pub(super) fn move_valid_slices(pairs: &[Pair], threads: Option<usize>) {
    let copy = |pair: &Pair| copy_pairs(std::slice::from_ref(pair), threads, false);
    for pair in pairs.iter().filter(|pair| copy(pair).is_err()) {
        // The caller has an error to report already.
        if let Ok(Some(valid)) = valid_part(pair) {
            _ = copy(&valid);
        }
    }
}

/// The pair without the positions at which an index is bad. `None` if its sides select along
/// different axes, or have different counts.
fn valid_part(pair: &Pair) -> Result<Option<Pair>> {
    let sides = [&pair.src, &pair.dst];
    let mut axes = sides.iter().filter_map(|side| Some(side.selection.as_ref()?.axis));
    let Some(axis) = axes.next().filter(|first| axes.all(|axis| axis == *first)) else {
        return Ok(None);
    };
    let count = match (count_of(&pair.src)?, count_of(&pair.dst)?) {
        (Some(first), Some(second)) if first != second => return Ok(None),
        (first, second) => first.or(second).unwrap_or(pair.dst.shape()[axis]),
    };
    let (mut positions, mut indices) = (Vec::new(), [Vec::new(), Vec::new()]);
    for position in 0..count {
        let found = sides.map(|side| index_at(side, position));
        if sides.iter().zip(found).all(|(it, at)| (0..it.view.shape()[axis] as i64).contains(&at)) {
            positions.push(position as i64);
            indices.iter_mut().zip(found).for_each(|(indices, index)| indices.push(index));
        }
    }
    let valid = Pair {
        src: Operand::take(pair.src.view.clone(), axis, &indices[0])?,
        dst: Operand::take(pair.dst.view.clone(), axis, &indices[1])?,
        convert: pair.convert.clone(),
    };
    // A scale or a bias belongs to a position, so it must lose the same ones.
    let mut take_valid = |factor: &View| {
        let whole = factor.with_layout(0, factor.layout().broadcast_to(&pair.dst.shape())?)?;
        gather(Operand::take(whole, axis, &positions)?)
    };
    valid.map_factors(&mut take_valid).map(Some)
}

/// A side's own count, if it has one.
fn count_of(operand: &Operand) -> Result<Option<usize>> {
    let Some(mut selection) = side(operand).selection.filter(|it| it.count.is_some()) else {
        return Ok(None);
    };
    selection.index = None;
    // SAFETY: the count is a host view, which is valid over its span.
    Ok(Some(unsafe { cpu::read_selection(&selection, 0) }?.0))
}

/// The index of a side at a position below its limit.
fn index_at(operand: &Operand, position: usize) -> i64 {
    let Some(index) = operand.selection.as_ref().and_then(|it| it.index.as_ref()) else {
        return position as i64;
    };
    let at = index.address().wrapping_add_signed(position as isize * index.layout().strides()[0]);
    // SAFETY: an index is a host array of int32 or int64 with at least `limit` elements.
    unsafe {
        match index.dtype().size() {
            4 => (at as *const i32).read_unaligned().into(),
            _ => (at as *const i64).read_unaligned(),
        }
    }
}

/// A dense copy of the slices.
fn gather(slices: Operand) -> Result<View> {
    let (cpu, dtype) = (Device::cpu(), slices.dtype());
    let layout = Layout::dense(&slices.shape(), dtype.size())?;
    let request = Request::new(cpu, layout.nbytes(), false)?;
    let dense = View::new(cpu.heap().allocate(cpu.supplier(), &request, cpu)?, 0, layout, dtype)?;
    copy_pairs(&[Pair { src: slices, dst: dense.clone().into(), convert: None }], None, false)?;
    Ok(dense)
}
