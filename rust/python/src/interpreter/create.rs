//! New Python objects.

use std::ffi::CStr;

use anyhow::Result;
use pyo3_ffi::*;
use smallvec::SmallVec;

use super::object::{checked, status};
use crate::{Gil, Object};

impl Gil {
    pub fn none(self) -> Object {
        // SAFETY: `None` lives as long as the interpreter.
        unsafe { Object::borrow(Py_None()) }
    }

    pub fn bool(self, value: bool) -> Object {
        // SAFETY: `True` and `False` live as long as the interpreter.
        unsafe { Object::borrow(if value { Py_True() } else { Py_False() }) }
    }

    pub fn int(self, value: i64) -> Result<Object> {
        checked!(PyLong_FromLongLong(value))
    }

    pub fn uint(self, value: u64) -> Result<Object> {
        checked!(PyLong_FromUnsignedLongLong(value))
    }

    pub fn float(self, value: f64) -> Result<Object> {
        checked!(PyFloat_FromDouble(value))
    }

    pub fn str(self, text: &str) -> Result<Object> {
        checked!(PyUnicode_FromStringAndSize(text.as_ptr().cast(), text.len() as isize))
    }

    pub fn bytes(self, data: &[u8]) -> Result<Object> {
        checked!(PyBytes_FromStringAndSize(data.as_ptr().cast(), data.len() as isize))
    }

    pub fn interned(self, text: &CStr) -> Result<Object> {
        checked!(PyUnicode_InternFromString(text.as_ptr()))
    }

    pub fn tuple(self, items: impl IntoIterator<Item = Result<Object>>) -> Result<Object> {
        let items = items.into_iter().collect::<Result<SmallVec<[Object; 8]>>>()?;
        let tuple = checked!(PyTuple_New(items.len() as isize))?;
        for (index, item) in items.into_iter().enumerate() {
            // SAFETY: the tuple is new and long enough, and takes the reference.
            unsafe { PyTuple_SetItem(tuple.as_ptr(), index as isize, item.into_ptr()) };
        }
        Ok(tuple)
    }

    pub fn dict<'a>(self, items: impl IntoIterator<Item = (&'a str, Object)>) -> Result<Object> {
        let dict = checked!(PyDict_New())?;
        for (key, value) in items {
            let key = self.str(key)?;
            // SAFETY: all three are live objects.
            status(self, unsafe { PyDict_SetItem(dict.as_ptr(), key.as_ptr(), value.as_ptr()) })?;
        }
        Ok(dict)
    }

    pub fn import(self, module: &CStr) -> Result<Object> {
        crate::interpreter::fork::after(|| checked!(PyImport_ImportModule(module.as_ptr())))
    }

    /// A module that is imported already. Asking imports nothing.
    pub fn loaded_module(self, name: &Object) -> Result<Option<Object>> {
        let modules = crate::imported!(self, c"sys", c"modules")?;
        // SAFETY: `sys.modules` is a dictionary, and `name` is alive.
        if status(self, unsafe { PyDict_Contains(modules.as_ptr(), name.as_ptr()) })? == 0 {
            return Ok(None);
        }
        Ok(Some(modules.item(name)?).filter(|module| !module.is_none()))
    }
}
