//! NumPy arrays in and out, through NumPy's C API: the quickest way, and the only one that carries
//! ml_dtypes types and any strides.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use anyhow::Result;
use hostline_runtime::{DType, Device, Layout, Owner, Place, View, require};
use pyo3_ffi::*;

use super::lender::{Anchor, Lease, Lender};
use super::{buffer_protocol, dtype};
use crate::interpreter::gil::PythonOwned;
use crate::interpreter::hooks;
use crate::interpreter::object::status;
use crate::{Gil, Object, imported, name};

/// The start of `PyArrayObject`, which is the same in NumPy 1 and 2.
#[repr(C)]
pub(super) struct ArrayFields {
    head: PyObject,
    pub data: *mut u8,
    pub rank: c_int,
    pub shape: *const usize,
    pub strides: *const isize,
    pub base: *mut PyObject,
    pub descriptor: *mut PyObject,
    pub flags: c_int,
    pub weak_references: *mut PyObject,
}

pub(super) const WRITEABLE: c_int = 0x400;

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

#[inline]
pub fn is_array(object: &Object) -> Result<bool> {
    Ok(object.is_instance(imported!(object.gil(), c"numpy", c"ndarray")?))
}

/// The address of a NumPy array's first element; `None` for any other object.
#[inline]
pub fn address_of(object: &Object) -> Result<Option<usize>> {
    // SAFETY: an `ndarray` has this field.
    Ok(is_array(object)?.then(|| unsafe { (*object.as_ptr().cast::<ArrayFields>()).data.addr() }))
}

/// A view that keeps a NumPy array alive; `None` for any other object.
#[inline]
pub fn borrow(object: &Object, lease: Lease) -> Result<Option<View>> {
    let anchor = || if lease == Lease::Long { lock_memory(object) } else { Ok(Anchor::None) };
    // SAFETY: the owner holds the array.
    unsafe { view_of(object, || Ok(Lender::owner(object, anchor()?))) }
}

/// As [`borrow`], but the view keeps nothing alive.
///
/// # Safety
/// The array outlives the view and its clones.
#[inline]
pub unsafe fn lend(object: &Object) -> Result<Option<View>> {
    // SAFETY: the caller's promise.
    unsafe { view_of(object, || Ok(Box::new(()))) }
}

/// Keeps an array's memory from being freed, which a plain reference does not:
///
/// - `resize(refcheck=False)` ignores references, but raises if there is a weak one.
/// - The object given to `ndarray(buffer=)` can be closed or resized, unless it has a `memoryview`.
fn lock_memory(array: &Object) -> Result<Anchor> {
    let (gil, mut root) = (array.gil(), array.clone());
    while is_array(&root)? {
        // SAFETY: an `ndarray` has this field, which is null or a live object.
        unsafe {
            let base = (*root.as_ptr().cast::<ArrayFields>()).base;
            if base.is_null() {
                let weak = Object::steal(PyWeakref_NewRef(root.as_ptr(), ptr::null_mut()))?;
                return Ok(Anchor::Lock { _lock: weak });
            }
            root = Object::borrow(base);
        }
    }
    let movable = [imported!(gil, c"mmap", c"mmap")?, imported!(gil, c"array", c"array")?];
    if root.passes(PyByteArray_Check) || movable.iter().any(|class| root.is_instance(class)) {
        return Ok(Anchor::Lock { _lock: buffer_protocol::memoryview(&root)? });
    }
    Ok(Anchor::None)
}

/// `None` unless `object` is a NumPy array.
///
/// # Safety
/// The array's memory outlives the owner.
#[inline]
pub unsafe fn view_of(
    object: &Object,
    owner: impl FnOnce() -> Result<Owner>,
) -> Result<Option<View>> {
    let gil = object.gil();
    if object.type_ptr().cast() != imported!(gil, c"numpy", c"ndarray")?.as_ptr() {
        if !is_array(object)? {
            return Ok(None);
        }
        refuse_mask_or_unit(object)?;
    }
    let owner = owner()?;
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
        let first = (*array).data as usize;
        let view = View::foreign(first, layout, dtype, Device::cpu().clone(), Place::Host, owner)?;
        Ok(Some(view.with_readonly((*array).flags & WRITEABLE == 0)))
    }
}

#[cold]
pub fn refuse_mask_or_unit(array: &Object) -> Result<()> {
    let why = hooks::EXPLAIN_SUBCLASS.get(array.gil())?.call(&[array])?;
    require!(why.is_none(), Type, "this {} {}", array.type_name(), why.escaped());
    Ok(())
}

/// An array over a host view's memory, which it keeps alive. If it is not `writable`, or the view
/// is read-only, it cannot be made writable later.
pub fn from_view(gil: Gil, view: &View, writable: bool) -> Result<Object> {
    let base = capsule_of(gil, PythonOwned::new(gil, view.buffer().clone()))?;
    // SAFETY: `base` holds the view's buffer.
    unsafe { over(gil, view, writable, base) }
}

/// A new read-only array with a copy of the dense array at `address`.
///
/// # Safety
/// `address` is that of a dense host array of this shape and type.
pub unsafe fn copy_of(gil: Gil, address: usize, shape: &[usize], dtype: DType) -> Result<Object> {
    let (class, (new, _)) = (imported!(gil, c"numpy", c"ndarray")?.as_ptr(), api(gil)?);
    let (descriptor, rank) = (dtype::to_numpy(gil, dtype)?.into_ptr(), shape.len() as c_int);
    let nbytes = shape.iter().product::<usize>() * dtype.size();
    // SAFETY: given no data and no strides, NumPy allocates a dense array of `nbytes`, and takes the
    // reference to the descriptor. Nobody else has that array yet.
    unsafe {
        let (strides, data, like) = (ptr::null(), ptr::null_mut(), ptr::null_mut());
        let array =
            Object::steal(new(class, descriptor, rank, shape.as_ptr(), strides, data, 0, like))?;
        let fields = array.as_ptr().cast::<ArrayFields>();
        ptr::copy_nonoverlapping(address as *const u8, (*fields).data, nbytes);
        (*fields).flags &= !WRITEABLE;
        Ok(array)
    }
}

/// A capsule with no name that owns `value`, and drops it with the GIL held.
pub fn capsule_of<T>(_: Gil, value: T) -> Result<Object> {
    unsafe extern "C" fn release<T>(capsule: *mut PyObject) {
        // SAFETY: the capsule holds the box made below, and is destroyed once.
        drop(unsafe { Box::from_raw(PyCapsule_GetPointer(capsule, ptr::null()).cast::<T>()) });
    }
    let value = Box::into_raw(Box::new(value));
    // SAFETY: the thread holds the GIL. The capsule owns the box, unless making it fails.
    unsafe {
        Object::steal(PyCapsule_New(value.cast(), ptr::null(), Some(release::<T>)))
            .inspect_err(|_| drop(Box::from_raw(value)))
    }
}

/// Where an array over `view` starts. Given null, as an empty view may have, NumPy would allocate
/// and ignore the flags.
pub(super) fn data_of(view: &View) -> *mut u8 {
    assert!(view.is_host());
    (if view.address() == 0 { 64 } else { view.address() }) as *mut u8
}

/// As [`from_view`], with `base` as the array's base.
///
/// # Safety
/// The view's memory stays valid for as long as any code can reach the array.
pub(super) unsafe fn over(gil: Gil, view: &View, writable: bool, base: Object) -> Result<Object> {
    view.buffer().mark_lent();
    let (class, (new, set_base)) = (imported!(gil, c"numpy", c"ndarray")?, api(gil)?);
    let (descriptor, layout) = (dtype::to_numpy(gil, view.dtype())?, view.layout());
    let flags = if writable && !view.is_readonly() { WRITEABLE } else { 0 };
    // SAFETY: the layout lies in the memory that the caller vouches for. NumPy takes the references
    // to the descriptor and the base, even where it fails.
    unsafe {
        let array = Object::steal(new(
            class.as_ptr(),
            descriptor.into_ptr(),
            layout.rank() as c_int,
            layout.shape().as_ptr(),
            layout.strides().as_ptr(),
            data_of(view).cast(),
            flags,
            ptr::null_mut(),
        ))?;
        status(gil, set_base(array.as_ptr(), base.into_ptr()))?;
        Ok(array)
    }
}
