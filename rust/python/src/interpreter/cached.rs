//! Objects that are made on first use: attribute names, and what is imported.

use std::ffi::CStr;
use std::sync::OnceLock;

use anyhow::Result;

use crate::{Gil, Object};

/// An object that is made on first use and never released. No lock is held while it is made, since
/// making it may let go of the GIL; the loser of a race is dropped.
pub struct Cached(OnceLock<Object>);

// SAFETY: the object is reached only by threads that hold the GIL, and is never dropped.
unsafe impl Sync for Cached {}

impl Cached {
    #[expect(clippy::new_without_default, reason = "only statics have this type")]
    pub const fn new() -> Cached {
        Cached(OnceLock::new())
    }

    #[inline]
    pub fn get(&self, _: Gil) -> Option<&Object> {
        self.0.get()
    }

    #[inline]
    pub fn get_or_make(&self, gil: Gil, make: impl FnOnce() -> Result<Object>) -> Result<&Object> {
        match self.get(gil) {
            Some(object) => Ok(object),
            None => make().map(|object| self.0.get_or_init(|| object)),
        }
    }
}

/// A string that is interned on first use. [`name!`](crate::name) makes one.
pub struct Name(pub &'static CStr, pub Cached);

/// An attribute's name or an item's key.
pub trait Key {
    fn get(&self, gil: Gil) -> &Object;
}

impl Key for Name {
    #[inline]
    fn get(&self, gil: Gil) -> &Object {
        self.1.get_or_make(gil, || gil.interned(self.0)).expect("memory for a name")
    }
}

impl Key for Object {
    fn get(&self, _: Gil) -> &Object {
        self
    }
}

/// A `Result<&'static Object>` that is computed once: `cached!(gil, gil.import(c"numpy"))`.
#[macro_export]
macro_rules! cached {
    ($gil:expr, $make:expr) => {{
        static CELL: $crate::interpreter::cached::Cached =
            $crate::interpreter::cached::Cached::new();
        CELL.get_or_make($gil, || $make)
    }};
}

/// A `&'static Name`: `object.getattr(name!(c"shape"))`.
#[macro_export]
macro_rules! name {
    ($text:literal) => {{
        static NAME: $crate::interpreter::cached::Name =
            $crate::interpreter::cached::Name($text, $crate::interpreter::cached::Cached::new());
        &NAME
    }};
}

/// A module's attribute, as a `Result<&'static Object>`: `imported!(gil, c"numpy", c"dtype")`.
#[macro_export]
macro_rules! imported {
    ($gil:expr, $module:literal, $name:literal) => {
        $crate::cached!($gil, $gil.import($module)?.getattr($crate::name!($name)))
    };
}
