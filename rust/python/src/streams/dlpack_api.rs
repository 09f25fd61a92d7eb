//! DLPack's C exchange API: a table of functions on an array's class, and the quick way to torch.

use std::ptr;
use std::sync::OnceLock;

use anyhow::Result;
use dlpark::ffi::{DLDeviceType, DLPackExchangeAPI};
use hostline_runtime::Device;
use pyo3_ffi::{PyCapsule_GetPointer, PyErr_Clear};

use crate::interpreter::object::status;
use crate::{Gil, Object, imported, name};

#[derive(Clone, Copy)]
pub struct DlpackApi(pub &'static DLPackExchangeAPI);

// SAFETY: the table is constant, and its functions are called only with the GIL.
unsafe impl Send for DlpackApi {}
// SAFETY: as above.
unsafe impl Sync for DlpackApi {}

impl DlpackApi {
    /// The table of a class, if it has a complete one for DLPack 1.
    pub fn of(class: &Object) -> Result<Option<DlpackApi>> {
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
            Ok(table.map(DlpackApi))
        }
    }

    /// As [`DlpackApi::of`], which is asked only once about `torch.Tensor` itself.
    pub fn of_tensors(class: &Object) -> Result<Option<DlpackApi>> {
        static PLAIN: OnceLock<Option<DlpackApi>> = OnceLock::new();
        match (class.is(imported!(class.gil(), c"torch", c"Tensor")?), PLAIN.get()) {
            (false, _) => DlpackApi::of(class),
            (true, Some(known)) => Ok(*known),
            (true, None) => DlpackApi::of(class).inspect(|found| _ = PLAIN.set(*found)),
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
