//! A device's identity and what it owns. Its methods for streams, allocation and queues are in
//! those modules.

use std::any::Any;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;

use super::{HOST, Heap, Owner, Supplier};
use crate::threads::process::{LetGo, PerProcess, at_least_once, let_go_at_exit, once};
use crate::threads::streams::{StreamSet, StreamState};
use crate::threads::{callback, lock, unique_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu,
    Gpu,
}

/// A parsed name of a device. All spellings of one device give equal values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Cpu { threads: Option<usize> },
    Gpu { driver: &'static str, index: usize },
}

impl Address {
    pub fn uri(self) -> String {
        match self {
            Address::Cpu { threads: None } => "cpu".into(),
            Address::Cpu { threads: Some(threads) } => format!("cpu://?threads={threads}"),
            Address::Gpu { driver, index } => format!("{driver}:{index}"),
        }
    }
}

/// A shared handle to the CPU or to one GPU. Two handles are equal only if they are the same
/// object.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    id: u64,
    address: Address,
    uri: String,
    heap: Arc<Heap>,
    supplier: &'static dyn Supplier,
    default_stream: Arc<StreamState>,
    queue_state: PerProcess<Owner>,
    debug_sink: Mutex<Option<DebugSink>>,
    has_had_sink: AtomicBool,
}

/// The object that receives a device's traces, such as a Python callable. It is dropped on any
/// thread.
pub type DebugSink = Arc<dyn Any + Send + Sync>;

impl Device {
    pub fn cpu() -> &'static Device {
        static CPU: OnceLock<Device> = OnceLock::new();
        once(&CPU, || Device::on_host(None, Heap::default()))
    }

    pub(crate) fn on_host(threads: Option<usize>, heap: Heap) -> Device {
        Device::new(Address::Cpu { threads }, heap, HOST, StreamSet::new().add())
    }

    pub(crate) fn new(
        address: Address,
        heap: Heap,
        supplier: &'static dyn Supplier,
        default_stream: Arc<StreamState>,
    ) -> Device {
        Device(Arc::new(Shared {
            id: unique_id(),
            address,
            uri: address.uri(),
            heap: Arc::new(heap),
            supplier,
            default_stream,
            queue_state: PerProcess::new(),
            debug_sink: Mutex::default(),
            has_had_sink: AtomicBool::new(false),
        }))
    }

    pub fn uri(&self) -> &str {
        &self.0.uri
    }

    pub fn kind(&self) -> DeviceKind {
        match self.0.address {
            Address::Cpu { .. } => DeviceKind::Cpu,
            Address::Gpu { .. } => DeviceKind::Gpu,
        }
    }

    /// `"cpu"`, or the scheme of a GPU's URI.
    pub fn driver_name(&self) -> &'static str {
        if let Address::Gpu { driver, .. } = self.0.address { driver } else { "cpu" }
    }

    pub fn index(&self) -> usize {
        if let Address::Gpu { index, .. } = self.0.address { index } else { 0 }
    }

    /// A number that no other device object ever has.
    pub fn id(&self) -> usize {
        self.0.id as usize
    }

    /// Whether both are the CPU, or both the same GPU.
    pub fn same_hardware(&self, other: &Device) -> bool {
        (self.kind(), self.index()) == (other.kind(), other.index())
    }

    /// Fails inside a host function of this device. The device may be waiting for that function, so
    /// a wait for the device would be a deadlock.
    pub fn check_may_wait(&self, wait: &str) -> Result<()> {
        callback::check_may_wait(wait, self.streams())
    }

    pub fn debug_sink(&self) -> Option<DebugSink> {
        lock(&self.0.debug_sink).clone()
    }

    pub fn set_debug_sink(&self, sink: Option<DebugSink>) {
        at_least_once(&self.0.has_had_sink, || let_go_at_exit(&self.0));
        let _former = std::mem::replace(&mut *lock(&self.0.debug_sink), sink);
    }

    /// The most threads that one copy in host memory may use, if the URI sets that.
    pub(crate) fn host_threads(&self) -> Option<usize> {
        if let Address::Cpu { threads } = self.0.address { threads } else { None }
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.0.heap
    }

    pub(crate) fn supplier(&self) -> &'static dyn Supplier {
        self.0.supplier
    }

    pub(crate) fn default_stream(&self) -> &Arc<StreamState> {
        &self.0.default_stream
    }

    pub(crate) fn streams(&self) -> &Arc<StreamSet> {
        &self.0.default_stream.set
    }

    /// Where the queue operations keep what they need for this device.
    pub(crate) fn queue_slot(&self) -> &PerProcess<Owner> {
        &self.0.queue_state
    }
}

impl LetGo for Shared {
    fn let_go(self: Arc<Self>) {
        Device(self).set_debug_sink(None);
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        self.id() == other.id()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.uri())
    }
}
