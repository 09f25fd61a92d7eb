//! DLPack's C exchange API: a table of functions on an array's class, and the quick way to torch.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use dlpark::ffi::{DLDeviceType, DLManagedTensorVersioned, DLPackExchangeAPI};
use dlpark::{DlpackFlags, Managed};
use hostline_runtime::{Device, Fault, Kind, Owner, View};
use pyo3_ffi::*;

use super::dlpack::open_device;
use super::{Producer, redescribed};
use crate::error::Exception;
use crate::object::status;
use crate::{Deferred, Gil, Object, imported, name, streams};

#[derive(Clone, Copy)]
pub struct Exchange(&'static DLPackExchangeAPI);

// SAFETY: the table is constant, and its functions are called only with the GIL.
unsafe impl Send for Exchange {}
// SAFETY: as above.
unsafe impl Sync for Exchange {}

impl Exchange {
    /// The table of a class, if it has a complete one for DLPack 1.
    pub fn of(class: &Object) -> Result<Option<Exchange>> {
        let Some(capsule) = class.find_attr(name!(c"__dlpack_c_exchange_api__"))? else {
            return Ok(None);
        };
        // SAFETY: a capsule of this name holds a table that lives as long as the process, and each
        // header leads to that of an older version or to null.
        unsafe {
            let table = PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr());
            if table.is_null() {
                PyErr_Clear();
            }
            let mut header = table.cast::<dlpark::ffi::DLPackExchangeAPIHeader>();
            while !header.is_null() && (*header).version.major != 1 {
                header = (*header).prev_api;
            }
            let table = header.cast::<DLPackExchangeAPI>().as_ref().filter(|table| {
                table.managed_tensor_from_py_object_no_sync.is_some()
                    && table.managed_tensor_to_py_object_no_sync.is_some()
                    && table.current_work_stream.is_some()
            });
            Ok(table.map(Exchange))
        }
    }

    /// As [`Exchange::of`], which is asked only once about `torch.Tensor` itself.
    pub fn of_tensors(class: &Object) -> Result<Option<Exchange>> {
        static PLAIN: OnceLock<Option<Exchange>> = OnceLock::new();
        match (class.is(imported!(class.gil(), c"torch", c"Tensor")?), PLAIN.get()) {
            (false, _) => Exchange::of(class),
            (true, Some(known)) => Ok(*known),
            (true, None) => Exchange::of(class).inspect(|found| _ = PLAIN.set(*found)),
        }
    }

    pub(super) fn import(self, array: &Object) -> Result<(View, Producer)> {
        let export = self.0.managed_tensor_from_py_object_no_sync.expect("checked by `of`");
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
            View::from_dlpack(&tensor, || Box::new(Deferred::new(managed)))?
                .with_readonly(flags.contains(DlpackFlags::READ_ONLY))
        };
        self.with_producer(array.gil(), view)
    }

    /// As [`Exchange::import`], and quicker, for a caller that holds the memory itself.
    ///
    /// # Safety
    /// `owner` keeps the array's memory alive.
    pub(super) unsafe fn describe(self, array: &Object, owner: Owner) -> Result<(View, Producer)> {
        let Some(describe) = self.0.dltensor_from_py_object_no_sync else {
            let (view, producer) = self.import(array)?;
            // SAFETY: the caller's promise.
            return Ok((unsafe { redescribed(&view, view.layout().clone(), owner)? }, producer));
        };
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the table is that of the array's class. On success it has filled the tensor,
        // whose shape and strides are read before any Python runs.
        let view = unsafe {
            status(array.gil(), describe(array.as_ptr().cast(), tensor.as_mut_ptr()))?;
            if open_device(array.gil(), tensor.assume_init_ref().device)? {
                return self.describe(array, owner);
            }
            View::from_dlpack(tensor.assume_init_ref(), || owner)?
        };
        self.with_producer(array.gil(), view)
    }

    #[inline]
    fn with_producer(self, gil: Gil, view: View) -> Result<(View, Producer)> {
        if view.is_host() {
            return Ok((view, Producer::Nothing));
        }
        let stream =
            streams::wrap_current(gil, self.current_stream(gil, view.device())?, view.device())?;
        Ok((view, Producer::Stream(stream)))
    }

    /// An array of this class over `view`. It does no ordering.
    pub fn export(self, gil: Gil, view: &View) -> Result<Object> {
        let adopt = self.0.managed_tensor_to_py_object_no_sync.expect("checked by `of`");
        let (tensor, mut array) = (view.to_dlpack(false)?.into_raw(), ptr::null_mut());
        // SAFETY: the call takes the tensor, and gives a new reference or sets an exception.
        unsafe {
            status(gil, adopt(tensor, &mut array))?;
            Object::steal(array.cast())
        }
    }

    pub fn current_stream(self, gil: Gil, gpu: &Device) -> Result<usize> {
        let current = self.0.current_work_stream.expect("checked by `of`");
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local, and a failure sets an exception.
        status(gil, unsafe { current(DLDeviceType::CUDA, gpu.index() as i32, &mut handle) })?;
        Ok(handle as usize)
    }
}
