//! Semaphores and fences.

use std::sync::Arc;

use hostline_runtime as runtime;
use hostline_runtime::gpu;

use super::cause::{guard, make, submit};
use super::device::{Device, deadline};
use crate::CxxError;
use crate::foreign::share;

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/device.rs.h");
        type Device = super::Device;
    }

    extern "Rust" {
        type Semaphore;
        fn create_semaphore(device: &Device, initial_value: u64) -> Box<Semaphore>;
        fn create_shareable_semaphore(
            device: &Device,
            initial_value: u64,
        ) -> Result<Box<Semaphore>>;
        fn open_semaphore(handle: &[u8]) -> Result<Box<Semaphore>>;
        fn open_semaphore_for(handle: &[u8], device: &Device) -> Result<Box<Semaphore>>;
        fn export_handle(self: &Semaphore) -> Result<Vec<u8>>;
        fn query(self: &Semaphore) -> Result<u64>;
        fn signal(self: &Semaphore, value: u64) -> Result<()>;
        /// False at the timeout.
        fn wait(self: &Semaphore, value: u64, timeout: f64) -> Result<bool>;
        fn fail(self: &Semaphore, message: &str) -> Result<()>;
        /// `event` is a live `cudaEvent_t`.
        unsafe fn import_timepoint(self: &Semaphore, value: u64, event: usize) -> Result<()>;
        fn export_timepoint(self: &Semaphore, value: u64) -> Result<Box<Event>>;
    }

    extern "Rust" {
        type Event;
        /// The `cudaEvent_t`, which lives as this object does.
        fn handle(self: &Event) -> usize;
    }

    extern "Rust" {
        type Fence;
        fn new_fence() -> Box<Fence>;
        fn clone(self: &Fence) -> Box<Fence>;
        fn insert(self: &mut Fence, semaphore: &Semaphore, value: u64);
        fn extend(self: &mut Fence, other: &Fence);
        fn timepoint_count(self: &Fence) -> usize;
        fn signal(self: &Fence) -> Result<()>;
        /// False at the timeout.
        fn wait(self: &Fence, timeout: f64) -> Result<bool>;
        fn fail(self: &Fence, message: &str) -> Result<()>;
    }
}

pub struct Semaphore(pub runtime::Semaphore);
share!(Opaque Semaphore = "hostline::bridge::Semaphore");

fn create_semaphore(device: &Device, initial_value: u64) -> Box<Semaphore> {
    Box::new(Semaphore(device.0.create_semaphore(initial_value)))
}

fn create_shareable_semaphore(device: &Device, value: u64) -> Result<Box<Semaphore>, CxxError> {
    make("Semaphore.shareable", || device.0.create_shareable_semaphore(value).map(Semaphore))
}

fn open_semaphore(handle: &[u8]) -> Result<Box<Semaphore>, CxxError> {
    make("Semaphore.open", || runtime::Semaphore::open(handle, None).map(Semaphore))
}

fn open_semaphore_for(handle: &[u8], device: &Device) -> Result<Box<Semaphore>, CxxError> {
    make("Semaphore.open", || runtime::Semaphore::open(handle, Some(&device.0)).map(Semaphore))
}

impl Semaphore {
    fn export_handle(&self) -> Result<Vec<u8>, CxxError> {
        guard("Semaphore.export_handle", || self.0.export(false))
    }

    fn query(&self) -> Result<u64, CxxError> {
        guard("Semaphore.query", || self.0.query())
    }

    fn signal(&self, value: u64) -> Result<(), CxxError> {
        guard("Semaphore.signal", || self.0.signal(value))
    }

    fn wait(&self, value: u64, timeout: f64) -> Result<bool, CxxError> {
        guard("Semaphore.wait", || self.0.wait(value, deadline(timeout)?))
    }

    fn fail(&self, message: &str) -> Result<(), CxxError> {
        guard("Semaphore.fail", || self.0.fail(message))
    }

    unsafe fn import_timepoint(&self, value: u64, event: usize) -> Result<(), CxxError> {
        // SAFETY: the caller vouches for the event.
        submit("Semaphore.import_timepoint", || unsafe { self.0.import_timepoint(value, event) })
    }

    fn export_timepoint(&self, value: u64) -> Result<Box<Event>, CxxError> {
        make("Semaphore.export_timepoint", || self.0.export_timepoint(value).map(Event))
    }
}

pub struct Event(Arc<gpu::Event>);

impl Event {
    fn handle(&self) -> usize {
        self.0.handle()
    }
}

pub struct Fence(pub runtime::Fence);
share!(Opaque Fence = "hostline::bridge::Fence");

fn new_fence() -> Box<Fence> {
    Box::new(Fence(runtime::Fence::default()))
}

impl Fence {
    fn clone(&self) -> Box<Fence> {
        Box::new(Fence(self.0.clone()))
    }

    fn insert(&mut self, semaphore: &Semaphore, value: u64) {
        self.0.insert(&semaphore.0, value);
    }

    fn extend(&mut self, other: &Fence) {
        self.0.extend(&other.0);
    }

    fn timepoint_count(&self) -> usize {
        self.0.timepoints().len()
    }

    fn signal(&self) -> Result<(), CxxError> {
        guard("Fence.signal", || self.0.signal())
    }

    fn wait(&self, timeout: f64) -> Result<bool, CxxError> {
        guard("Fence.wait", || self.0.wait(deadline(timeout)?))
    }

    fn fail(&self, message: &str) -> Result<(), CxxError> {
        guard("Fence.fail", || self.0.fail(message))
    }
}
