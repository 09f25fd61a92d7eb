//! Turns Python's devices and streams into the runtime's, and finds a framework's current stream.

pub mod dlpack_api;
pub mod frameworks;
pub mod objects;

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use hostline_runtime::{Device, DeviceKind, Owner, Stream, gpu};
use pyo3_ffi::{PyBool_Check, PyUnicode_Check};

use frameworks::Origin;
use objects::{unwrap_device, unwrap_stream};

use crate::{Gil, Held, Object, imported, name, without_gil};

/// A `device=` argument.
pub fn device_of(device: &Object) -> Result<Device> {
    if let Some(device) = unwrap_device(device) {
        return Ok(device.clone());
    }
    let uri = if device.is_none() {
        None
    } else if device.passes(PyUnicode_Check) || is_torch_device(device)? {
        Some(device.to_text()?)
    } else {
        let expected = "a Device, a name such as \"cpu\" or \"cuda:0\", or a torch.device";
        return Err(device.wrong_type("device", expected));
    };
    match uri.as_deref() {
        Some("cpu") => Ok(Device::cpu().clone()),
        Some(uri) => without_gil(device.gil(), || Device::open(Some(uri))),
        None => default_device(device.gil()),
    }
}

/// The thread's current GPU, or else the CPU, with one warning if a GPU was to be expected.
fn default_device(gil: Gil) -> Result<Device> {
    let (device, warning) = without_gil(gil, Device::default_with_warning)?;
    if let Some(warning) = warning {
        let category = imported!(gil, c"builtins", c"RuntimeWarning")?;
        imported!(gil, c"warnings", c"warn")?.call(&[&gil.str(&warning)?, category])?;
    }
    Ok(device)
}

/// Opens a GPU without the GIL, since loading kernels waits for all its work, Python's callbacks
/// included. Returns whether this was the first time, and so other threads may have run.
#[inline]
pub fn open_gpu(gil: Gil, index: usize) -> Result<bool> {
    static OPEN: AtomicU64 = AtomicU64::new(0);
    let bit = 1u64.rotate_left(index as u32);
    if OPEN.load(Relaxed) & bit != 0 {
        return Ok(false);
    }
    without_gil(gil, || Device::gpu(index))?;
    OPEN.fetch_or(bit, Relaxed);
    Ok(true)
}

/// The device of a CUDA ordinal.
pub fn gpu(gil: Gil, index: usize) -> Result<Device> {
    open_gpu(gil, index)?;
    Device::gpu(index)
}

/// The thread's current GPU, else one that the process uses. Asking makes no context on another.
pub fn gpu_in_use(gil: Gil) -> Result<Option<Device>> {
    if !frameworks::gpu_in_use(gil)? || start_driver(gil).is_err() {
        return Ok(None);
    }
    without_gil(gil, gpu::gpu_in_use).map(|index| gpu(gil, index)).transpose()
}

/// Starts the driver without the GIL, as that can take seconds.
pub fn start_driver(gil: Gil) -> Result<()> {
    if gpu::is_open() { Ok(()) } else { without_gil(gil, gpu::gpus).map(drop) }
}

fn is_torch_device(object: &Object) -> Result<bool> {
    Ok(object.find_attr(name!(c"type"))?.is_some() && object.find_attr(name!(c"index"))?.is_some())
}

/// A stream that the caller has named. A default handle is that of `gpu`, if there is one.
pub fn stream_of(stream: &Object, gpu: Option<&Device>) -> Result<Stream> {
    if let Some(stream) = unwrap_stream(stream) {
        return Ok(stream.clone());
    }
    let Some(handle) = foreign_handle(stream)? else {
        if stream.passes(PyBool_Check) || stream.find_attr(name!(c"__index__"))?.is_none() {
            let expected = "a Stream, a torch or CuPy stream, or an integer handle";
            return Err(stream.wrong_type("stream", expected));
        }
        return wrap_handle(stream.gil(), stream.to_int("stream")?, gpu, None);
    };
    let handle = handle.to_int("the stream's handle")?;
    let home = if handle <= 2 { home_of_default_stream(stream)? } else { None };
    let owner = Box::new(Held::new(stream.clone()));
    wrap_handle(stream.gil(), handle, home.as_ref().or(gpu), Some(owner))
}

fn foreign_handle(stream: &Object) -> Result<Option<Object>> {
    if let Some(protocol) = stream.find_attr(name!(c"__cuda_stream__"))? {
        // The first version of the protocol made it a property.
        let answer = if protocol.is_callable() { protocol.call(&[])? } else { protocol };
        return match answer.items().as_deref() {
            Ok([version, handle]) if version.to_int("version").is_ok_and(|v: u8| v == 0) => {
                Ok(Some(handle.clone()))
            }
            _ => Err(answer.wrong_type("the result of __cuda_stream__", "(0, handle)")),
        };
    }
    for name in [name!(c"cuda_stream"), name!(c"native_handle")] {
        if let Some(handle) = stream.find_attr(name)? {
            return Ok(Some(handle));
        }
    }
    // CuPy's memory and events have a `ptr` too.
    match stream.find_attr(name!(c"wait_event"))? {
        Some(_) => stream.find_attr(name!(c"ptr")),
        None => Ok(None),
    }
}

/// The default streams of all GPUs have the same handle, so only the object knows its GPU.
fn home_of_default_stream(stream: &Object) -> Result<Option<Device>> {
    for name in [name!(c"device_index"), name!(c"device_id")] {
        if let Some(Ok(index)) = stream.find_attr(name)?.map(|index| index.to_int("index")) {
            return gpu(stream.gil(), index).map(Some);
        }
    }
    Ok(None)
}

/// A `cudaStream_t` that Python code has handed over.
pub fn wrap_handle(
    gil: Gil,
    handle: usize,
    gpu: Option<&Device>,
    owner: Option<Owner>,
) -> Result<Stream> {
    match (handle, gpu) {
        (0 | 1, Some(gpu)) => Ok(gpu.stream()),
        // SAFETY: by every stream protocol, whoever gives a handle keeps its stream alive.
        _ => without_gil(gil, || unsafe { Stream::from_handle(handle, gpu, owner) }),
    }
}

/// Wraps a framework's current stream. It is usually the same as last time, so that one is cached.
pub fn wrap_current(gil: Gil, handle: usize, gpu: &Device) -> Result<Stream> {
    thread_local!(static LAST: RefCell<Option<(usize, Stream)>> = const { RefCell::new(None) });
    let is_same = |last: &&(usize, Stream)| last.0 == handle && last.1.device() == gpu;
    if let Some((_, stream)) = LAST.with_borrow(|last| last.as_ref().filter(is_same).cloned()) {
        return Ok(stream);
    }
    let stream = wrap_handle(gil, handle, Some(gpu), None)?;
    LAST.set(Some((handle, stream.clone())));
    Ok(stream)
}

/// The current torch or CuPy stream where that framework uses the GPU, else hostline's own.
pub fn current(gil: Gil, device: &Device) -> Result<Stream> {
    if device.kind() == DeviceKind::Cpu {
        return Ok(device.current_stream());
    }
    match frameworks::torch_stream(gil, device)? {
        None | Some(0) => current_of_cupy(gil, device),
        Some(handle) => wrap_current(gil, handle, device),
    }
}

/// The stream on which torch or CuPy orders an array of its own.
pub fn current_of(gil: Gil, origin: Origin, gpu: &Device) -> Result<Option<Stream>> {
    match origin {
        Origin::Torch => {
            frameworks::torch_stream(gil, gpu)?.map(|it| wrap_current(gil, it, gpu)).transpose()
        }
        Origin::CuPy => current_of_cupy(gil, gpu).map(Some),
        _ => Ok(None),
    }
}

fn current_of_cupy(gil: Gil, gpu: &Device) -> Result<Stream> {
    frameworks::cupy_stream(gil, gpu)?
        .map_or_else(|| Ok(gpu.current_stream()), |stream| stream_of(&stream, Some(gpu)))
}
