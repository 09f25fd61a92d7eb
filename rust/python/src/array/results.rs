//! New arrays of the same kind as an operation's input.

use anyhow::Result;
use hostline_runtime::{DType, View};

use super::objects::wrap_view;
use super::{exchange, numpy};
use crate::interpreter::{convert, hooks};
use crate::streams::dlpack_api::DlpackApi;
use crate::streams::frameworks::Origin;
use crate::{Object, imported, name};

/// A dense GPU array like `array` from its own framework's allocator, which is quick and serves
/// that framework's graphs. `None` where there is no such allocator.
pub fn empty_on_gpu(array: &Object, origin: Origin, like: &View) -> Result<Option<Object>> {
    let gil = array.gil();
    let shape = || convert::tuple_of(gil, like.shape());
    match origin {
        _ if like.is_host() => Ok(None),
        Origin::Torch => array.call_method(name!(c"new_empty"), &[&shape()?]).map(Some),
        Origin::CuPy => {
            let empty = imported!(gil, c"cupy", c"empty")?;
            let (device, none) = (array.getattr(name!(c"device"))?, gil.none());
            let (shape, dtype) = (shape()?, array.getattr(name!(c"dtype"))?);
            device.call_method(name!(c"__enter__"), &[])?;
            let result = empty.call(&[&shape, &dtype]);
            device.call_method(name!(c"__exit__"), &[&none, &none, &none])?;
            result.map(Some)
        }
        _ => Ok(None),
    }
}

/// `view` as an array of the kind of `original`, without a copy; else as a `BufferView`.
pub fn adopt(view: View, original: &Object, origin: Origin) -> Result<Object> {
    let gil = original.gil();
    match origin {
        Origin::NumPy => numpy::from_view(gil, &view, true),
        Origin::Torch => {
            // DLPack does not tell all of torch's one-byte types apart.
            let is_byte = view.dtype().size() == 1;
            let view = if is_byte { view.with_dtype(DType::UINT8) } else { view };
            let tensor = match DlpackApi::of_tensors(&original.class())? {
                Some(api) => exchange::export(api, gil, &view)?,
                None => {
                    imported!(gil, c"torch", c"from_dlpack")?.call(&[&wrap_view(gil, view)?])?
                }
            };
            let dtype = original.getattr(name!(c"dtype"))?;
            match is_byte && !tensor.getattr(name!(c"dtype"))?.is(&dtype) {
                true => tensor.call_method(name!(c"view"), &[&dtype]),
                false => Ok(tensor),
            }
        }
        Origin::Jax => hooks::JAX_ARRAY_LIKE.get(gil)?.call(&[&wrap_view(gil, view)?, original]),
        Origin::CuPy | Origin::Other => wrap_view(gil, view),
    }
}
