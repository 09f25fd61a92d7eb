//! `Semaphore`, `Fence` and `Event`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use hostline_runtime::calls::Failure;
use hostline_runtime::calls::default_max_stall;
use hostline_runtime::gpu::Event;
use hostline_runtime::threads::lock;
use hostline_runtime::{Device, Fence, Op, Semaphore, fail, require};
use pyo3_ffi::{PyBool_Check, PyFloat_Check, PyList_Check, PyTuple_Check};

use super::sharing;
use super::submit::submit_to_stream;
use crate::array::target::ChosenStream;
use crate::interpreter::collector::Traverse;
use crate::interpreter::convert;
use crate::interpreter::gil::PythonOwned;
use crate::interpreter::kept_failure::{Keeper, KeptFailure};
use crate::streams;
use crate::streams::objects::{OnDevice, wrap_device};
use crate::{Gil, Object, Raised, collected, guard, imported, name, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        include!("hostline/python/submit.rs.h");
        type Object = crate::Object;
        type Target<'a> = crate::ffi::submit::Target<'a>;

        #[cxx_name = "unwrap"]
        fn unwrap_semaphore(object: &Object) -> *const PySemaphore;
        #[cxx_name = "wrap"]
        fn fence_to_object(fence: Box<PyFence>) -> Result<Object>;
        #[cxx_name = "unwrap"]
        fn unwrap_fence(object: &Object) -> *const PyFence;
    }

    extern "Rust" {
        type PySemaphore;
        #[cxx_name = "traverse"]
        unsafe fn traverse_semaphore(value: &PySemaphore, visit: usize, argument: usize) -> i32;
        fn create_semaphore(
            device: &Object,
            initial_value: &Object,
            shareable: bool,
        ) -> Result<Box<PySemaphore>>;
        fn semaphore_open(handle: &Object, device: &Object) -> Result<Box<PySemaphore>>;
        fn semaphore_handle(semaphore: &PySemaphore) -> Result<Object>;
        fn semaphore_pickled_handle(semaphore: &PySemaphore, in_transit: bool) -> Result<Object>;
        fn hold_inherited_semaphores();
        fn release_semaphores(failure: &Object) -> Result<()>;
        fn semaphore_device(semaphore: &PySemaphore) -> Result<Object>;
        fn semaphore_query(semaphore: &PySemaphore) -> Result<u64>;
        fn semaphore_signal(semaphore: &PySemaphore, value: &Object) -> Result<()>;
        fn semaphore_wait(
            semaphore: &PySemaphore,
            value: &Object,
            timeout: &Object,
        ) -> Result<bool>;
        fn semaphore_fail(semaphore: &PySemaphore, message: &Object) -> Result<()>;
        fn semaphore_import(semaphore: &PySemaphore, value: &Object, event: &Object) -> Result<()>;
        fn semaphore_export(semaphore: &PySemaphore, value: &Object) -> Result<Box<PyEvent>>;
        fn semaphore_repr(semaphore: &PySemaphore) -> String;
        fn stream_signal(semaphore: &Object, value: &Object, stream: &Target) -> Result<()>;
        fn stream_wait(
            semaphore: &Object,
            value: &Object,
            max_stall: &Object,
            stream: &Target,
        ) -> Result<()>;

        type PyFence;
        #[cxx_name = "traverse"]
        unsafe fn traverse_fence(value: &PyFence, visit: usize, argument: usize) -> i32;
        fn fence_new() -> Result<Box<PyFence>>;
        fn fence_create_at(semaphore: &Object, value: &Object) -> Result<Box<PyFence>>;
        fn fence_join(fences: &Object) -> Result<Box<PyFence>>;
        fn fence_insert(fence: &PyFence, semaphore: &Object, value: &Object) -> Result<()>;
        fn fence_extend(fence: &PyFence, other: &Object) -> Result<()>;
        fn fence_timepoint_count(fence: &PyFence) -> usize;
        fn fence_signal(fence: &PyFence) -> Result<()>;
        fn fence_fail(fence: &PyFence, message: &Object) -> Result<()>;
        fn fence_wait(fence: &PyFence, timeout: &Object) -> Result<bool>;
        fn fence_repr(fence: &PyFence) -> String;

        type PyEvent;
        #[cxx_name = "traverse"]
        unsafe fn traverse_event(value: &PyEvent, visit: usize, argument: usize) -> i32;
        fn event_handle(event: &PyEvent) -> usize;
        fn event_query(event: &PyEvent) -> Result<bool>;
        fn event_synchronize(event: &PyEvent, timeout: &Object) -> Result<()>;
        fn event_wait(event: &PyEvent, stream: &Object) -> Result<()>;
        fn event_repr(event: &PyEvent) -> String;
    }
}

use bridge::Target;

pub struct PySemaphore(OnDevice<Semaphore>, KeptFailure);
collected!(traverse_semaphore, PySemaphore);

impl Traverse for PySemaphore {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        self.0.traverse(gil, visit);
        // SAFETY: the Python object keeps `self` in a box, so `self` never moves. Its `drop`
        // releases this field first.
        unsafe { self.1.traverse(self, gil, visit) }
    }
}

impl Drop for PySemaphore {
    fn drop(&mut self) {
        self.1 = KeptFailure::default();
    }
}

impl Keeper for PySemaphore {
    fn failure(&self) -> Option<(Failure, f64)> {
        self.0.share_of_cause()
    }
}

/// Backs a `hostline.Fence`. The locks are never held while Python code runs or the GIL is released.
/// The second field has an entry, by position, for each semaphore that the collector has seen failed.
pub struct PyFence(PythonOwned<Arc<Mutex<Fence>>>, Mutex<BTreeMap<usize, Box<FailedMember>>>);
collected!(traverse_fence, PyFence);

/// Shows the collector the exception behind one semaphore of a fence.
struct FailedMember {
    kept: KeptFailure,
    fence: PythonOwned<Arc<Mutex<Fence>>>,
    position: usize,
}

impl Traverse for PyFence {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        let mut failed = lock(&self.1);
        for (position, (semaphore, _)) in lock(&self.0).timepoints().iter().enumerate() {
            if semaphore.share_of_cause().is_some() {
                failed.entry(position).or_insert_with(|| {
                    let fence = PythonOwned::new(gil, Arc::clone(&self.0));
                    Box::new(FailedMember { kept: KeptFailure::default(), fence, position })
                });
            }
        }
        for member in failed.values() {
            // SAFETY: the member is in a box, so it never moves, and `kept` is its first field.
            unsafe { member.kept.traverse(&**member, gil, visit) }
        }
    }
}

impl Keeper for FailedMember {
    fn failure(&self) -> Option<(Failure, f64)> {
        lock(&self.fence).timepoints()[self.position].0.share_of_cause()
    }
}

/// Backs a `hostline.Event`. A GPU's event cannot carry a failure, so the next two fields keep the
/// semaphore and the value that the event stands for.
pub struct PyEvent(Arc<Event>, PythonOwned<Semaphore>, u64, KeptFailure);
collected!(traverse_event, PyEvent);

impl Traverse for PyEvent {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        // SAFETY: the Python object keeps `self` in a box, so `self` never moves. Its `drop`
        // releases this field first.
        unsafe { self.3.traverse(self, gil, visit) }
    }
}

impl Drop for PyEvent {
    fn drop(&mut self) {
        self.3 = KeptFailure::default();
    }
}

impl Keeper for PyEvent {
    fn failure(&self) -> Option<(Failure, f64)> {
        self.1.share_of_cause()
    }
}

fn unwrap_semaphore(object: &Object) -> Option<&Semaphore> {
    // SAFETY: the shim returns null or a pointer into `object`, which outlives the reference.
    unsafe { bridge::unwrap_semaphore(object).as_ref() }.map(|semaphore| &*semaphore.0)
}

pub fn semaphore_of(object: &Object) -> Result<&Semaphore> {
    let expected = "a Semaphore from device.create_semaphore()";
    unwrap_semaphore(object).ok_or_else(|| object.wrong_type("semaphore", expected))
}

pub fn value_of(value: &Object) -> Result<u64> {
    value.to_int("the value (0 to 2**64 - 1)")
}

/// Converts a `wait=` or `signal=` argument to a fence. The argument is a fence, a `(semaphore,
/// value)` pair, a list of those, or `None`.
pub fn fence_of(object: &Object, what: &str) -> Result<Fence> {
    let wrong = || object.wrong_type(what, "a Fence or a list of (semaphore, value) pairs");
    let is_list = |object: &Object| object.passes(PyTuple_Check) || object.passes(PyList_Check);
    let mut fence = Fence::default();
    if object.is_none() || add_fence(&mut fence, object) {
        return Ok(fence);
    }
    if !is_list(object) && object.find_attr(name!(c"__iter__"))?.is_none() {
        return Err(wrong());
    }
    let items = object.items()?;
    if !add_pair(&mut fence, &items)? {
        for item in &items {
            let added = match is_list(item) {
                true => add_pair(&mut fence, &item.items()?)?,
                false => add_fence(&mut fence, item),
            };
            added.then_some(()).ok_or_else(wrong)?;
        }
    }
    Ok(fence)
}

/// Adds `object` to `fence` if it is a fence too, and returns whether it was.
fn add_fence(fence: &mut Fence, object: &Object) -> bool {
    // SAFETY: the shim returns null or a pointer into `object`, which outlives the reference.
    let other = unsafe { bridge::unwrap_fence(object).as_ref() };
    other.inspect(|other| fence.extend(&lock(&other.0))).is_some()
}

/// Adds `items` to `fence` if they are a semaphore and a value, and returns whether they were.
fn add_pair(fence: &mut Fence, items: &[Object]) -> Result<bool> {
    let [semaphore, value] = items else { return Ok(false) };
    let Some(semaphore) = unwrap_semaphore(semaphore) else { return Ok(false) };
    fence.insert(semaphore, value_of(value)?);
    Ok(true)
}

fn wrap_semaphore(gil: Gil, semaphore: Semaphore) -> Result<Box<PySemaphore>> {
    if semaphore.is_shareable() {
        sharing::prepare_to_share(gil, "Semaphore")?;
    }
    Ok(Box::new(PySemaphore(
        OnDevice::new(gil, semaphore, Semaphore::device),
        KeptFailure::default(),
    )))
}

fn create_semaphore(
    device: &Object,
    initial_value: &Object,
    shareable: bool,
) -> Result<Box<PySemaphore>, Raised> {
    guard("Device.create_semaphore", |gil| {
        let (device, value) = (streams::device_of(device)?, value_of(initial_value)?);
        match shareable {
            true => wrap_semaphore(gil, device.create_shareable_semaphore(value)?),
            false => wrap_semaphore(gil, device.create_semaphore(value)),
        }
    })
}

fn semaphore_open(handle: &Object, device: &Object) -> Result<Box<PySemaphore>, Raised> {
    guard("Semaphore.open", |gil| {
        let (handle, device) = (sharing::handle_bytes(handle)?, device.optional());
        let device = device.map(streams::device_of).transpose()?;
        wrap_semaphore(gil, without_gil(gil, || Semaphore::open(&handle, device.as_ref()))?)
    })
}

fn semaphore_handle(semaphore: &PySemaphore) -> Result<Object, Raised> {
    guard("Semaphore.export", |gil| gil.bytes(&semaphore.0.export(false)?))
}

fn semaphore_pickled_handle(semaphore: &PySemaphore, in_transit: bool) -> Result<Object, Raised> {
    guard("pickle", |gil| {
        require!(
            semaphore.0.is_shareable(),
            Type,
            "the semaphore is not shareable; create it with shareable=True"
        );
        gil.bytes(&semaphore.0.export(in_transit)?)
    })
}

fn hold_inherited_semaphores() {
    Semaphore::hold_inherited();
}

fn release_semaphores(failure: &Object) -> Result<(), Raised> {
    guard("exit", |_| {
        Semaphore::release_all(
            failure.optional().map(|it| convert::text(it, "failure")).transpose()?,
        );
        Ok(())
    })
}

fn semaphore_device(semaphore: &PySemaphore) -> Result<Object, Raised> {
    guard("Semaphore.device", |gil| wrap_device(gil, semaphore.0.device()))
}

fn semaphore_query(semaphore: &PySemaphore) -> Result<u64, Raised> {
    let semaphore = &*semaphore.0;
    guard("Semaphore.query", |gil| match semaphore.awaits_gpu()? {
        true => without_gil(gil, || semaphore.query()),
        false => semaphore.last_seen(),
    })
}

fn semaphore_signal(semaphore: &PySemaphore, value: &Object) -> Result<(), Raised> {
    guard("Semaphore.signal", |_| semaphore.0.signal(value_of(value)?))
}

fn semaphore_wait(
    semaphore: &PySemaphore,
    value: &Object,
    timeout: &Object,
) -> Result<bool, Raised> {
    guard("Semaphore.wait", |gil| {
        let (semaphore, value) = (&*semaphore.0, value_of(value)?);
        let deadline = convert::deadline(timeout)?;
        Ok(semaphore.is_reached(value)? || without_gil(gil, || semaphore.wait(value, deadline))?)
    })
}

fn semaphore_fail(semaphore: &PySemaphore, message: &Object) -> Result<(), Raised> {
    guard("Semaphore.fail", |_| semaphore.0.fail(convert::text(message, "message")?))
}

fn semaphore_import(semaphore: &PySemaphore, value: &Object, event: &Object) -> Result<(), Raised> {
    guard("Semaphore.import_timepoint", |gil| {
        let (semaphore, value, handle) = (&*semaphore.0, value_of(value)?, handle_of(event)?);
        // SAFETY: whoever gives a handle keeps its event alive during the call.
        without_gil(gil, || unsafe { semaphore.import_timepoint(value, handle) })
    })
}

/// Returns the `cudaEvent_t` of an event of torch, CuPy, cuda.core or hostline. An integer is taken
/// as the handle itself.
fn handle_of(event: &Object) -> Result<usize> {
    let mut handle = event.clone();
    for name in [name!(c"cuda_event"), name!(c"ptr"), name!(c"handle")] {
        if let Some(found) = event.find_attr(name)? {
            handle = found;
            break;
        }
    }
    let is_number = handle.find_attr(name!(c"__int__"))?.is_some()
        && !handle.passes(PyBool_Check)
        && !handle.passes(PyFloat_Check);
    // A stream has a handle attribute too, and must not be mistaken for an event.
    if !is_number || event.find_attr(name!(c"__cuda_stream__"))?.is_some() {
        return Err(event.wrong_type("event", "a torch or CuPy event, or an integer handle"));
    }
    imported!(event.gil(), c"builtins", c"int")?.call(&[&handle])?.to_int("the event's handle")
}

fn semaphore_export(semaphore: &PySemaphore, value: &Object) -> Result<Box<PyEvent>, Raised> {
    guard("Semaphore.export_timepoint", |gil| {
        let (semaphore, value) = (&*semaphore.0, value_of(value)?);
        let event = without_gil(gil, || semaphore.export_timepoint(value))?;
        Ok(Box::new(PyEvent(
            event,
            PythonOwned::new(gil, semaphore.clone()),
            value,
            KeptFailure::default(),
        )))
    })
}

fn semaphore_repr(semaphore: &PySemaphore) -> String {
    format!("<hostline.Semaphore {}>", *semaphore.0)
}

fn stream_signal(semaphore: &Object, value: &Object, stream: &Target) -> Result<(), Raised> {
    guard("Stream.signal", |_| {
        stream.submit_alone(Op::Signal(semaphore_of(semaphore)?.clone(), value_of(value)?))
    })
}

fn stream_wait(
    semaphore: &Object,
    value: &Object,
    max_stall: &Object,
    stream: &Target,
) -> Result<(), Raised> {
    guard("Stream.wait", |_| {
        let (semaphore, value) = (semaphore_of(semaphore)?.clone(), value_of(value)?);
        let max_stall = max_stall.optional().map(|it| it.to_float("max_stall")).transpose()?;
        let max_stall = max_stall.unwrap_or_else(default_max_stall);
        stream.submit_alone(Op::Wait { semaphore, value, max_stall })
    })
}

fn wrap_fence(gil: Gil, fence: Fence) -> Box<PyFence> {
    Box::new(PyFence(PythonOwned::new(gil, Arc::new(Mutex::new(fence))), Mutex::default()))
}

pub fn fence_to_object(gil: Gil, fence: Fence) -> Result<Object> {
    Ok(bridge::fence_to_object(wrap_fence(gil, fence))?)
}

fn fence_new() -> Result<Box<PyFence>, Raised> {
    guard("Fence", |gil| Ok(wrap_fence(gil, Fence::default())))
}

fn fence_create_at(semaphore: &Object, value: &Object) -> Result<Box<PyFence>, Raised> {
    guard("Fence.create_at", |gil| {
        Ok(wrap_fence(gil, Fence::at(semaphore_of(semaphore)?, value_of(value)?)))
    })
}

fn fence_join(fences: &Object) -> Result<Box<PyFence>, Raised> {
    guard("Fence.join", |gil| Ok(wrap_fence(gil, fence_of(fences, "fences")?)))
}

fn fence_insert(fence: &PyFence, semaphore: &Object, value: &Object) -> Result<(), Raised> {
    guard("Fence.insert", |_| {
        let (semaphore, value) = (semaphore_of(semaphore)?, value_of(value)?);
        lock(&fence.0).insert(semaphore, value);
        Ok(())
    })
}

fn fence_extend(fence: &PyFence, other: &Object) -> Result<(), Raised> {
    guard("Fence.extend", |_| fence_of(other, "fence").map(|other| lock(&fence.0).extend(&other)))
}

fn fence_timepoint_count(fence: &PyFence) -> usize {
    lock(&fence.0).timepoints().len()
}

fn fence_signal(fence: &PyFence) -> Result<(), Raised> {
    guard("Fence.signal", |_| lock(&fence.0).signal())
}

fn fence_fail(fence: &PyFence, message: &Object) -> Result<(), Raised> {
    guard("Fence.fail", |_| {
        convert::text(message, "message").and_then(|it| lock(&fence.0).fail(it))
    })
}

fn fence_wait(fence: &PyFence, timeout: &Object) -> Result<bool, Raised> {
    guard("Fence.wait", |gil| {
        let deadline = convert::deadline(timeout)?;
        let fence = lock(&fence.0).clone();
        Ok(fence.is_reached()? || without_gil(gil, || fence.wait(deadline))?)
    })
}

fn fence_repr(fence: &PyFence) -> String {
    format!("<hostline.Fence of {} timepoints>", fence_timepoint_count(fence))
}

fn event_handle(event: &PyEvent) -> usize {
    event.0.handle()
}

fn event_query(event: &PyEvent) -> Result<bool, Raised> {
    let (semaphore, value) = (&*event.1, event.2);
    guard("Event.query", |gil| Ok(without_gil(gil, || semaphore.query())? >= value))
}

fn event_synchronize(event: &PyEvent, timeout: &Object) -> Result<(), Raised> {
    guard("Event.synchronize", |gil| {
        let deadline = convert::deadline(timeout)?;
        Device::gpu(event.0.context().index())?.check_may_wait("waiting")?;
        let (semaphore, value) = (&*event.1, event.2);
        match without_gil(gil, || semaphore.wait(value, deadline))? {
            true => Ok(()),
            false => fail!(
                Timeout,
                "the event had not completed at the timeout; its work goes on, and you can wait \
                 again"
            ),
        }
    })
}

fn event_wait(event: &PyEvent, stream: &Object) -> Result<(), Raised> {
    guard("Event.wait", |gil| {
        let gpu = Device::gpu(event.0.context().index())?;
        let stream = match stream.optional() {
            Some(stream) => streams::stream_of(stream, Some(&gpu))?,
            None => streams::current(gil, &gpu)?,
        };
        require!(
            stream.gpu().is_some(),
            Value,
            "a stream of the CPU device cannot wait for an event; use stream.wait"
        );
        let wait = Op::Wait {
            semaphore: (*event.1).clone(),
            value: event.2,
            max_stall: default_max_stall(),
        };
        submit_to_stream(
            gil,
            wait,
            &ChosenStream { stream, done_on_return: false, has_tensors: false },
        )
        .map(drop)
    })
}

fn event_repr(event: &PyEvent) -> String {
    format!("<hostline.Event {:#x} on cuda:{}>", event_handle(event), event.0.context().index())
}
