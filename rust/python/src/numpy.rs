//! NumPy arrays in and out, through NumPy's C API: the quickest way, and the only one that carries
//! ml_dtypes types and any strides.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use anyhow::Result;
use hostline_runtime::{Buffer, Device, Layout, Owner, Place, View, require};
use pyo3_ffi::*;

use crate::gil::{Held, Prompt};
use crate::object::status;
use crate::{Gil, Object, dtype, imported, name};

/// The start of `PyArrayObject`, which is the same in NumPy 1 and 2.
#[repr(C)]
struct ArrayFields {
    head: PyObject,
    data: *mut u8,
    rank: c_int,
    shape: *const usize,
    strides: *const isize,
    base: *mut PyObject,
    descriptor: *mut PyObject,
    flags: c_int,
}

const WRITEABLE: c_int = 0x400;

type NewFromDescr = unsafe extern "C" fn(
    class: *mut PyObject,
    descriptor: *mut PyObject,
    rank: c_int,
    shape: *const usize,
    strides: *const isize,
    data: *mut c_void,
    flags: c_int,
    template: *mut PyObject,
) -> *mut PyObject;
type SetBaseObject = unsafe extern "C" fn(array: *mut PyObject, base: *mut PyObject) -> c_int;

fn api(gil: Gil) -> Result<&'static (NewFromDescr, SetBaseObject)> {
    static API: OnceLock<(NewFromDescr, SetBaseObject)> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    let module = gil
        .import(c"numpy._core._multiarray_umath")
        .or_else(|_| gil.import(c"numpy.core._multiarray_umath"))?;
    let capsule = module.getattr(name!(c"_ARRAY_API"))?;
    // SAFETY: the capsule holds NumPy's static table, whose entries keep their places and types.
    unsafe {
        let table = PyCapsule_GetPointer(capsule.as_ptr(), ptr::null()).cast::<*const c_void>();
        require!(!table.is_null(), Runtime, "NumPy's C API is missing; reinstall NumPy");
        let new = mem::transmute::<*const c_void, NewFromDescr>(*table.add(94));
        let set_base = mem::transmute::<*const c_void, SetBaseObject>(*table.add(282));
        Ok(API.get_or_init(|| (new, set_base)))
    }
}

/// A view that keeps a NumPy array alive; `None` for any other object.
#[inline]
pub fn borrow(object: &Object) -> Result<Option<View>> {
    view_of(object, || Box::new(Held::new(object.clone())))
}

/// As [`borrow`], but the view keeps nothing alive.
///
/// # Safety
/// The array outlives the view and its clones.
#[inline]
pub unsafe fn lend(object: &Object) -> Result<Option<View>> {
    view_of(object, || Box::new(()))
}

#[inline]
fn view_of(object: &Object, owner: impl FnOnce() -> Owner) -> Result<Option<View>> {
    if !object.is_instance(imported!(object.gil(), c"numpy", c"ndarray")?) {
        return Ok(None);
    }
    // SAFETY: an `ndarray` has these fields, one extent and stride an axis, and memory that lives
    // as long as it does. They are read after `from_numpy`, which may run Python.
    unsafe {
        let array = object.as_ptr().cast::<ArrayFields>();
        let dtype = dtype::from_numpy(&Object::borrow((*array).descriptor))?;
        let layout = match (*array).rank as usize {
            0 => Layout::dense(&[], dtype.size())?,
            rank => Layout::new(
                slice::from_raw_parts((*array).shape, rank),
                slice::from_raw_parts((*array).strides, rank),
                dtype.size(),
            )?,
        };
        let (first, owner) = ((*array).data as usize, owner());
        let view = View::foreign(first, layout, dtype, Device::cpu().clone(), Place::Host, owner)?;
        Ok(Some(view.with_readonly((*array).flags & WRITEABLE == 0)))
    }
}

/// An array over a host view's memory, which it keeps alive. If it is not `writable`, or the view
/// is read-only, it cannot be made writable later.
pub fn from_view(gil: Gil, view: &View, writable: bool) -> Result<Object> {
    unsafe extern "C" fn release(capsule: *mut PyObject) {
        // SAFETY: the capsule holds the box made below, and is destroyed once.
        let buffer = unsafe { Box::from_raw(PyCapsule_GetPointer(capsule, ptr::null()).cast()) };
        drop::<Box<Prompt<Buffer>>>(buffer);
    }
    assert!(view.is_host());
    view.buffer().mark_lent();
    let (class, (new, set_base)) = (imported!(gil, c"numpy", c"ndarray")?, api(gil)?);
    let (descriptor, layout) = (dtype::to_numpy(gil, view.dtype())?, view.layout());
    let flags = if writable && !view.is_readonly() { WRITEABLE } else { 0 };
    // Given null, as an empty array may have, NumPy would allocate and ignore the flags.
    let data = if view.address() == 0 { 64 } else { view.address() } as *mut c_void;
    // SAFETY: the layout lies in the buffer, which the array's base keeps alive. NumPy takes the
    // references to the descriptor and the base, even where it fails.
    unsafe {
        let array = Object::steal(new(
            class.as_ptr(),
            descriptor.into_ptr(),
            layout.rank() as c_int,
            layout.shape().as_ptr(),
            layout.strides().as_ptr(),
            data,
            flags,
            ptr::null_mut(),
        ))?;
        let buffer = Box::into_raw(Box::new(Prompt::new(gil, view.buffer().clone())));
        let base = Object::steal(PyCapsule_New(buffer.cast(), ptr::null(), Some(release)))
            .inspect_err(|_| drop(Box::from_raw(buffer)))?;
        status(gil, set_base(array.as_ptr(), base.into_ptr()))?;
        Ok(array)
    }
}
