//! Devices and streams.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use hostline_runtime as runtime;
use hostline_runtime::{Deadline, DeviceKind, Kind, ProfileMode};

use super::cause::{guard, make};
use crate::CxxError;
use crate::foreign::share;

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    struct ByteCounts {
        peak: u64,
        allocated: u64,
        freed: u64,
    }

    struct Statistics {
        host: ByteCounts,
        device: ByteCounts,
    }

    extern "Rust" {
        type Device;
        /// The thread's current GPU, else the CPU.
        fn default_device() -> Result<Box<Device>>;
        fn open_device(uri: &str) -> Result<Box<Device>>;
        fn uri(self: &Device) -> &str;
        fn name(self: &Device) -> String;
        fn is_cuda(self: &Device) -> bool;
        fn index(self: &Device) -> usize;
        /// Equal for all handles of one device.
        fn id(self: &Device) -> usize;
        fn stream(self: &Device) -> Box<Stream>;
        fn create_stream(self: &Device) -> Result<Box<Stream>>;
        /// Here and elsewhere, a timeout is in seconds, and infinity never expires.
        fn synchronize(self: &Device, timeout: f64) -> Result<()>;
        fn trim(self: &Device) -> Result<()>;
        fn statistics(self: &Device) -> Statistics;
        /// With `device_times`, the trace shows when a GPU ran the work, and not when it was issued.
        fn begin_profiling(self: &Device, path: &[u8], device_times: bool) -> Result<()>;
        fn flush_profiling(self: &Device) -> Result<()>;
        fn end_profiling(self: &Device, timeout: f64) -> Result<()>;
    }

    extern "Rust" {
        type Stream;
        /// `handle` is a `cudaStream_t` that lives while work is queued through the result.
        unsafe fn wrap_stream(handle: usize) -> Result<Box<Stream>>;
        /// The `cudaStream_t`.
        fn handle(self: &Stream) -> Result<usize>;
        fn device(self: &Stream) -> Box<Device>;
        /// Equal for all handles of one stream.
        fn id(self: &Stream) -> usize;
        fn synchronize(self: &Stream, timeout: f64) -> Result<()>;
        fn query(self: &Stream) -> Result<bool>;
        fn is_capturing(self: &Stream) -> Result<bool>;
    }
}

pub struct Device(pub runtime::Device);
share!(Opaque Device = "hostline::bridge::Device");

pub struct Stream(pub runtime::Stream);
share!(Opaque Stream = "hostline::bridge::Stream");

pub fn deadline(timeout: f64) -> anyhow::Result<Deadline> {
    Deadline::from_timeout(Some(timeout))
}

fn default_device() -> Result<Box<Device>, CxxError> {
    make("Device", || {
        let (device, warning) = runtime::Device::default_with_warning()?;
        warning.inspect(|text| _ = writeln!(std::io::stderr(), "warning: {text}"));
        Ok(Device(device))
    })
}

fn open_device(uri: &str) -> Result<Box<Device>, CxxError> {
    make("Device", || runtime::Device::open(Some(uri)).map(Device))
}

impl Device {
    pub fn share(device: &runtime::Device) -> Box<Device> {
        Box::new(Device(device.clone()))
    }

    fn uri(&self) -> &str {
        self.0.uri()
    }

    fn name(&self) -> String {
        self.0.name()
    }

    fn is_cuda(&self) -> bool {
        self.0.kind() == DeviceKind::Gpu
    }

    fn index(&self) -> usize {
        self.0.index()
    }

    fn id(&self) -> usize {
        self.0.id()
    }

    fn stream(&self) -> Box<Stream> {
        Box::new(Stream(self.0.stream()))
    }

    fn create_stream(&self) -> Result<Box<Stream>, CxxError> {
        make("Device.create_stream", || self.0.create_stream().map(Stream))
    }

    fn synchronize(&self, timeout: f64) -> Result<(), CxxError> {
        guard("Device.synchronize", || self.0.synchronize(deadline(timeout)?))
    }

    fn trim(&self) -> Result<(), CxxError> {
        guard("Device.trim", || self.0.allocator().trim())
    }

    fn statistics(&self) -> bridge::Statistics {
        let counted = self.0.allocator().statistics();
        let [host, device] = [counted.host, counted.device].map(|bytes| bridge::ByteCounts {
            peak: bytes.peak,
            allocated: bytes.allocated,
            freed: bytes.freed,
        });
        bridge::Statistics { host, device }
    }

    fn begin_profiling(&self, path: &[u8], device_times: bool) -> Result<(), CxxError> {
        let mode = if device_times { ProfileMode::Device } else { ProfileMode::Queue };
        // The exit writes a trace that is still open.
        crate::exit::prepare();
        guard("Profile", || self.0.begin_profiling(OsStr::from_bytes(path).as_ref(), mode))
    }

    fn flush_profiling(&self) -> Result<(), CxxError> {
        guard("Profile.flush", || self.0.flush_profiling())
    }

    fn end_profiling(&self, timeout: f64) -> Result<(), CxxError> {
        guard("Profile.end", || self.0.end_profiling(deadline(timeout)?))
    }
}

unsafe fn wrap_stream(handle: usize) -> Result<Box<Stream>, CxxError> {
    // SAFETY: the caller vouches for the handle.
    make("Stream", || unsafe { runtime::Stream::from_handle(handle, None, None) }.map(Stream))
}

impl Stream {
    fn handle(&self) -> Result<usize, CxxError> {
        let refusal = "a stream of the CPU device has no cudaStream_t; use a stream of a GPU";
        let handle = self.0.gpu().map(|stream| stream.handle());
        guard("Stream.handle", || handle.ok_or_else(|| Kind::Value.error(refusal)))
    }

    fn device(&self) -> Box<Device> {
        Device::share(self.0.device())
    }

    fn id(&self) -> usize {
        self.0.id()
    }

    fn synchronize(&self, timeout: f64) -> Result<(), CxxError> {
        guard("Stream.synchronize", || self.0.synchronize(deadline(timeout)?))
    }

    fn query(&self) -> Result<bool, CxxError> {
        guard("Stream.query", || self.0.query())
    }

    fn is_capturing(&self) -> Result<bool, CxxError> {
        guard("Stream.is_capturing", || self.0.is_capturing())
    }
}
