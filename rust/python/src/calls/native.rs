//! A C function as a call's function. It never takes the GIL.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use anyhow::Result;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLTensor};
use hostline_runtime::calls::{Function, Run};
use hostline_runtime::{View, fail, require};
use smallvec::SmallVec;

use super::Convention;
use crate::interpreter::hooks;
use crate::{Held, Object, name};

type Entry = unsafe extern "C" fn(
    user_data: *mut c_void,
    args: *const DLTensor,
    n_args: i32,
    outs: *mut DLTensor,
    n_outs: i32,
) -> c_int;

pub struct Native {
    entry: Entry,
    user_data: usize,
    name: Arc<str>,
    /// Keeps alive the code and the user data, where they were given as objects.
    _owner: Held,
}

pub fn is_native(function: &Object) -> Result<bool> {
    Ok(function.is_instance(hooks::NATIVE.get(function.gil())?))
}

impl Native {
    pub fn new(native: &Object, convention: &Convention) -> Result<Native> {
        for (index, arg) in convention.args.iter().enumerate() {
            if let Some(arg) = arg.as_ref().and_then(|arg| arg.get(native.gil()).optional()) {
                let expected = "an array or None; a Native function gets the rest by user_data";
                return Err(arg.wrong_type(&format!("argument {index}"), expected));
            }
        }
        let address: usize = native.getattr(name!(c"address"))?.to_int("address")?;
        require!(address != 0, Value, "the Native function's address is null; give a function's");
        Ok(Native {
            // SAFETY: whoever makes a `Native` vouches for its signature.
            entry: unsafe { std::mem::transmute::<usize, Entry>(address) },
            user_data: native.getattr(name!(c"user_data"))?.to_int("user_data")?,
            name: format!("the native function at {address:#x}").into(),
            _owner: Held::new(native.clone()),
        })
    }
}

impl Function for Native {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn run(&self, run: &Run) -> Result<()> {
        let args = run.dense_args()?;
        let views = args.iter().chain(run.outs());
        let strides: SmallVec<[SmallVec<[i64; 4]>; 4]> = views.clone().map(strides_of).collect();
        let tensors = views.zip(&strides).map(|(view, strides)| tensor_of(view, strides));
        let mut tensors: SmallVec<[DLTensor; 4]> = tensors.collect::<Result<_>>()?;
        let (args, outs) = tensors.split_at_mut(run.args().len());
        let (n_args, n_outs) = (args.len() as i32, outs.len() as i32);
        // SAFETY: the tensors describe live host memory, and outlive the call.
        let status = unsafe {
            (self.entry)(self.user_data as _, args.as_ptr(), n_args, outs.as_mut_ptr(), n_outs)
        };
        require!(status == 0, Runtime, "it returned {status}, and only 0 means success");
        Ok(())
    }
}

fn strides_of(view: &View) -> SmallVec<[i64; 4]> {
    let dense = view.layout().to_dense();
    dense.strides().iter().map(|&stride| stride as i64 / dense.itemsize() as i64).collect()
}

fn tensor_of(view: &View, strides: &[i64]) -> Result<DLTensor> {
    let Some((code, bits, lanes)) = view.dtype().to_dlpack() else {
        fail!(Type, "DLPack cannot describe {}; view the array as uint8", view.dtype());
    };
    Ok(DLTensor {
        data: view.address() as *mut c_void,
        device: DLDevice::CPU,
        ndim: view.shape().len() as i32,
        dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
        // Extents fit 63 bits, so a `usize` reads the same as an `i64`.
        shape: view.shape().as_ptr() as *mut i64,
        strides: strides.as_ptr().cast_mut(),
        byte_offset: 0,
    })
}
