//! Parsing the names of devices, such as `cuda:1` and `cpu://?threads=2`.

use anyhow::Result;

use super::{VENDORS, gpu};
use crate::fail;
use crate::memory::Address;

impl Address {
    pub fn gpu(index: usize) -> Result<Address> {
        gpu::driver().map(|_| Address::Gpu { driver: gpu::driver_name(), index })
    }

    pub fn parse(uri: &str) -> Result<Address> {
        let (name, query) = uri.trim().split_once('?').unwrap_or((uri.trim(), ""));
        let (driver, path) = name.split_once(':').unwrap_or((name, ""));
        let path = path.trim_start_matches("//").trim_end_matches('/');
        let is_gpu = VENDORS.iter().any(|vendor| vendor.name.eq_ignore_ascii_case(driver));
        let mut address = match (path, path.parse()) {
            ("" | "0", _) if driver.eq_ignore_ascii_case("cpu") => Address::Cpu { threads: None },
            ("", _) if is_gpu => Address::gpu(gpu::current_index()?)?,
            (_, Ok(index)) if is_gpu => Address::gpu(index)?,
            _ if is_gpu && path.starts_with("GPU-") => Address::gpu(gpu::index_of_uuid(path)?)?,
            _ => fail!(
                Value,
                "unknown device {uri:?}; use \"cpu\", \"cpu://?threads=2\", \"cuda\", \"cuda:1\" \
                 or \"cuda://GPU-<uuid>\""
            ),
        };
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let (key, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            address.set(key, value)?;
        }
        Ok(address)
    }

    pub fn driver_of(uri: &str) -> &str {
        uri.trim().split([':', '?']).next().unwrap_or_default()
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match (&mut *self, key, value.parse()) {
            (Address::Cpu { threads }, "threads", Ok(count @ 1..)) => *threads = Some(count),
            _ => fail!(
                Value,
                "bad parameter \"{key}={value}\" for device {}; the CPU takes threads=<a count \
                 from 1 up>, and a GPU takes none",
                self.uri()
            ),
        }
        Ok(())
    }
}
