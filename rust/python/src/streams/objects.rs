//! The Python objects of devices and streams.

use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use hostline_runtime::threads::lock;
use hostline_runtime::{Device, Stream};

use crate::interpreter::class::Class;
use crate::interpreter::collector::Traverse;
use crate::interpreter::convert;
use crate::interpreter::gil::PythonOwned;
use crate::{Gil, Held, Object};

pub static DEVICE: Class<PyDevice> = Class::new();
pub static STREAM: Class<PyStream> = Class::new();

pub struct PyDevice(pub Device, pub Sink);

/// A device's `debug_sink`. Its lock is never held while Python code runs.
pub struct Sink {
    pub function: Mutex<Option<Object>>,
    /// Whether a driver's `create_` method made the device. Every object on such a device keeps the
    /// device's object alive, and so its sink.
    pub is_created: bool,
}

// SAFETY: the function is reached only with a `Gil`.
unsafe impl Sync for Sink {}

/// How many devices a driver has made. Most programs have none.
static CREATED: AtomicUsize = AtomicUsize::new(0);

impl Traverse for Sink {
    fn traverse(&self, _: Gil, visit: &mut dyn FnMut(&Object)) {
        lock(&self.function).iter().for_each(visit);
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        CREATED.fetch_sub(self.is_created.into(), Ordering::Relaxed);
    }
}

/// The second field is another library's stream object, if the runtime's stream keeps one alive.
pub struct PyStream(pub OnDevice<Stream>, Option<PythonOwned<Held>>);

impl Traverse for PyStream {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        self.0.traverse(gil, visit);
        if let (Some(foreign), Some(stream)) = (&self.1, self.0.gpu()) {
            visit(foreign.get(gil));
            if !stream.is_shared() {
                visit(foreign.get(gil));
            }
        }
    }
}

pub fn wrap_device(gil: Gil, device: &Device) -> Result<Object> {
    intern(gil, device, false)
}

/// The object of a device that a driver has just made.
pub fn wrap_created(gil: Gil, device: &Device) -> Result<Object> {
    intern(gil, device, true)
}

/// The object of `device` if a driver made it. For other devices it may be `None`.
#[inline]
fn find_created(gil: Gil, device: &Device) -> Option<Object> {
    let may_be = CREATED.load(Ordering::Relaxed) > 0 && device != Device::cpu();
    may_be.then(|| wrap_device(gil, device).ok()).flatten()
}

fn intern(gil: Gil, device: &Device, is_created: bool) -> Result<Object> {
    convert::interned(gil, device.id(), || {
        CREATED.fetch_add(is_created.into(), Ordering::Relaxed);
        let sink = Sink { function: Mutex::default(), is_created };
        DEVICE.wrap(PyDevice(device.clone(), sink))
    })
}

pub fn unwrap_device(object: &Object) -> Option<&Device> {
    DEVICE.unwrap(object).map(|device| &device.0)
}

pub fn wrap_stream(gil: Gil, stream: Stream) -> Result<Object> {
    wrap_foreign_stream(gil, stream, None)
}

/// If `owner` is given, `stream` must be a new wrapper whose owner is a reference to that object.
pub fn wrap_foreign_stream(gil: Gil, stream: Stream, owner: Option<&Object>) -> Result<Object> {
    let owner = owner.map(|owner| PythonOwned::new(gil, Held::new(owner.clone())));
    STREAM.wrap(PyStream(OnDevice::new(gil, stream, Stream::device), owner))
}

pub fn unwrap_stream(object: &Object) -> Option<&Stream> {
    STREAM.unwrap(object).map(|stream| &*stream.0)
}

/// A value from which Python can reach a device. It keeps that device's object alive, so that the
/// object still has its `debug_sink` then.
pub struct OnDevice<T> {
    value: PythonOwned<T>,
    device: Option<Object>,
}

// SAFETY: without a `Gil`, a reference reaches only the value.
unsafe impl<T: Sync> Sync for OnDevice<T> {}

impl<T> OnDevice<T> {
    #[inline]
    pub fn new(gil: Gil, value: T, device: impl FnOnce(&T) -> &Device) -> OnDevice<T> {
        let device = find_created(gil, device(&value));
        OnDevice { value: PythonOwned::new(gil, value), device }
    }
}

impl<T> Deref for OnDevice<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Traverse for OnDevice<T> {
    fn traverse(&self, _: Gil, visit: &mut dyn FnMut(&Object)) {
        self.device.iter().for_each(visit);
    }
}
