//! Converts Python's numbers to an array's element type, and refuses those that do not fit it.

use anyhow::{Context, Result};
use hostline_layout::Real;
use hostline_layout::cpu::DefaultFloatMode;
use hostline_runtime::{DType, View, require};
use pyo3_ffi::{PyFloat_CheckExact, PyLong_CheckExact};

use crate::Object;
use crate::array::{self, Lease, dtype, numpy, objects};
use crate::interpreter::hooks;

/// From here on, not every integer is a float64.
const WHOLE_FLOATS: f64 = (1u64 << 53) as f64;

/// A number, or lists of them, as a NumPy array. Only a float may be rounded.
pub fn convert(value: &Object, dtype: DType) -> Result<Object> {
    let (gil, _mode) = (value.gil(), DefaultFloatMode::enter());
    let descriptor = dtype::to_numpy(gil, dtype)?;
    // NumPy shows a type that it lacks as raw bytes. Numbers can be given so only for packed fp4.
    require!(
        dtype.size() == 1 || dtype::from_numpy(&descriptor)? == dtype,
        Type,
        "NumPy has no {dtype} to convert {} to; upgrade ml_dtypes",
        value.repr()
    );
    hooks::CONVERT_NUMBERS.get(gil)?.call(&[value, &descriptor])
}

/// The bytes of a plain int or float that `dtype` holds exactly, which saves a trip through NumPy.
fn exact_element(value: &Object, dtype: DType) -> Option<Vec<u8>> {
    let _mode = DefaultFloatMode::enter();
    let number = match value.passes(PyLong_CheckExact) {
        true => value.to_int::<i32>("").ok()?.into(),
        false => value.passes(PyFloat_CheckExact).then(|| value.to_float("").ok())??,
    };
    let real = Real::of(dtype).ok()?;
    let bits = real.encode(number);
    (real.decode(bits).to_bits() == number.to_bits() && number.abs() < WHOLE_FLOATS)
        .then(|| bits.to_le_bytes()[..real.size()].to_vec())
}

/// The bytes of a number as one element of `dtype`. `what` names it in errors.
pub fn element(value: &Object, dtype: DType, what: &'static str) -> Result<Vec<u8>> {
    if let Some(bytes) = exact_element(value, dtype) {
        return Ok(bytes);
    }
    let array = convert(value, dtype).context(what)?;
    let view = numpy::borrow(&array, Lease::UntilReturn)?.expect("convert returns an array");
    require!(view.shape().is_empty(), Value, "{what} is {}; give a number", value.repr());
    // SAFETY: the view is one element in host memory.
    Ok(unsafe { std::slice::from_raw_parts(view.address() as _, view.nbytes()) }.to_vec())
}

/// What a fill of `dst`, which was imported as `view`, writes: the elements, and the bytes of each.
/// A `Buffer` has no type of its own, so it takes that of a value that has one.
pub fn fill(dst: &Object, view: &View, value: &Object) -> Result<(View, Vec<u8>)> {
    let has_type = objects::unwrap_buffer(dst).is_some()
        && (array::is_numpy_scalar(value)? || array::import(value)?.is_some());
    let view = match has_type {
        true => view.reinterpreted(array::require(value, "value")?.view.dtype())?,
        false => view.clone(),
    };
    let element = element(value, view.dtype(), "value")?;
    Ok((view, element))
}
