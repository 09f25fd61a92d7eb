//! `__cuda_array_interface__`, versions 0 to 3.

use anyhow::Result;
use hostline_runtime::{Device, Layout, Place, View, fail, gpu, require};
use pyo3_ffi::PyDict_Check;

use super::dtype;
use super::lender::{Anchor, Lender};
use super::{Producer, order_export, protocol_handle};
use crate::interpreter::cached::{Key, Name};
use crate::interpreter::{convert, error};
use crate::{Gil, Object, imported, name, streams, without_gil};

pub(super) fn import(array: &Object, interface: &Object) -> Result<(View, Producer)> {
    if !interface.passes(PyDict_Check) {
        return Err(interface.wrong_type("__cuda_array_interface__", "a dict"));
    }
    let entry = |key: &Name| interface.call_method(name!(c"get"), &[key.get(array.gil())]);
    require!(entry(name!(c"mask"))?.is_none(), Buffer, "the array has a mask; pass its data alone");
    let dtype = dtype::parse(&entry(name!(c"typestr"))?)?;
    let shape = convert::integers(&entry(name!(c"shape"))?, "shape")?;
    let layout = match convert::optional_integers(&entry(name!(c"strides"))?, "strides")? {
        Some(strides) => Layout::new(&shape, &strides, dtype.size())?,
        None => Layout::dense(&shape, dtype.size())?,
    };
    let data = entry(name!(c"data"))?;
    let (first, readonly) = match data.items().as_deref() {
        Ok([first, readonly]) => (first.to_int("the data's address")?, readonly.is_true()?),
        _ => {
            return Err(
                data.wrong_type("the data of __cuda_array_interface__", "(address, read_only)")
            );
        }
    };
    let gpu = without_gil(array.gil(), || match layout.is_empty() {
        true => gpu::current_index().map(Some),
        false => gpu::gpu_of_address(first),
    })?;
    let (device, place) = match gpu {
        Some(index) => (streams::gpu(array.gil(), index)?, Place::Device),
        None => (Device::cpu().clone(), Place::Pinned),
    };
    let owner = || Lender::owner(array, Anchor::None);
    let producer = match entry(name!(c"stream"))?.optional().map(|stream| stream.to_int("stream")) {
        None => Producer::Nothing,
        Some(Ok(0)) => fail!(
            Value,
            "the stream of __cuda_array_interface__ is 0, which is ambiguous; give 1 for the \
             legacy default stream, 2 for the per-thread one, or None"
        ),
        Some(handle) => {
            let gpu = gpu.map(|_| &device);
            Producer::Stream(streams::wrap_handle(array.gil(), handle?, gpu, Some(owner()))?)
        }
    };
    // SAFETY: by the protocol, the array keeps the memory that it describes alive.
    let view = unsafe { View::foreign(first, layout, dtype, device, place, owner())? };
    Ok((view.with_readonly(readonly), producer))
}

/// The interface of a GPU's view. It names the current stream, ordered after work on the view.
pub fn export(gil: Gil, view: &View) -> Result<Object> {
    if view.is_host() {
        let message = format_args!("{view} is host memory, so it has no __cuda_array_interface__");
        return Err(error::builtin(imported!(gil, c"builtins", c"AttributeError")?, message));
    }
    let (view, stream) = (&*view.lend()?, streams::current(gil, view.device())?);
    order_export(gil, view, &stream)?;
    let layout = view.layout();
    let descriptor = dtype::to_numpy(gil, view.dtype())?;
    let is_builtin = descriptor.getattr(name!(c"isbuiltin"))?.to_int::<u8>("isbuiltin")? == 1;
    let typestr = match is_builtin {
        true => descriptor.getattr(name!(c"str"))?,
        false => gil.str(&format!("<V{}", layout.itemsize()))?,
    };
    let address = gil.uint(if layout.is_empty() { 0 } else { view.address() as u64 });
    let strides =
        if layout.is_dense() { gil.none() } else { convert::tuple_of(gil, layout.strides())? };
    // Consumers synchronise with the stream that they are told, which would end its capture.
    let is_capturing = without_gil(gil, || stream.is_capturing())?;
    let handle = if is_capturing { gil.none() } else { protocol_handle(gil, &stream)? };
    gil.dict([
        ("version", gil.int(3)?),
        ("shape", convert::tuple_of(gil, layout.shape())?),
        ("strides", strides),
        ("typestr", typestr),
        ("data", gil.tuple([address, Ok(gil.bool(view.is_readonly()))])?),
        ("stream", handle),
    ])
}
