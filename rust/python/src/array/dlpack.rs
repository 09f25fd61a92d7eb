//! DLPack capsules and `__dlpack__`, in versions 1.x and legacy.

use std::ffi::CStr;

use anyhow::Result;
use dlpark::ffi::{DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use hostline_runtime::{
    Device, DeviceKind, Op, Stream, Target, Transfer, Tuple, View, dlpack, fail, require,
};
use pyo3_ffi::*;

use super::{Producer, order_export, protocol_handle, wait_for_writes};
use crate::interpreter::convert;
use crate::interpreter::error::Exception;
use crate::interpreter::gil::entered;
use crate::streams::frameworks::{self, Origin};
use crate::streams::{self};
use crate::{Gil, NeedsGil, Object, cached, imported, name, without_gil};

/// A tensor's capsule changes its name once a consumer owns the tensor.
trait Capsuled: ManagedTensorBase + 'static {
    const FRESH: &CStr;
    const USED: &CStr;
}

impl Capsuled for DLManagedTensor {
    const FRESH: &CStr = c"dltensor";
    const USED: &CStr = c"used_dltensor";
}

impl Capsuled for DLManagedTensorVersioned {
    const FRESH: &CStr = c"dltensor_versioned";
    const USED: &CStr = c"used_dltensor_versioned";
}

fn is_named(capsule: &Object, name: &CStr) -> bool {
    // SAFETY: accepts any object, and sets no exception.
    unsafe { PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0 }
}

/// Takes the tensor out of a capsule. A tensor that hostline does not support stays in it.
pub fn consume(capsule: &Object) -> Result<View> {
    if is_named(capsule, DLManagedTensorVersioned::FRESH) {
        consume_as::<DLManagedTensorVersioned>(capsule)
    } else if is_named(capsule, DLManagedTensor::FRESH) {
        consume_as::<DLManagedTensor>(capsule)
    } else if is_named(capsule, DLManagedTensorVersioned::USED)
        || is_named(capsule, DLManagedTensor::USED)
    {
        fail!(Value, "this DLPack capsule has been consumed already; export the array again")
    } else {
        Err(capsule.wrong_type("a capsule", "named \"dltensor\" or \"dltensor_versioned\""))
    }
}

fn consume_as<M: Capsuled>(capsule: &Object) -> Result<View> {
    // SAFETY: a capsule of this name holds an `M`, whose version is checked before its other
    // fields are read. Renaming the capsule passes the tensor to the view's owner.
    unsafe {
        let raw = PyCapsule_GetPointer(capsule.as_ptr(), M::FRESH.as_ptr()).cast::<M>();
        if let Some(version) = (*raw).version().filter(|version| version.major != 1) {
            let (major, minor) = (version.major, version.minor);
            fail!(
                Buffer,
                "DLPack {major}.{minor} is not supported; export with max_version=(1, 3)"
            );
        }
        if open_device(capsule.gil(), (*raw).tensor().device)? {
            // Another thread may have consumed it meanwhile.
            return consume(capsule);
        }
        let view = View::from_dlpack((*raw).tensor(), || {
            PyCapsule_SetName(capsule.as_ptr(), M::USED.as_ptr());
            Box::new(NeedsGil::new(Managed::from_raw(raw)))
        })?;
        require_mapped(&view)?;
        Ok(view.with_readonly((*raw).flags().contains(DlpackFlags::READ_ONLY)))
    }
}

/// torch exports a tensor that has no memory as an offset from null. Real memory seldom lies below
/// 4 GiB, so only such an address is checked with the kernel.
fn require_mapped(view: &View) -> Result<()> {
    let address = view.address();
    if address >> 32 != 0 || view.nbytes() == 0 {
        return Ok(());
    }
    // SAFETY: neither call touches the address, and the second writes one byte for one page.
    let is_mapped = unsafe {
        let page = address - address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::mincore(page as *mut _, 1, &mut 0) == 0
    };
    require!(
        is_mapped,
        Buffer,
        "the exported array has no memory at its address, {address:#x}, as with torch's zero and \
         wrapper tensors; pass the tensor itself, or export a plain one"
    );
    Ok(())
}

/// As [`streams::open_gpu`], if the device is a GPU.
#[inline]
pub(super) fn open_device(gil: Gil, device: DLDevice) -> Result<bool> {
    match (device.device_type, usize::try_from(device.device_id)) {
        (DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED, Ok(index)) => {
            streams::open_gpu(gil, index)
        }
        _ => Ok(false),
    }
}

/// Calls `__dlpack__`, asking for version 1 if the exporter knows of versions.
fn request(exporter: &Object, stream: Option<&Object>) -> Result<Object> {
    let gil = exporter.gil();
    let (method, no_args) = (exporter.getattr(name!(c"__dlpack__"))?, gil.tuple([])?);
    let call = |version: Option<&Object>| {
        let keywords = [("stream", stream), ("max_version", version)];
        let given = keywords.into_iter().filter_map(|(name, value)| Some((name, value?.clone())));
        method.call_with(&no_args, Some(&gil.dict(given)?))
    };
    let type_error = imported!(gil, c"builtins", c"TypeError")?;
    match call(Some(cached!(gil, convert::tuple_of(gil, &[1, 3]))?)) {
        Err(error) if Exception::matches(&error, type_error) => call(None),
        outcome => outcome,
    }
}

/// Imports an array through `__dlpack__`. The stream that will use it is not known yet, so a GPU
/// array is taken with no ordering, and its [`Producer`] is waited for later.
pub(super) fn import(exporter: &Object, origin: Origin) -> Result<(View, Producer)> {
    // With no stream JAX waits until the array is ready, and it does not know -1.
    if origin != Origin::Jax
        && let Some(method) = exporter.find_attr(name!(c"__dlpack_device__"))?
        && let DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED =
            parse_device(&method.call(&[])?, "the result of __dlpack_device__")?.device_type
    {
        let view = consume(&request(exporter, Some(&exporter.gil().int(-1)?))?)?;
        // Unlike an exporter, a known stream can be waited for inside a capture.
        let stream = streams::current_of(exporter.gil(), origin, view.device())?;
        return Ok((
            view,
            stream.map_or_else(|| Producer::Exporter(exporter.clone()), Producer::Stream),
        ));
    }
    Ok((consume(&request(exporter, None)?)?, Producer::Nothing))
}

pub(super) fn order_after_exporter(exporter: &Object, gpu: &Device, stream: &Stream) -> Result<()> {
    let gil = exporter.gil();
    // An exporter takes a stream for one of the array's own GPU.
    let local = match stream.device().same_hardware(gpu) {
        true => stream.clone(),
        false => streams::current(gil, gpu)?,
    };
    request(exporter, Some(&protocol_handle(gil, &local)?))?;
    if local.id() == stream.id() { Ok(()) } else { without_gil(gil, || stream.order_after(&local)) }
}

fn parse_device(pair: &Object, what: &str) -> Result<DLDevice> {
    match pair.items().as_deref() {
        Ok([kind, index]) => Ok(DLDevice {
            device_type: DLDeviceType(kind.to_int(what)?),
            device_id: index.to_int(what)?,
        }),
        _ => Err(pair.wrong_type(what, "a pair of a device type and an index")),
    }
}

/// A capsule of `view`, with no ordering.
pub fn capsule(gil: Gil, view: &View, versioned: bool, copied: bool) -> Result<Object> {
    if versioned {
        return capsule_as::<DLManagedTensorVersioned>(gil, view, copied);
    }
    require!(
        !view.is_readonly(),
        Buffer,
        "{view} is read-only, and a legacy DLPack capsule has no flag for that; pass \
         max_version=(1, 0) or copy=True"
    );
    capsule_as::<DLManagedTensor>(gil, view, copied)
}

fn capsule_as<M: Capsuled>(_: Gil, view: &View, copied: bool) -> Result<Object> {
    unsafe extern "C" fn abandon<M: Capsuled>(capsule: *mut PyObject) {
        // SAFETY: Python calls this, and a capsule that has kept its name still owns its tensor.
        unsafe {
            entered(Gil::assume(), || {
                if PyCapsule_IsValid(capsule, M::FRESH.as_ptr()) != 0 {
                    drop(Managed::<M>::from_raw(
                        PyCapsule_GetPointer(capsule, M::FRESH.as_ptr()).cast(),
                    ));
                }
            })
        };
    }
    let tensor = view.to_dlpack::<M>(copied)?;
    // SAFETY: the name is static, and the capsule takes the tensor only if it is made.
    let capsule = unsafe {
        Object::steal(PyCapsule_New(tensor.as_ptr().cast(), M::FRESH.as_ptr(), Some(abandon::<M>)))?
    };
    tensor.into_raw();
    Ok(capsule)
}

/// `__dlpack__`, with the array API standard's keywords.
pub fn export(
    view: &View,
    stream: &Object,
    max_version: &Object,
    dl_device: &Object,
    copy: &Object,
) -> Result<Object> {
    let gil = stream.gil();
    let version = convert::optional_integers(max_version, "max_version")?;
    require!(
        version.as_ref().is_none_or(|version| version.len() == 2),
        Type,
        "max_version must be None or (major, minor), not {}",
        max_version.repr()
    );
    let versioned = version.is_some_and(|version| version[0] >= 1);
    let copy = copy.optional().map(Object::is_true).transpose()?;
    let device = match dl_device.optional() {
        Some(pair) => {
            let wanted = parse_device(pair, "dl_device")?;
            require!(
                matches!(wanted.device_type, DLDeviceType::CPU | DLDeviceType::CUDA),
                Buffer,
                "cannot export to DLPack device {}; use (1, 0) for the CPU or (2, index) for a GPU",
                pair.repr()
            );
            open_device(gil, wanted)?;
            dlpack::locate(wanted)?.0
        }
        None => view.device().clone(),
    };
    let moves = !device.same_hardware(view.device());
    require!(
        !(moves && copy == Some(false)),
        Buffer,
        "{view} cannot reach {device} without a copy; pass copy=None or copy=True"
    );
    let consumer = consumer_stream(stream, &device)?;
    if moves || copy == Some(true) {
        return capsule(gil, &duplicate(gil, view, &device, consumer)?, versioned, true);
    }
    refuse_what_aborts_torch(gil, view)?;
    let capsule = capsule(gil, view, versioned, false)?;
    match consumer {
        Some(consumer) => order_export(gil, view, &consumer)?,
        None => wait_for_writes(gil, view)?,
    }
    Ok(capsule)
}

/// The stream that `__dlpack__(stream=)` names, or `None` if the consumer needs no ordering.
fn consumer_stream(stream: &Object, device: &Device) -> Result<Option<Stream>> {
    let handle = stream.optional().map(|stream| stream.to_int::<i128>("stream")).transpose()?;
    match (handle, device.kind()) {
        (Some(-1), _) | (None, DeviceKind::Cpu) => Ok(None),
        (None, _) => Ok(Some(device.stream())),
        (Some(handle), DeviceKind::Cpu) => {
            fail!(Value, "stream is {handle}, but host memory has no streams; pass stream=None")
        }
        (Some(handle @ ..=0), _) => fail!(
            Value,
            "stream is {handle}, which DLPack forbids; pass 1 for the legacy default stream, 2 for \
             the per-thread one, or -1 for no ordering"
        ),
        (Some(handle), _) => {
            streams::wrap_handle(stream.gil(), handle as usize, Some(device), None).map(Some)
        }
    }
}

/// Makes a dense copy on `device`. It is ready in `consumer`'s order, or with no consumer on
/// return.
pub fn duplicate(gil: Gil, view: &View, device: &Device, consumer: Option<Stream>) -> Result<View> {
    let can_queue = consumer.is_some() && !view.is_host();
    let gpu_or_cpu = if view.is_host() { device } else { view.device() };
    let stream = consumer.map_or_else(|| streams::current(gil, gpu_or_cpu), Ok)?;
    order_export(gil, view, &stream)?;
    without_gil(gil, || {
        let result = View::allocate(device, view.shape(), view.dtype(), false, false)?;
        let target = match can_queue {
            true => Target::Stream(&stream),
            false => Target::DoneOnReturn { stream: &stream, current: None },
        };
        Op::Transfer(Transfer::copy(view.clone(), result.clone())?).submit(target).map(|_| result)
    })
}

fn refuse_what_aborts_torch(gil: Gil, view: &View) -> Result<()> {
    let strides = view.layout().strides();
    require!(
        strides.iter().all(|&stride| stride >= 0) || !frameworks::called_by_torch(gil),
        Buffer,
        "torch cannot take the negative strides {} of {view}; give it hl.contiguous(view)",
        Tuple(strides)
    );
    Ok(())
}
