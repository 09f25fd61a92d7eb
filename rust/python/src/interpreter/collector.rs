//! Showing Python's cycle collector the objects that hostline's classes hold.
//!
//! The collector clears whatever only garbage refers to. So an instance may report a reference only
//! if nothing can use that reference once the instance is garbage. A runtime value may also be held
//! by queued work, so the references inside it are reported only while instances alone hold it.
//!
//! That can change on another thread between the collector's passes, and an object that one pass
//! sees and the next does not would be cleared. So the instance also has a second reference to each
//! such object, and always reports that one.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, Weak};

use hostline_runtime::threads::{lock, push_weak};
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

/// The second references to the objects that a recorded function holds.
pub struct Shown {
    objects: Vec<Held>,
    /// The same for each set of values that has been fed to the function and is still kept.
    pub fed: Recorded,
}

impl Shown {
    /// The function keeps the result, and its own references to `objects`, for as long as it lives.
    pub fn new<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Arc<Shown> {
        let objects = objects.into_iter().cloned().map(Held::new).collect();
        Arc::new(Shown { objects, fed: Recorded::default() })
    }
}

/// What a command buffer's functions hold.
#[derive(Default)]
pub struct Recorded(Mutex<Vec<Weak<Shown>>>);

impl Recorded {
    pub fn add(&self, shown: &Arc<Shown>) {
        push_weak(&mut lock(&self.0), Arc::downgrade(shown));
    }

    /// As [`Traverse::traverse`]. With `is_shared`, something else may yet call the functions.
    pub fn traverse(&self, gil: Gil, is_shared: bool, visit: &mut dyn FnMut(&Object)) {
        // This may become the last owner of a `Shown`. That is safe inside the collector, because
        // dropping a `Held` runs no Python and changes no reference count until later.
        for shown in lock(&self.0).iter().filter_map(Weak::upgrade) {
            shown.fed.traverse(gil, is_shared, visit);
            for object in shown.objects.iter().map(|held| held.get(gil)) {
                visit(object);
                if !is_shared {
                    visit(object);
                }
            }
        }
    }
}
