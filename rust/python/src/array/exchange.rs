//! Importing and exporting arrays through DLPack's C exchange API, with no call of Python code.

use std::mem::MaybeUninit;
use std::ptr;

use anyhow::{Context, Result};
use dlpark::ffi::{DLDeviceType, DLManagedTensorVersioned};
use dlpark::{DlpackFlags, Managed};
use hostline_runtime::{Fault, Kind, Owner, View};

use super::dlpack::open_device;
use super::{Producer, redescribed};
use crate::interpreter::error::Exception;
use crate::interpreter::object::status;
use crate::streams::dlpack_api::DlpackApi;
use crate::streams::{self};
use crate::{Gil, NeedsGil, Object};

pub(super) fn import(api: DlpackApi, array: &Object) -> Result<(View, Producer)> {
    let export = api.0.managed_tensor_from_py_object_no_sync.expect("checked by `DlpackApi::of`");
    let mut raw = ptr::null_mut();
    // SAFETY: the table is that of the array's class. On success the tensor is the caller's,
    // and it keeps its memory alive.
    let view = unsafe {
        if export(array.as_ptr().cast(), &mut raw) != 0 {
            let message = format!("this {} has no strided memory to share", array.type_name());
            return Err(Exception::fetch(array.gil()))
                .context(Fault { kind: Kind::Buffer, message });
        }
        let managed = Managed::<DLManagedTensorVersioned>::from_raw(raw)?;
        let (tensor, flags) = (*managed.tensor(), managed.flags());
        open_device(array.gil(), tensor.device)?;
        View::from_dlpack(&tensor, || Box::new(NeedsGil::new(managed)))?
            .with_readonly(flags.contains(DlpackFlags::READ_ONLY))
    };
    with_producer(api, array.gil(), view)
}

/// As [`import`], and quicker, for a caller that keeps the memory alive itself. `owner` is told
/// whether the array is in host memory.
///
/// # Safety
/// What `owner` returns keeps the array's memory alive.
pub(super) unsafe fn describe(
    api: DlpackApi,
    array: &Object,
    owner: impl FnOnce(bool) -> Result<Owner>,
) -> Result<(View, Producer)> {
    let Some(fill) = api.0.dltensor_from_py_object_no_sync else {
        let (view, producer) = import(api, array)?;
        let owner = owner(view.is_host())?;
        // SAFETY: the caller's promise.
        return Ok((unsafe { redescribed(&view, view.layout().clone(), owner)? }, producer));
    };
    let mut tensor = MaybeUninit::uninit();
    // SAFETY: the table is that of the array's class. On success it has filled the tensor, whose
    // shape and strides lie in the array. If other threads have run since, it is filled again.
    let view = unsafe {
        status(array.gil(), fill(array.as_ptr().cast(), tensor.as_mut_ptr()))?;
        let device = tensor.assume_init_ref().device;
        if open_device(array.gil(), device)? {
            return describe(api, array, owner);
        }
        let owner = owner(device.device_type != DLDeviceType::CUDA)?;
        View::from_dlpack(tensor.assume_init_ref(), || owner)?
    };
    with_producer(api, array.gil(), view)
}

#[inline]
fn with_producer(api: DlpackApi, gil: Gil, view: View) -> Result<(View, Producer)> {
    if view.is_host() {
        return Ok((view, Producer::Nothing));
    }
    let stream =
        streams::wrap_current(gil, api.current_stream(gil, view.device())?, view.device())?;
    Ok((view, Producer::Stream(stream)))
}

/// An array of this class over `view`. It does no ordering.
pub fn export(api: DlpackApi, gil: Gil, view: &View) -> Result<Object> {
    let adopt = api.0.managed_tensor_to_py_object_no_sync.expect("checked by `DlpackApi::of`");
    let (tensor, mut array) = (view.to_dlpack(false)?.into_raw(), ptr::null_mut());
    // SAFETY: the call takes the tensor, and gives a new reference or sets an exception.
    unsafe {
        status(gil, adopt(tensor, &mut array))?;
        Object::steal(array.cast())
    }
}
