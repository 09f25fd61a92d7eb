//! Shapes, timeouts and other small arguments and results.

use anyhow::Result;
use hostline_runtime::Deadline;
use pyo3_ffi::{PyList_Check, PyLong_Check, PyTuple_Check, PyUnicode_Check};
use smallvec::{SmallVec, smallvec};

use crate::{Gil, Object, imported, name};

/// One integer, or a sequence of them, as NumPy takes a shape.
pub fn integers<T: TryFrom<i128>>(object: &Object, what: &str) -> Result<SmallVec<[T; 4]>> {
    let expected = "an integer or a sequence of integers";
    let is_sequence = object.passes(PyTuple_Check)
        || object.passes(PyList_Check)
        || (!object.passes(PyLong_Check) && object.find_attr(name!(c"__len__"))?.is_some());
    if object.passes(PyUnicode_Check) {
        return Err(object.wrong_type(what, expected));
    }
    if !is_sequence {
        return Ok(smallvec![object.to_int(what)?]);
    }
    let convert = |item: &Object| {
        // The name is built only for a message.
        item.to_int("").or_else(|_| item.to_int(&format!("an entry of {what} {}", object.repr())))
    };
    object.items()?.iter().map(convert).collect()
}

/// As [`integers`]; `None` stays `None`.
pub fn optional_integers(object: &Object, what: &str) -> Result<Option<SmallVec<[isize; 4]>>> {
    object.optional().map(|object| integers(object, what)).transpose()
}

pub fn tuple_of<T: Copy + TryInto<i64>>(gil: Gil, values: &[T]) -> Result<Object> {
    gil.tuple(values.iter().map(|&value| gil.int(value.try_into().unwrap_or(i64::MAX))))
}

/// An argument that has to be a `str`.
pub fn text<'a>(object: &'a Object, what: &str) -> Result<&'a str> {
    match object.passes(PyUnicode_Check) {
        true => object.as_str(),
        false => Err(object.wrong_type(what, "a str")),
    }
}

/// A `timeout=` argument.
pub fn deadline(timeout: &Object) -> Result<Deadline> {
    Deadline::from_timeout(timeout.optional().map(|time| time.to_float("timeout")).transpose()?)
}

/// Returns the live Python object of a runtime value, or else makes one with `wrap`. So one value
/// never has two objects. `key` identifies the value, and must be an address that it owns.
pub fn interned(gil: Gil, key: usize, wrap: impl FnOnce() -> Result<Object>) -> Result<Object> {
    let live = crate::cached!(gil, imported!(gil, c"weakref", c"WeakValueDictionary")?.call(&[]))?;
    let key = gil.uint(key as u64)?;
    let found = live.call_method(name!(c"get"), &[&key])?;
    if found.is_none() {
        live.call_method(name!(c"setdefault"), &[&key, &wrap()?])
    } else {
        Ok(found)
    }
}
