//! `Device` and `Stream`.

use hostline_runtime::threads::lock;
use hostline_runtime::{fail, gpu};

use crate::interpreter::{convert, hooks};
use crate::streams::objects::{self, PyDevice, PyStream, unwrap_stream, wrap_device, wrap_stream};
use crate::streams::{self};
use crate::{Held, Object, Raised, collected, guard, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;

        #[cxx_name = "wrap"]
        fn wrap_device(device: Box<PyDevice>) -> Result<Object>;
        #[cxx_name = "unwrap"]
        fn unwrap_device(object: &Object) -> *const PyDevice;
        #[cxx_name = "wrap"]
        fn wrap_stream(stream: Box<PyStream>) -> Result<Object>;
        #[cxx_name = "unwrap"]
        fn unwrap_stream(object: &Object) -> *const PyStream;
    }

    extern "Rust" {
        type PyDevice;
        #[cxx_name = "traverse"]
        unsafe fn traverse_device(value: &PyDevice, visit: usize, argument: usize) -> i32;
        fn open_device(uri: &Object) -> Result<Object>;
        fn device_uri(device: &PyDevice) -> &str;
        fn device_name(device: &PyDevice) -> String;
        fn device_kind(device: &PyDevice) -> &str;
        fn device_index(device: &PyDevice) -> usize;
        fn device_repr(device: &PyDevice) -> String;
        fn device_stream(device: &PyDevice) -> Result<Object>;
        fn device_create_stream(device: &PyDevice) -> Result<Object>;
        fn device_synchronize(device: &PyDevice, timeout: &Object) -> Result<()>;
        fn debug_sink(device: &PyDevice) -> Result<Object>;
        fn set_debug_sink(device: &Object, sink: &Object) -> Result<()>;
        fn describe_cpu() -> Result<Object>;
        fn describe_cuda() -> Result<Object>;

        type PyStream;
        #[cxx_name = "traverse"]
        unsafe fn traverse_stream(value: &PyStream, visit: usize, argument: usize) -> i32;
        fn as_stream(stream: &Object) -> Result<Object>;
        fn current_stream(device: &Object) -> Result<Object>;
        fn stream_device(stream: &PyStream) -> Result<Object>;
        fn stream_synchronize(stream: &PyStream, timeout: &Object) -> Result<()>;
        fn stream_query(stream: &PyStream) -> Result<bool>;
        fn stream_protocol(stream: &PyStream) -> Result<Object>;
        fn stream_on_behalf_of(stream: &PyStream, other: &Object) -> Result<Object>;
        fn stream_equals(stream: &PyStream, other: &PyStream) -> bool;
        fn stream_hash(stream: &PyStream) -> usize;
        fn stream_repr(stream: &PyStream) -> String;
    }
}

collected!(traverse_device, PyDevice => .1);
collected!(traverse_stream, PyStream);

pub(super) fn bind_classes() {
    // SAFETY: the shim's `unwrap` returns null or a pointer into its argument.
    unsafe {
        objects::DEVICE.bind(bridge::wrap_device, bridge::unwrap_device);
        objects::STREAM.bind(bridge::wrap_stream, bridge::unwrap_stream);
    }
}

fn open_device(uri: &Object) -> Result<Object, Raised> {
    guard("device", |gil| wrap_device(gil, &streams::device_of(uri)?))
}

fn device_uri(device: &PyDevice) -> &str {
    device.0.uri()
}

fn device_name(device: &PyDevice) -> String {
    device.0.name()
}

fn device_kind(device: &PyDevice) -> &str {
    device.0.driver_name()
}

fn device_index(device: &PyDevice) -> usize {
    device.0.index()
}

fn device_repr(device: &PyDevice) -> String {
    format!("<hostline.Device {}: {}>", device.0, device.0.name())
}

fn device_stream(device: &PyDevice) -> Result<Object, Raised> {
    guard("Device.stream", |gil| wrap_stream(gil, device.0.stream()))
}

fn device_create_stream(device: &PyDevice) -> Result<Object, Raised> {
    guard("Device.create_stream", |gil| {
        wrap_stream(gil, without_gil(gil, || device.0.create_stream())?)
    })
}

fn device_synchronize(device: &PyDevice, timeout: &Object) -> Result<(), Raised> {
    guard("Device.synchronize", |gil| {
        let deadline = convert::deadline(timeout)?;
        without_gil(gil, || device.0.synchronize(deadline))
    })
}

fn debug_sink(device: &PyDevice) -> Result<Object, Raised> {
    guard("Device.debug_sink", |gil| {
        Ok(lock(&device.1.function).clone().unwrap_or_else(|| gil.none()))
    })
}

fn set_debug_sink(device: &Object, function: &Object) -> Result<(), Raised> {
    guard("Device.debug_sink", |gil| {
        let value = objects::DEVICE.unwrap(device);
        let PyDevice(_, sink) = value.ok_or_else(|| device.wrong_type("self", "a Device"))?;
        if !function.is_none() && !function.is_callable() {
            return Err(function.wrong_type("debug_sink", "a function of (key, arrays), or None"));
        }
        let _former = std::mem::replace(&mut *lock(&sink.function), function.optional().cloned());
        if sink.is_created || function.is_none() {
            return Ok(());
        }
        hooks::KEEP_DEVICE.get(gil)?.call(&[device]).map(drop)
    })
}

fn describe_cpu() -> Result<Object, Raised> {
    guard("info", |gil| {
        let settings = hostline_layout::cpu::settings()?;
        gil.tuple([gil.str(settings.simd), gil.uint(settings.threads as u64)])
    })
}

fn describe_cuda() -> Result<Object, Raised> {
    guard("info", |gil| {
        let describe = |gpu: &gpu::GpuInfo| gil.tuple([gil.str(&gpu.name), gil.str(&gpu.uuid)]);
        let gpus = gil.tuple(without_gil(gil, gpu::gpus)?.iter().map(describe));
        gil.tuple([gil.int(gpu::driver()?.version().into()), gpus])
    })
}

fn as_stream(stream: &Object) -> Result<Object, Raised> {
    guard("as_stream", |gil| match unwrap_stream(stream) {
        Some(_) => Ok(stream.clone()),
        None => {
            let wrapper = streams::stream_of(stream, None)?;
            let owner = wrapper.gpu().and_then(|it| it.owner()?.downcast_ref::<Held>());
            let is_owner = owner.is_some_and(|owner| owner.get(gil).is(stream));
            objects::wrap_foreign_stream(gil, wrapper, is_owner.then_some(stream))
        }
    })
}

fn current_stream(device: &Object) -> Result<Object, Raised> {
    guard("current_stream", |gil| {
        wrap_stream(gil, streams::current(gil, &streams::device_of(device)?)?)
    })
}

fn stream_device(stream: &PyStream) -> Result<Object, Raised> {
    guard("Stream.device", |gil| wrap_device(gil, stream.0.device()))
}

fn stream_synchronize(stream: &PyStream, timeout: &Object) -> Result<(), Raised> {
    guard("Stream.synchronize", |gil| {
        let deadline = convert::deadline(timeout)?;
        without_gil(gil, || stream.0.synchronize(deadline))
    })
}

fn stream_query(stream: &PyStream) -> Result<bool, Raised> {
    guard("Stream.query", |gil| without_gil(gil, || stream.0.query()))
}

fn stream_protocol(stream: &PyStream) -> Result<Object, Raised> {
    guard("Stream.__cuda_stream__", |gil| match stream.0.gpu() {
        Some(stream) => gil.tuple([gil.int(0), gil.uint(stream.handle() as u64)]),
        None => fail!(Type, "a stream of the CPU device has no CUDA handle; use a GPU's stream"),
    })
}

fn stream_on_behalf_of(stream: &PyStream, other: &Object) -> Result<Object, Raised> {
    guard("call", |gil| wrap_stream(gil, stream.0.on_behalf_of(&streams::stream_of(other, None)?)))
}

fn stream_equals(stream: &PyStream, other: &PyStream) -> bool {
    stream.0.id() == other.0.id()
}

fn stream_hash(stream: &PyStream) -> usize {
    stream.0.id()
}

fn stream_repr(stream: &PyStream) -> String {
    let handle = stream.0.gpu().map_or(stream.0.id(), |stream| stream.handle());
    format!("<hostline.Stream {handle:#x} on {}>", stream.0.device())
}
