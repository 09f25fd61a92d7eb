//! Exporting, opening and pickling shareable buffers.

use anyhow::Result;
use hostline_runtime::{Buffer, BufferUsage, View, gpu, require};

use super::buffer;
use crate::array::{buffer_protocol, objects};
use crate::interpreter::{convert, fork, hooks};
use crate::{Gil, Object, Raised, guard, name, streams, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn export_buffer(buffer: &Object) -> Result<Object>;
        fn open_buffer(handle: &Object, device: &Object) -> Result<Object>;
        fn buffer_pickled_handle(buffer: &Object, in_transit: bool) -> Result<Object>;
        fn view_offset(view: &Object) -> Result<usize>;
        fn wait_for_couriers(timeout: &Object) -> Result<()>;
        fn is_nvls_supported() -> Result<bool>;
    }
}

/// Teaches multiprocessing to send `class`. Call it before making a shareable instance of it.
pub fn prepare_to_share(gil: Gil, class: &str) -> Result<()> {
    fork::after(|| hooks::PREPARE_TO_SHARE.get(gil)?.call(&[&gil.str(class)?])).map(drop)
}

fn memory_of(object: &Object) -> Result<&View> {
    let memory = objects::unwrap_memory(object);
    memory.ok_or_else(|| object.wrong_type("self", "a Buffer or a BufferView"))
}

fn export_buffer(buffer: &Object) -> Result<Object, Raised> {
    guard("Buffer.export", |gil| gil.bytes(&memory_of(buffer)?.buffer().export(false)?))
}

pub fn handle_bytes(handle: &Object) -> Result<Vec<u8>> {
    if !buffer_protocol::is_supported(handle) {
        return Err(handle.wrong_type("handle", "the bytes that export() returned"));
    }
    let bytes = buffer_protocol::memoryview(handle)?;
    Ok(bytes.call_method(name!(c"tobytes"), &[])?.as_bytes()?.to_vec())
}

fn open_buffer(handle: &Object, device: &Object) -> Result<Object, Raised> {
    guard("Buffer.open", |gil| {
        let handle = &handle_bytes(handle)?;
        let device = device.optional().map(streams::device_of).transpose()?;
        buffer::wrap(gil, &without_gil(gil, || Buffer::open(handle, device.as_ref()))?, false)
    })
}

fn buffer_pickled_handle(object: &Object, in_transit: bool) -> Result<Object, Raised> {
    guard("pickle", |gil| {
        let buffer = memory_of(object)?.buffer();
        require!(
            buffer.usage().contains(BufferUsage::SHARING),
            Type,
            "{} is not shareable; allocate it with shareable=True, or pickle a NumPy array",
            object.repr()
        );
        gil.bytes(&buffer.export(in_transit)?)
    })
}

fn view_offset(view: &Object) -> Result<usize, Raised> {
    guard("pickle", |_| Ok(memory_of(view)?.offset()))
}

fn wait_for_couriers(timeout: &Object) -> Result<(), Raised> {
    guard("exit", |gil| {
        let deadline = convert::deadline(timeout)?;
        without_gil(gil, || hostline_runtime::wait_for_couriers(deadline))
    })
}

fn is_nvls_supported() -> Result<bool, Raised> {
    guard("is_nvls_supported", |gil| Ok(without_gil(gil, gpu::is_nvls_supported)))
}
