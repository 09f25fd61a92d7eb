//! Opening devices.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;

use super::gpu::{self, Context};
use crate::memory::{Address, Device, DeviceKind, Heap};
use crate::threads::lock;
use crate::threads::process::PerProcess;

impl Device {
    /// Opens the device that a URI names. Equal URIs give the same object. `None` means the
    /// thread's current GPU, or the CPU if there is no GPU.
    pub fn open(uri: Option<&str>) -> Result<Device> {
        match uri {
            Some(uri) => Device::cached(Address::parse(uri)?),
            None if gpu::is_available() => Device::gpu(gpu::current_index()?),
            None => Ok(Device::cpu().clone()),
        }
    }

    /// Opens the default device. The text is a warning for the user, given once in a process, if
    /// that device is the CPU because the GPUs' driver is installed but cannot be used.
    pub fn default_with_warning() -> Result<(Device, Option<String>)> {
        let device = Device::open(None)?;
        let warning = (device.kind() == DeviceKind::Cpu).then(gpu::take_fallback_warning);
        Ok((device, warning.flatten()))
    }

    /// Creates a new device object with an allocator of its own. All devices of one GPU share that
    /// GPU's primary context.
    pub fn create(uri: &str) -> Result<Device> {
        Device::fresh(Address::parse(uri)?, Heap::default())
    }

    /// Opens the GPU with this ordinal. The first call for a GPU loads the kernels, which waits for
    /// all work on that GPU.
    pub fn gpu(index: usize) -> Result<Device> {
        Device::cached(Address::gpu(index)?)
    }

    fn cached(address: Address) -> Result<Device> {
        static OPEN: PerProcess<Mutex<HashMap<Address, Device>>> = PerProcess::new();
        if address == (Address::Cpu { threads: None }) {
            return Ok(Device::cpu().clone());
        }
        if let Some(device) = lock(OPEN.get()).get(&address) {
            return Ok(device.clone());
        }
        let device = Device::fresh(address, Heap::default())?;
        Ok(lock(OPEN.get()).entry(address).or_insert(device).clone())
    }

    pub(crate) fn fresh(address: Address, heap: Heap) -> Result<Device> {
        Ok(match address {
            Address::Cpu { threads } => Device::on_host(threads, heap),
            Address::Gpu { index, .. } => {
                let context = Context::open(index)?;
                Device::new(address, heap, context, context.default_stream().state().clone())
            }
        })
    }

    pub fn name(&self) -> String {
        if let Some(context) = self.context() {
            return context.driver().gpus()[self.index()].name.clone();
        }
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
    }

    /// The GPU's context, if this is a GPU.
    pub fn context(&self) -> Option<&'static Context> {
        (self.kind() == DeviceKind::Gpu).then(|| Context::opened(self.index())).flatten()
    }
}
