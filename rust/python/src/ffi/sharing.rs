//! Exporting, opening and pickling shareable buffers.

use anyhow::Result;
use hostline_runtime::{Buffer, BufferUsage, View, fail, gpu, require};

use super::buffer;
use crate::array::{buffer_protocol, dtype, objects};
use crate::interpreter::convert;
use crate::{Gil, Object, Raised, guard, imported, name, streams, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn export_buffer(buffer: &Object) -> Result<Object>;
        fn open_buffer(handle: &Object, device: &Object) -> Result<Object>;
        fn reduce_buffer(buffer: &Object, in_transit: bool) -> Result<Object>;
        fn reduce_view(view: &Object) -> Result<Object>;
        fn refuse_deep_copy(array: &Object, memo: &Object) -> Result<()>;
        fn is_nvls_supported() -> Result<bool>;
    }
}

/// Teaches multiprocessing to send buffers, and returns the function that unpickles one.
pub fn opener(gil: Gil) -> Result<&'static Object> {
    imported!(gil, c"hostline._sharing", c"open_buffer")
}

fn memory_of(object: &Object) -> Result<&View> {
    let memory = objects::unwrap_memory(object);
    memory.ok_or_else(|| object.wrong_type("self", "a Buffer or a BufferView"))
}

fn shareable(object: &Object) -> Result<&View> {
    let view = memory_of(object)?;
    require!(
        view.buffer().usage().contains(BufferUsage::SHARING),
        Type,
        "{} is not shareable; allocate its buffer with shareable=True, or pickle a NumPy array",
        object.repr()
    );
    Ok(view)
}

fn export_buffer(buffer: &Object) -> Result<Object, Raised> {
    guard("Buffer.export", |gil| gil.bytes(&memory_of(buffer)?.buffer().export(false)?))
}

pub fn handle_bytes(handle: &Object) -> Result<Vec<u8>> {
    if !buffer_protocol::is_supported(handle) {
        return Err(handle.wrong_type("handle", "the bytes that export() returned"));
    }
    let bytes = imported!(handle.gil(), c"builtins", c"memoryview")?.call(&[handle])?;
    Ok(bytes.call_method(name!(c"tobytes"), &[])?.as_bytes()?.to_vec())
}

fn open_buffer(handle: &Object, device: &Object) -> Result<Object, Raised> {
    guard("Buffer.open", |gil| {
        let handle = &handle_bytes(handle)?;
        let device = device.optional().map(streams::device_of).transpose()?;
        buffer::wrap(gil, &without_gil(gil, || Buffer::open(handle, device.as_ref()))?, false)
    })
}

fn reduce_buffer(buffer: &Object, in_transit: bool) -> Result<Object, Raised> {
    guard("pickle", |gil| {
        let handle = gil.bytes(&shareable(buffer)?.buffer().export(in_transit)?);
        gil.tuple([opener(gil).cloned(), gil.tuple([handle])])
    })
}

fn reduce_view(view: &Object) -> Result<Object, Raised> {
    guard("pickle", |gil| {
        let view = shareable(view)?;
        let arguments = gil.tuple([
            buffer::wrap(gil, view.buffer(), false),
            convert::tuple_of(gil, view.shape()),
            dtype::to_public(gil, view.dtype()),
            convert::tuple_of(gil, view.layout().strides()),
            gil.uint(view.offset() as u64),
        ]);
        gil.tuple([imported!(gil, c"hostline._sharing", c"view_buffer").cloned(), arguments])
    })
}

/// Through pickling, a deep copy would share its memory with the original.
fn refuse_deep_copy(array: &Object, _memo: &Object) -> Result<(), Raised> {
    guard("deepcopy", |_| fail!(Type, "{} has no deep copy; use hl.contiguous", array.repr()))
}

fn is_nvls_supported() -> Result<bool, Raised> {
    guard("is_nvls_supported", |gil| Ok(without_gil(gil, gpu::is_nvls_supported)))
}
