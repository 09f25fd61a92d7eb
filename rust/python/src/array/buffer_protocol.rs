//! The buffer protocol.

use std::borrow::Cow;
use std::ffi::{CString, c_int};
use std::ptr;

use anyhow::Result;
use hostline_runtime::{Buffer, DType, Tuple, View, fail, require};
use pyo3_ffi::*;

use super::lender::{Anchor, Lender};
use super::{numpy, objects};
use crate::interpreter::gil::PythonOwned;
use crate::{Gil, Object, guard, imported, name};

pub fn is_supported(object: &Object) -> bool {
    // SAFETY: `object` is alive.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

pub fn memoryview(object: &Object) -> Result<Object> {
    // SAFETY: `object` is alive, and the result is a new reference.
    unsafe { Object::steal(PyMemoryView_FromObject(object.as_ptr())) }
}

/// Imports an object through a `memoryview`, which keeps it from being resized. NumPy parses the
/// format. A ctypes pointer gives `None`, since its buffer is the pointer and not the data.
pub fn import(object: &Object) -> Result<Option<View>> {
    let memory = memoryview(object)?;
    let format = memory.getattr(name!(c"format"))?;
    let format = format.as_str()?.trim_start_matches(['<', '>', '@', '=']);
    if matches!(format, "P" | "z" | "Z") || format.starts_with(['&', 'X']) {
        return Ok(None);
    }
    let array = imported!(object.gil(), c"numpy", c"asarray")?.call(&[&memory])?;
    // SAFETY: the array is over the memory that the owner holds.
    unsafe { numpy::view_of(&array, || Ok(Lender::owner(&memory, Anchor::None))) }
}

/// A `memoryview` of a host view. A type that has no format shows as unsigned integers.
pub fn map(gil: Gil, view: &View) -> Result<Object> {
    require_host(view)?;
    super::wait_for_writes(gil, view)?;
    let view = view.lend()?.into_owned();
    let dtype = match format(view.dtype()) {
        Some(_) => view.dtype(),
        None => DType::parse(&format!("uint{}", 8 * view.dtype().size()))?,
    };
    memoryview(&objects::wrap_view(gil, view.with_dtype(dtype))?)
}

pub fn require_host(view: &View) -> Result<()> {
    require!(
        view.is_host(),
        Buffer,
        "the host cannot reach {view}; copy it with numpy() or hl.copy, or allocate with pinned=True"
    );
    Ok(())
}

fn format(dtype: DType) -> Option<CString> {
    let code = match dtype.name() {
        None => return CString::new(format!("{}x", dtype.size())).ok(),
        Some("bool") => c"?",
        Some("int8") => c"b",
        Some("int16") => c"h",
        Some("int32") => c"i",
        Some("int64") => c"l",
        Some("uint8") => c"B",
        Some("uint16") => c"H",
        Some("uint32") => c"I",
        Some("uint64") => c"L",
        Some("float16") => c"e",
        Some("float32") => c"f",
        Some("float64") => c"d",
        Some("complex64") => c"Zf",
        Some("complex128") => c"Zd",
        Some(_) => return None,
    };
    Some(code.into())
}

/// Checks a consumer's flags, and returns the format if it wants one.
fn check_request(view: &View, flags: c_int) -> Result<Option<CString>> {
    let wants = |flag| flags & flag == flag;
    require_host(view)?;
    require!(
        !(wants(PyBUF_WRITABLE) && view.is_readonly()),
        Buffer,
        "{view} is read-only; write to a copy"
    );
    let layout = view.layout();
    let (is_c, is_fortran) = (layout.is_dense(), layout.transposed(None)?.is_dense());
    require!(
        (is_c || (wants(PyBUF_STRIDES) && !wants(PyBUF_C_CONTIGUOUS)))
            && (is_fortran || !wants(PyBUF_F_CONTIGUOUS))
            && (is_c || is_fortran || !wants(PyBUF_ANY_CONTIGUOUS)),
        Buffer,
        "the consumer needs contiguous memory, but {view} has strides {}; use hl.contiguous",
        Tuple(layout.strides())
    );
    match wants(PyBUF_FORMAT).then(|| format(view.dtype())) {
        Some(None) => fail!(
            Buffer,
            "the buffer protocol has no format for {}; use numpy(), map() or DLPack",
            view.dtype()
        ),
        format => Ok(format.flatten()),
    }
}

/// What a consumer's `Py_buffer` points into, beside its exporter.
struct Loan {
    format: Option<CString>,
    /// The memory of a queued allocation, which its exporter does not hold.
    _memory: Option<PythonOwned<Buffer>>,
}

/// The `bf_getbuffer` of `BufferView` and `Buffer`.
///
/// # Safety
/// Python calls it, with a live exporter and room for the answer.
pub unsafe extern "C" fn get(
    exporter: *mut PyObject,
    answer: *mut Py_buffer,
    flags: c_int,
) -> c_int {
    // SAFETY: the shape and strides lie in the exporter, which the answer keeps alive.
    let filled = guard("buffer protocol", |gil| unsafe {
        answer.write(Py_buffer::new());
        let exporter = Object::borrow(exporter);
        let Some(view) = objects::unwrap_memory(&exporter) else {
            fail!(Buffer, "this {} was never initialised", exporter.type_name());
        };
        let (answer, layout) = (&mut *answer, view.layout());
        let (format, lent) = (check_request(view, flags)?, view.lend()?);
        super::wait_for_writes(gil, view)?;
        let _memory =
            matches!(lent, Cow::Owned(_)).then(|| PythonOwned::new(gil, lent.buffer().clone()));
        let loan = Box::leak(Box::new(Loan { format, _memory }));
        answer.format = loan.format.as_ref().map_or(ptr::null(), |it| it.as_ptr()).cast_mut();
        answer.internal = ptr::from_mut(loan).cast();
        answer.buf = lent.address() as *mut _;
        answer.len = layout.nbytes() as isize;
        answer.itemsize = layout.itemsize() as isize;
        answer.readonly = view.is_readonly().into();
        answer.ndim = if flags & PyBUF_ND == 0 { 1 } else { layout.rank() as c_int };
        if flags & PyBUF_ND != 0 && layout.rank() > 0 {
            answer.shape = layout.shape().as_ptr().cast_mut().cast();
            if flags & PyBUF_STRIDES == PyBUF_STRIDES {
                answer.strides = layout.strides().as_ptr().cast_mut();
            }
        }
        answer.obj = exporter.into_ptr();
        Ok(())
    });
    if filled.is_ok() { 0 } else { -1 }
}

/// The `bf_releasebuffer` that goes with [`get`].
///
/// # Safety
/// Python calls it once for each answer of [`get`].
pub unsafe extern "C" fn release(_: *mut PyObject, answer: *mut Py_buffer) {
    // SAFETY: `internal` is the loan that `get` leaked.
    drop(unsafe { Box::from_raw((*answer).internal.cast::<Loan>()) });
}
