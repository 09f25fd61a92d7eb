//! The NumPy arrays that a host function is given.
//!
//! Making and freeing an array costs a third of a small function's time, and most functions keep
//! none. So an array that nobody has kept becomes a *spare* of its thread, and is pointed at the
//! memory of a later call with the same shape. An array that was kept takes a reference to its
//! memory instead, and is never used again.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;

use anyhow::Result;
use hostline_runtime::{Buffer, DType, View};
use pyo3_ffi::*;

use super::numpy::{self, ArrayFields, WRITEABLE};
use crate::interpreter::gil::PythonOwned;
use crate::{Gil, NeedsGil, Object};

const SPARES_A_THREAD: usize = 16;
/// No element needs a stricter alignment, so NumPy's `aligned` flag depends only on this much.
const ALIGNMENT: usize = 16;

/// What the capsule that is an array's base holds. It is empty unless the array has been kept.
type Memory = Cell<Option<PythonOwned<Buffer>>>;

struct Spare {
    array: Object,
    base: Object,
    /// These three say how the array was made, since a function can change its flags and its type.
    flags: c_int,
    dtype: DType,
    descriptor: Object,
}

thread_local!(static SPARES: RefCell<Vec<NeedsGil<Spare>>> = const { RefCell::new(Vec::new()) });

/// An array over a host view. Python code may keep it for as long as it likes.
pub struct LentArray<'a> {
    spare: ManuallyDrop<Spare>,
    view: &'a View,
}

impl<'a> LentArray<'a> {
    /// If it is not `writable`, or the view is read-only, it cannot be made writable later.
    pub fn new(gil: Gil, view: &'a View, writable: bool) -> Result<LentArray<'a>> {
        let writable = writable && !view.is_readonly();
        let take = |spares: &RefCell<Vec<NeedsGil<Spare>>>| {
            let mut spares = spares.borrow_mut();
            let fits = |it: &NeedsGil<Spare>| it.get(gil).fits(view, writable);
            spares.iter().rposition(fits).map(|at| spares.remove(at).into_inner(gil))
        };
        let spare = match SPARES.try_with(take).ok().flatten() {
            Some(spare) => {
                view.buffer().mark_lent();
                // SAFETY: nothing else refers to the array, and it has the view's type and layout.
                unsafe { (*spare.fields()).data = numpy::data_of(view) };
                spare
            }
            None => Spare::new(gil, view, writable)?,
        };
        Ok(LentArray { spare: ManuallyDrop::new(spare), view })
    }

    pub fn array(&self) -> &Object {
        &self.spare.array
    }
}

impl Drop for LentArray<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the field after `drop`.
        let spare = unsafe { ManuallyDrop::take(&mut self.spare) };
        if !spare.is_untouched() {
            let buffer = PythonOwned::new(spare.array.gil(), self.view.buffer().clone());
            // SAFETY: the capsule holds a `Memory`, which only this line and its destructor touch.
            return unsafe { &*memory_in(spare.base.as_ptr()) }.set(Some(buffer));
        }
        let gil = spare.array.gil();
        let add = |spares: &RefCell<Vec<NeedsGil<Spare>>>| {
            let mut spares = spares.borrow_mut();
            spares.push(NeedsGil::new(spare));
            (spares.len() > SPARES_A_THREAD).then(|| spares.remove(0).into_inner(gil))
        };
        let _oldest = SPARES.try_with(add);
    }
}

fn references(object: &Object) -> Py_ssize_t {
    // SAFETY: the object is alive.
    unsafe { Py_REFCNT(object.as_ptr()) }
}

/// # Safety
/// `capsule` is the live base of a [`Spare`].
unsafe fn memory_in(capsule: *mut PyObject) -> *mut Memory {
    // SAFETY: the caller's promise.
    unsafe { PyCapsule_GetPointer(capsule, ptr::null()).cast() }
}

impl Spare {
    fn new(gil: Gil, view: &View, writable: bool) -> Result<Spare> {
        let base = numpy::capsule_of(gil, Memory::default())?;
        // SAFETY: the `LentArray` borrows the view. When it is dropped, either `base` takes the
        // view's memory, or nothing can reach the array any more.
        let array = unsafe { numpy::over(gil, view, writable, base.clone())? };
        // SAFETY: `array` is an `ndarray`.
        let &ArrayFields { flags, descriptor, .. } = unsafe { &*array.as_ptr().cast() };
        // SAFETY: the array keeps its descriptor alive.
        let descriptor = unsafe { Object::borrow(descriptor) };
        Ok(Spare { array, base, flags, dtype: view.dtype(), descriptor })
    }

    fn fields(&self) -> *mut ArrayFields {
        self.array.as_ptr().cast()
    }

    /// Whether only this spare can reach the array or its base, and they are as they were made.
    fn is_untouched(&self) -> bool {
        references(&self.array) == 1 && references(&self.base) == 2 && {
            // SAFETY: the array is an `ndarray`, which no other thread can reach but weakly.
            let fields = unsafe { &*self.fields() };
            fields.weak_references.is_null()
                && (fields.base, fields.flags) == (self.base.as_ptr(), self.flags)
                && fields.descriptor == self.descriptor.as_ptr()
        }
    }

    fn fits(&self, view: &View, writable: bool) -> bool {
        // SAFETY: the array is an `ndarray` that nothing else refers to.
        let (fields, layout) = (unsafe { &*self.fields() }, view.layout());
        // SAFETY: an array has an extent and a stride for each axis.
        let axis = |at| unsafe { (*fields.shape.add(at), *fields.strides.add(at)) };
        (self.flags & WRITEABLE != 0) == writable
            && self.dtype == view.dtype()
            && fields.data.addr() % ALIGNMENT == view.address() % ALIGNMENT
            && fields.rank as usize == layout.rank()
            && (0..layout.rank()).all(|at| axis(at) == (layout.shape()[at], layout.strides()[at]))
    }
}
