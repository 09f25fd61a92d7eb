//! Showing Python's cycle collector the objects that hostline's classes hold.
//!
//! An instance may report a reference only if nothing can use it once the instance is garbage. So
//! what lies inside a shared runtime value is reported only while instances are its sole holders.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, Weak};

use hostline_runtime::threads::lock;
use pyo3_ffi::visitproc;

use crate::{Gil, Held, Object};

/// The value of a class that is declared with the shim's `collected`.
pub trait Traverse {
    /// Visits each reference once. It must neither block nor run Python.
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object));
}

/// A class's `tp_traverse`.
///
/// # Safety
/// Python's collector calls it, with its `visitproc` and that function's argument.
pub unsafe fn traverse(value: &impl Traverse, visit: usize, argument: usize) -> c_int {
    let mut status = 0;
    // SAFETY: the caller's promise.
    unsafe {
        let visit = std::mem::transmute::<usize, visitproc>(visit);
        value.traverse(Gil::assume(), &mut |object| {
            if status == 0 {
                status = visit(object.as_ptr(), argument as *mut c_void);
            }
        });
    }
    status
}

/// Defines the function that a class's bridge declares as `traverse`, for the class's value or for
/// a field of it: `collected!(traverse_view, PyView => .0)`.
#[macro_export]
macro_rules! collected {
    ($name:ident, $class:ty $(=> .$field:tt)?) => {
        unsafe fn $name(value: &$class, visit: usize, argument: usize) -> i32 {
            // SAFETY: the shim passes on what the collector gave it.
            unsafe { $crate::interpreter::collector::traverse(&(*value)$(.$field)?, visit, argument) }
        }
    };
}

/// A second reference to each object that a recorded function holds. Its command buffer always
/// reports these, so the objects stay reachable if a run starts between the collector's passes.
pub struct Shown(Vec<Held>);

impl Shown {
    /// The function keeps the result, and its own references to `objects`, for as long as it lives.
    pub fn new<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Arc<Shown> {
        Arc::new(Shown(objects.into_iter().cloned().map(Held::new).collect()))
    }
}

/// The functions of a command buffer.
#[derive(Default)]
pub struct Recorded(Mutex<Vec<Weak<Shown>>>);

impl Recorded {
    pub fn add(&self, shown: &Arc<Shown>) {
        lock(&self.0).push(Arc::downgrade(shown));
    }

    /// As [`Traverse::traverse`]. With `is_shared`, something else may yet call the functions.
    pub fn traverse(&self, gil: Gil, is_shared: bool, visit: &mut dyn FnMut(&Object)) {
        for shown in lock(&self.0).iter().filter_map(Weak::upgrade) {
            for object in shown.0.iter().map(|held| held.get(gil)) {
                visit(object);
                if !is_shared {
                    visit(object);
                }
            }
        }
    }
}
