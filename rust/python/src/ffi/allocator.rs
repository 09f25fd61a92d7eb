//! `Allocator` and its flags.

use anyhow::Result;
use bitflags::Flags;
use hostline_runtime::gpu::FreePause;
use hostline_runtime::{Buffer, BufferUsage, Device, MemoryType, Place, Request, Totals, View};
use hostline_runtime::{DType, require};
use pyo3_ffi::PyLong_CheckExact;

use super::buffer;
use crate::array::{self, dtype, target};
use crate::interpreter::{convert, hooks};
use crate::streams::objects::OnDevice;
use crate::streams::objects::wrap_device;
use crate::streams::{self};
use crate::{Gil, Object, Raised, collected, guard, name, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;

        #[cxx_name = "wrap"]
        fn wrap_allocator(allocator: Box<PyAllocator>) -> Result<Object>;
    }

    extern "Rust" {
        type PyAllocator;
        #[cxx_name = "traverse"]
        unsafe fn traverse_allocator(value: &PyAllocator, visit: usize, argument: usize) -> i32;
        fn pause_frees() -> Result<Object>;
        fn device_allocator(device: &Object) -> Result<Object>;
        fn allocator_device(allocator: &PyAllocator) -> Result<Object>;
        fn allocate_buffer(
            allocator: &PyAllocator,
            nbytes: &Object,
            memory_type: &Object,
            usage: &Object,
        ) -> Result<Object>;
        fn allocate_buffer_copy(
            allocator: &PyAllocator,
            array: &Object,
            memory_type: &Object,
            usage: &Object,
            dtype: &Object,
        ) -> Result<Object>;
        fn allocate_staging_copy(allocator: &PyAllocator, data: &Object) -> Result<Object>;
        fn allocator_trim(allocator: &PyAllocator) -> Result<()>;
        fn allocator_statistics(allocator: &PyAllocator) -> Result<Object>;
        fn allocator_formatted_statistics(allocator: &PyAllocator) -> String;
        fn allocator_repr(allocator: &PyAllocator) -> String;
    }
}

pub struct PyAllocator(OnDevice<Device>);
collected!(traverse_allocator, PyAllocator => .0);

/// Allocates a buffer, and keeps the GIL if the allocation is small or cached. Getting the GIL back
/// from a busy thread would take far longer than such an allocation.
pub fn allocate(gil: Gil, device: &Device, request: &Request) -> Result<Buffer> {
    let allocator = device.allocator();
    allocator
        .allocate_if_brief(request)?
        .map_or_else(|| without_gil(gil, || allocator.allocate(request)), Ok)
}

pub fn memory_type_class(gil: Gil) -> Result<&'static Object> {
    hooks::MEMORY_TYPE.get(gil)
}

pub fn usage_class(gil: Gil) -> Result<&'static Object> {
    hooks::BUFFER_USAGE.get(gil)
}

/// Parses flags that are given as a member of `class` or as a plain integer. Returns `None` for
/// Python's `None`.
fn parse_flags<F: Flags<Bits = u8>>(
    flags: &Object,
    what: &str,
    class: &Object,
) -> Result<Option<F>> {
    let Some(flags) = flags.optional() else { return Ok(None) };
    let name = || class.getattr(name!(c"__name__"))?.to_text();
    if !flags.is_instance(class) && !flags.passes(PyLong_CheckExact) {
        return Err(flags.wrong_type(what, &format!("a hostline.{}", name()?)));
    }
    let parsed = flags.to_int(what).ok().and_then(F::from_bits);
    require!(parsed.is_some(), Value, "{what} is {}; combine members of {}", flags.repr(), name()?);
    Ok(parsed)
}

impl PyAllocator {
    fn request(&self, nbytes: usize, memory_type: &Object, usage: &Object) -> Result<Request> {
        let gil = memory_type.gil();
        let memory_type = parse_flags(memory_type, "memory_type", memory_type_class(gil)?)?;
        let usage = parse_flags(usage, "usage", usage_class(gil)?)?.unwrap_or(BufferUsage::DEFAULT);
        Request::with_flags(&self.0, nbytes, memory_type, usage)
    }

    fn copy(&self, gil: Gil, request: &Request, src: &array::Array, dtype: DType) -> Result<View> {
        let stream = match src.view.is_host() && request.place() == Place::Device {
            true => streams::current(gil, &self.0)?,
            false => target::resolve(&gil.none(), &[src.placement()])?.stream,
        };
        let src = &src.view;
        array::order_export(gil, src, &stream)?;
        without_gil(gil, || self.0.allocator().allocate_copy(request, src, dtype, &stream))
    }
}

/// Returns an object that holds a [`FreePause`] for as long as it lives.
fn pause_frees() -> Result<Object, Raised> {
    guard("pause_frees", |gil| array::numpy::capsule_of(gil, FreePause::begin()))
}

fn device_allocator(device: &Object) -> Result<Object, Raised> {
    guard("Device.allocator", |gil| {
        let device = streams::device_of(device)?;
        let allocator = || PyAllocator(OnDevice::new(gil, device.clone(), |device| device));
        let wrap = || Ok(bridge::wrap_allocator(Box::new(allocator()))?);
        // Devices, buffers and allocators share one table of interned objects. A device's key is
        // its small id and a buffer's is its address, so the inverted id collides with neither.
        convert::interned(gil, !device.id(), wrap)
    })
}

fn allocator_device(allocator: &PyAllocator) -> Result<Object, Raised> {
    guard("Allocator.device", |gil| wrap_device(gil, &allocator.0))
}

fn allocate_buffer(
    allocator: &PyAllocator,
    nbytes: &Object,
    memory_type: &Object,
    usage: &Object,
) -> Result<Object, Raised> {
    guard("allocate_buffer", |gil| {
        let request = allocator.request(nbytes.to_int("nbytes")?, memory_type, usage)?;
        buffer::wrap_new(gil, allocate(gil, &allocator.0, &request)?)
    })
}

fn allocate_buffer_copy(
    allocator: &PyAllocator,
    array: &Object,
    memory_type: &Object,
    usage: &Object,
    dtype: &Object,
) -> Result<Object, Raised> {
    guard("allocate_buffer_copy", |gil| {
        let src = array::require(array, "array")?;
        let request = allocator.request(src.view.nbytes(), memory_type, usage)?;
        let dtype = dtype.optional().map_or(Ok(src.view.dtype()), dtype::parse)?;
        crate::array::objects::wrap_view(gil, allocator.copy(gil, &request, &src, dtype)?)
    })
}

fn allocate_staging_copy(allocator: &PyAllocator, data: &Object) -> Result<Object, Raised> {
    guard("allocate_host_staging_buffer_copy", |gil| {
        let src = array::require(data, "data")?;
        let staging = Some(MemoryType::HOST_LOCAL | MemoryType::DEVICE_VISIBLE);
        let request =
            Request::with_flags(&allocator.0, src.view.nbytes(), staging, BufferUsage::DEFAULT)?;
        buffer::wrap_new(
            gil,
            allocator.copy(gil, &request, &src, src.view.dtype())?.buffer().clone(),
        )
    })
}

fn allocator_trim(allocator: &PyAllocator) -> Result<(), Raised> {
    guard("trim", |gil| without_gil(gil, || allocator.0.allocator().trim()))
}

fn allocator_statistics(allocator: &PyAllocator) -> Result<Object, Raised> {
    guard("Allocator.statistics", |gil| {
        let (statistics, entries) = (allocator.0.allocator().statistics(), gil.dict([])?);
        for (side, totals) in [("host", statistics.host), ("device", statistics.device)] {
            let Totals { peak, allocated, freed } = totals;
            for (name, nbytes) in [("peak", peak), ("allocated", allocated), ("freed", freed)] {
                let key = gil.str(&format!("{side}_bytes_{name}"))?;
                entries.call_method(name!(c"__setitem__"), &[&key, &gil.uint(nbytes)?])?;
            }
        }
        Ok(entries)
    })
}

fn allocator_formatted_statistics(allocator: &PyAllocator) -> String {
    allocator.0.allocator().statistics().to_string()
}

fn allocator_repr(allocator: &PyAllocator) -> String {
    let layers = allocator.0.allocator().layers().into_iter();
    format!(
        "<hostline.Allocator of {}>",
        layers.fold(allocator.0.to_string(), |text, layer| text + ", " + layer)
    )
}
