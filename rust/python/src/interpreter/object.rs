//! A strong reference to a Python object, and the few operations that hostline needs on one.
//!
//! Everything here needs the GIL (on a free-threaded build, an attached thread). [`Object`] is
//! neither `Send` nor `Sync`, so it cannot reach code that runs without it.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use anyhow::Result;
use hostline_layout::error::Kind;
use pyo3_ffi::*;
use smallvec::SmallVec;

use super::cached::Key;
use super::error::Exception;
use crate::Gil;

/// A strong reference. It has the layout of the shim's `nanobind::object`, so cxx passes it as it
/// is.
#[repr(transparent)]
pub struct Object(NonNull<PyObject>);

// SAFETY: `nanobind::object` is one strong `PyObject*`, and the shim never passes a null one.
unsafe impl cxx::ExternType for Object {
    type Id = cxx::type_id!("hostline::python::Object");
    type Kind = cxx::kind::Trivial;
}

impl Clone for Object {
    #[inline]
    fn clone(&self) -> Object {
        // SAFETY: `self` keeps the object alive.
        unsafe { Object::borrow(self.as_ptr()) }
    }
}

impl Drop for Object {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: gives up the reference that `self` owns.
        unsafe { Py_DECREF(self.as_ptr()) }
    }
}

/// Calls a function of the C API that returns a new reference, or null with an exception set.
macro_rules! checked {
    ($call:expr) => {
        // SAFETY: the arguments are live objects or slices, and the result is a new reference.
        unsafe { Object::steal($call) }
    };
}

pub(crate) use checked;

impl Object {
    /// Takes the result of a C API call; null becomes the exception that is set.
    ///
    /// # Safety
    /// The thread holds the GIL, and `pointer` is null or a reference that the caller owns.
    #[inline]
    pub unsafe fn steal(pointer: *mut PyObject) -> Result<Object> {
        // SAFETY: the caller's promise.
        NonNull::new(pointer).map(Object).ok_or_else(|| Exception::fetch(unsafe { Gil::assume() }))
    }

    /// As [`Object::steal`], but an exception is dropped.
    ///
    /// # Safety
    /// As for [`Object::steal`].
    pub unsafe fn steal_or_clear(pointer: *mut PyObject) -> Option<Object> {
        // SAFETY: the thread holds the GIL.
        NonNull::new(pointer).map(Object).or_else(|| unsafe {
            PyErr_Clear();
            None
        })
    }

    /// # Safety
    /// The thread holds the GIL, and `pointer` is a live object.
    #[inline]
    pub unsafe fn borrow(pointer: *mut PyObject) -> Object {
        // SAFETY: the caller's promise.
        unsafe {
            Py_INCREF(pointer);
            Object(NonNull::new_unchecked(pointer))
        }
    }

    #[inline]
    pub fn gil(&self) -> Gil {
        // SAFETY: an object stays where the GIL is held.
        unsafe { Gil::assume() }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut PyObject {
        self.0.as_ptr()
    }

    /// Hands the reference to the caller.
    #[inline]
    pub fn into_ptr(self) -> *mut PyObject {
        ManuallyDrop::new(self).as_ptr()
    }

    #[inline]
    pub fn is(&self, other: &Object) -> bool {
        self.0 == other.0
    }

    #[inline]
    pub fn is_none(&self) -> bool {
        // SAFETY: only reads the address of `None`.
        self.as_ptr() == unsafe { Py_None() }
    }

    /// Turns Python's `None` into Rust's.
    #[inline]
    pub fn optional(&self) -> Option<&Object> {
        (!self.is_none()).then_some(self)
    }

    /// Applies a type check of the C API: `object.passes(PyTuple_Check)`.
    #[inline]
    pub fn passes(&self, check: unsafe fn(*mut PyObject) -> i32) -> bool {
        // SAFETY: a type check needs only a live object.
        unsafe { check(self.as_ptr()) != 0 }
    }

    #[inline]
    pub fn type_ptr(&self) -> *mut PyTypeObject {
        // SAFETY: `self` is a live object.
        unsafe { Py_TYPE(self.as_ptr()) }
    }

    pub fn class(&self) -> Object {
        // SAFETY: an object keeps its type alive.
        unsafe { Object::borrow(self.type_ptr().cast()) }
    }

    /// `isinstance` without `__instancecheck__`; `class` must be a type.
    #[inline]
    pub fn is_instance(&self, class: &Object) -> bool {
        // SAFETY: both are live, and `class` is only compared by address.
        unsafe { PyObject_TypeCheck(self.as_ptr(), class.as_ptr().cast()) != 0 }
    }

    pub fn is_callable(&self) -> bool {
        // SAFETY: `self` is a live object.
        unsafe { PyCallable_Check(self.as_ptr()) != 0 }
    }

    pub fn is_true(&self) -> Result<bool> {
        // SAFETY: `self` is a live object.
        status(self.gil(), unsafe { PyObject_IsTrue(self.as_ptr()) }).map(|truth| truth != 0)
    }

    pub fn getattr(&self, name: &impl Key) -> Result<Object> {
        checked!(PyObject_GetAttr(self.as_ptr(), name.get(self.gil()).as_ptr()))
    }

    /// `None` where `getattr` raises `AttributeError`.
    pub fn find_attr(&self, name: &impl Key) -> Result<Option<Object>> {
        // SAFETY: both are live; the result is a new reference, or null with an exception set.
        unsafe {
            let value = PyObject_GetAttr(self.as_ptr(), name.get(self.gil()).as_ptr());
            if value.is_null() && PyErr_ExceptionMatches(PyExc_AttributeError) != 0 {
                PyErr_Clear();
                return Ok(None);
            }
            Object::steal(value).map(Some)
        }
    }

    pub fn setattr(&self, name: &impl Key, value: &Object) -> Result<()> {
        // SAFETY: all three are live objects.
        status(self.gil(), unsafe {
            PyObject_SetAttr(self.as_ptr(), name.get(self.gil()).as_ptr(), value.as_ptr())
        })
        .map(drop)
    }

    pub fn item(&self, key: &impl Key) -> Result<Object> {
        checked!(PyObject_GetItem(self.as_ptr(), key.get(self.gil()).as_ptr()))
    }

    /// The items of any iterable.
    pub fn items(&self) -> Result<SmallVec<[Object; 8]>> {
        let tuple = checked!(PySequence_Tuple(self.as_ptr()))?;
        // SAFETY: `tuple` is a tuple, which keeps its items alive.
        unsafe {
            let item = |index| Object::borrow(PyTuple_GetItem(tuple.as_ptr(), index));
            Ok((0..PyTuple_Size(tuple.as_ptr())).map(item).collect())
        }
    }

    /// The items of any iterable, one at a time.
    pub fn iter(&self) -> Result<impl Iterator<Item = Result<Object>>> {
        let iterator = checked!(PyObject_GetIter(self.as_ptr()))?;
        // SAFETY: the result is a new reference, or null at the end or with an exception set.
        Ok(std::iter::from_fn(move || unsafe {
            let item = PyIter_Next(iterator.as_ptr());
            (!item.is_null() || !PyErr_Occurred().is_null()).then(|| Object::steal(item))
        }))
    }

    #[inline]
    pub fn call(&self, args: &[&Object]) -> Result<Object> {
        let args: SmallVec<[_; 8]> = args.iter().map(|arg| arg.as_ptr()).collect();
        checked!(PyObject_Vectorcall(self.as_ptr(), args.as_ptr(), args.len(), ptr::null_mut()))
    }

    /// As [`Object::call`], but the last of `args` are keywords. `names` is a tuple of their names.
    #[inline]
    pub fn call_named(&self, args: &[&Object], names: &Object) -> Result<Object> {
        let args: SmallVec<[_; 8]> = args.iter().map(|arg| arg.as_ptr()).collect();
        // SAFETY: `names` is a live object.
        let named = unsafe { PyTuple_Size(names.as_ptr()) } as usize;
        let positional = args.len().checked_sub(named).expect("each name has its argument");
        checked!(PyObject_Vectorcall(self.as_ptr(), args.as_ptr(), positional, names.as_ptr()))
    }

    /// `args` is a tuple, and `keywords` a dictionary.
    pub fn call_with(&self, args: &Object, keywords: Option<&Object>) -> Result<Object> {
        let keywords = keywords.map_or(std::ptr::null_mut(), Object::as_ptr);
        checked!(PyObject_Call(self.as_ptr(), args.as_ptr(), keywords))
    }

    #[inline]
    pub fn call_method(&self, name: &impl Key, args: &[&Object]) -> Result<Object> {
        let name = name.get(self.gil());
        match args {
            [] => {
                checked!(PyObject_VectorcallMethod(
                    name.as_ptr(),
                    &self.as_ptr(),
                    1,
                    ptr::null_mut()
                ))
            }
            _ => self.getattr(name)?.call(args),
        }
    }

    /// The value of anything with `__index__`. `what` names it in errors.
    pub fn to_int<T: TryFrom<i128>>(&self, what: &str) -> Result<T> {
        let Ok(index) = (checked!(PyNumber_Index(self.as_ptr()))) else {
            return Err(self.wrong_type(what, "an integer"));
        };
        let mut overflow = 0;
        // SAFETY: `index` is an `int`; the only exception is the overflow that is cleared here.
        let value = unsafe {
            let value = PyLong_AsLongLongAndOverflow(index.as_ptr(), &mut overflow);
            if overflow == 0 {
                Some(i128::from(value))
            } else {
                let value = PyLong_AsUnsignedLongLong(index.as_ptr());
                let fits = PyErr_Occurred().is_null();
                PyErr_Clear();
                fits.then_some(i128::from(value))
            }
        };
        value.and_then(|value| T::try_from(value).ok()).ok_or_else(|| {
            let negative = overflow < 0 || value.is_some_and(|value| value < 0);
            let remedy = match negative && T::try_from(-1).is_err() {
                true => "must not be negative",
                false => "overflows; use a smaller value",
            };
            Kind::Value.error(format_args!("{what} is {}, which {remedy}", index.repr()))
        })
    }

    pub fn to_float(&self, what: &str) -> Result<f64> {
        // SAFETY: `self` is a live object.
        unsafe {
            let value = PyFloat_AsDouble(self.as_ptr());
            if value == -1.0 && !PyErr_Occurred().is_null() {
                PyErr_Clear();
                return Err(self.wrong_type(what, "a number"));
            }
            Ok(value)
        }
    }

    /// The text of a `str`.
    pub fn as_str(&self) -> Result<&str> {
        let mut length = 0;
        // SAFETY: the string owns the UTF-8 that it returns, for as long as it lives.
        unsafe {
            let text = PyUnicode_AsUTF8AndSize(self.as_ptr(), &mut length);
            if text.is_null() {
                return Err(Exception::fetch(self.gil()));
            }
            Ok(str::from_utf8_unchecked(std::slice::from_raw_parts(text.cast(), length as usize)))
        }
    }

    /// The contents of a `bytes`.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        let (mut data, mut length) = (ptr::null_mut(), 0);
        // SAFETY: the object owns the bytes, which never change, for as long as it lives.
        unsafe {
            status(self.gil(), PyBytes_AsStringAndSize(self.as_ptr(), &mut data, &mut length))?;
            Ok(std::slice::from_raw_parts(data.cast(), length as usize))
        }
    }

    /// The text of a `str`, with escapes for the surrogates that `os.fsdecode` makes. It raises
    /// nothing, and is empty for any other object.
    pub fn escaped(&self) -> String {
        let (encoding, errors) = (c"utf-8".as_ptr(), c"backslashreplace".as_ptr());
        // SAFETY: `self` is a live object, and the result is a new reference or null.
        let bytes = unsafe {
            Object::steal_or_clear(PyUnicode_AsEncodedString(self.as_ptr(), encoding, errors))
        };
        let bytes = bytes.as_ref().and_then(|bytes| bytes.as_bytes().ok());
        String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned()
    }

    /// `str(self)`, [escaped](Object::escaped).
    pub fn to_text(&self) -> Result<String> {
        Ok(checked!(PyObject_Str(self.as_ptr()))?.escaped())
    }

    /// `repr(self)`, shortened for a message. It never fails.
    pub fn repr(&self) -> String {
        let text = checked!(PyObject_Repr(self.as_ptr())).and_then(|text| text.to_text());
        let text = text.unwrap_or_else(|_| format!("a {}", self.type_name()));
        match text.char_indices().nth(80) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text,
        }
    }

    pub fn type_name(&self) -> String {
        let name = self.class().getattr(crate::name!(c"__name__"));
        name.and_then(|name| name.to_text()).unwrap_or_else(|_| "object".into())
    }

    /// A `TypeError` that says what `what` has to be.
    #[cold]
    pub fn wrong_type(&self, what: &str, expected: &str) -> anyhow::Error {
        let (value, class) = (self.repr(), self.type_name());
        Kind::Type.error(format_args!("{what} must be {expected}, not {value} ({class})"))
    }
}

/// Takes the result of a C API call that is negative when an exception is set.
pub fn status<T: Default + PartialOrd>(gil: Gil, code: T) -> Result<T> {
    if code < T::default() { Err(Exception::fetch(gil)) } else { Ok(code) }
}
