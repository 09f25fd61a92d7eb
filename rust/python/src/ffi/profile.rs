//! A device's profiling and external capture.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::Result;
use hostline_runtime::ProfileMode;

use crate::interpreter::convert;
use crate::streams::device_of;
use crate::{Object, Raised, guard, imported, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn begin_profiling(device: &Object, path: &Object, mode: &Object) -> Result<()>;
        fn flush_profiling(device: &Object) -> Result<()>;
        fn end_profiling(device: &Object, timeout: &Object) -> Result<()>;
        fn end_profiling_now(device: &Object) -> Result<()>;
        fn begin_external_capture(
            device: &Object,
            provider: &Object,
            file_path: &Object,
            label: &Object,
        ) -> Result<()>;
        fn end_external_capture(device: &Object) -> Result<()>;
    }
}

fn path_of(path: &Object) -> Result<PathBuf> {
    let bytes = imported!(path.gil(), c"os", c"fsencode")?.call(&[path])?.items()?;
    let bytes = bytes.iter().map(|byte| byte.to_int("a byte")).collect::<Result<_>>()?;
    Ok(OsString::from_vec(bytes).into())
}

fn begin_profiling(device: &Object, path: &Object, mode: &Object) -> Result<(), Raised> {
    guard("Device.begin_profiling", |gil| {
        let (device, path) = (device_of(device)?, path_of(path)?);
        let mode = ProfileMode::parse(convert::text(mode, "mode")?)?;
        without_gil(gil, || device.begin_profiling(&path, mode))
    })
}

fn flush_profiling(device: &Object) -> Result<(), Raised> {
    guard("Device.flush_profiling", |gil| {
        device_of(device).and_then(|device| without_gil(gil, || device.flush_profiling()))
    })
}

fn end_profiling(device: &Object, timeout: &Object) -> Result<(), Raised> {
    guard("Device.end_profiling", |gil| {
        let (device, deadline) = (device_of(device)?, convert::deadline(timeout)?);
        without_gil(gil, || device.end_profiling(deadline))
    })
}

fn end_profiling_now(device: &Object) -> Result<(), Raised> {
    guard("Device.profile", |gil| {
        device_of(device).and_then(|device| without_gil(gil, || device.end_profiling_now()))
    })
}

fn begin_external_capture(
    device: &Object,
    provider: &Object,
    file_path: &Object,
    label: &Object,
) -> Result<(), Raised> {
    guard("Device.begin_external_capture", |gil| {
        let (device, provider) = (device_of(device)?, convert::text(provider, "provider")?);
        let path = file_path.optional().map(path_of).transpose()?;
        let label = label.optional().map(|label| convert::text(label, "label")).transpose()?;
        without_gil(gil, || device.begin_external_capture(provider, path.as_deref(), label))
    })
}

fn end_external_capture(device: &Object) -> Result<(), Raised> {
    guard("Device.end_external_capture", |gil| {
        device_of(device).and_then(|device| without_gil(gil, || device.end_external_capture()))
    })
}
