//! The public `Driver`, which lists the devices of one kind and creates new device objects. It is
//! not [`gpu::Driver`], the trait that a GPU vendor implements.

use anyhow::Result;

use super::{VENDORS, gpu};
use crate::memory::{Address, Heap};
use crate::{Device, fail, require};

const CPU: Driver = Driver("cpu");

/// A kind of device that can be used in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Driver(&'static str);

pub struct DeviceInfo {
    pub device_id: usize,
    /// What follows `<driver>://` in a URI.
    pub path: String,
    pub name: String,
}

impl Driver {
    /// Lists the drivers that work in this process. Asking starts the GPUs' driver, if there is
    /// one.
    pub fn usable() -> Vec<Driver> {
        [CPU].into_iter().chain(gpu::is_available().then(|| Driver(gpu::driver_name()))).collect()
    }

    pub fn named(name: &str) -> Result<Driver> {
        let is = |known: &str| known.eq_ignore_ascii_case(name.trim());
        match VENDORS.iter().find(|vendor| is(vendor.name)) {
            Some(vendor) => gpu::driver().map(|_| Driver(vendor.name)),
            None if is(CPU.0) => Ok(CPU),
            None => fail!(Value, "unknown driver {name:?}; use \"cpu\" or \"cuda\""),
        }
    }

    pub fn name(self) -> &'static str {
        self.0
    }

    /// Lists this driver's devices without opening them.
    pub fn devices(self) -> Result<Vec<DeviceInfo>> {
        if self == CPU {
            let name = Device::cpu().name();
            return Ok(vec![DeviceInfo { device_id: 0, path: String::new(), name }]);
        }
        let describe = |(device_id, gpu): (usize, &gpu::GpuInfo)| DeviceInfo {
            device_id,
            path: gpu.uuid.clone(),
            name: gpu.name.clone(),
        };
        Ok(gpu::gpus()?.iter().enumerate().map(describe).collect())
    }

    /// Creates a device for the CPU, or for the thread's current GPU.
    pub fn create_default_device(self, allocators: &[String]) -> Result<Device> {
        self.create_device_by_uri(self.name(), allocators)
    }

    /// Creates the device with this id. `parameters` are those that a URI takes, such as `threads`.
    pub fn create_device(
        self,
        device_id: usize,
        parameters: &[(String, String)],
        allocators: &[String],
    ) -> Result<Device> {
        let (count, name) = (self.devices()?.len(), self.name());
        require!(
            device_id < count,
            Value,
            "the {name} driver has no device {device_id}; it has {count}, numbered from 0"
        );
        let mut address = Address::parse(&format!("{name}:{device_id}"))?;
        parameters.iter().try_for_each(|(key, value)| address.set(key, value))?;
        Device::fresh(address, Heap::with_layers(allocators)?)
    }

    pub fn create_device_by_uri(self, uri: &str, allocators: &[String]) -> Result<Device> {
        let name = self.name();
        require!(
            Address::driver_of(uri).eq_ignore_ascii_case(name),
            Value,
            "{uri:?} is not a device of the {name} driver; use a URI that starts with \"{name}\""
        );
        Device::fresh(Address::parse(uri)?, Heap::with_layers(allocators)?)
    }
}
