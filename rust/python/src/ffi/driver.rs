//! `Driver`.

use anyhow::Result;
use hostline_runtime::{Device, DeviceInfo, Driver, require};
use pyo3_ffi::{PyDict_Check, PyList_Check, PyTuple_Check, PyUnicode_Check};

use crate::streams::objects::wrap_created;
use crate::{Gil, Object, Raised, cached, guard, imported, name, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;

        #[cxx_name = "wrap"]
        fn wrap_driver(driver: Box<PyDriver>) -> Result<Object>;
    }

    extern "Rust" {
        type PyDriver;
        fn usable_drivers() -> Result<Object>;
        fn open_driver(name: &Object) -> Result<Object>;
        fn driver_name(driver: &PyDriver) -> &str;
        fn driver_repr(driver: &PyDriver) -> String;
        fn driver_devices(driver: &PyDriver) -> Result<Object>;
        fn create_default_device(driver: &PyDriver, allocators: &Object) -> Result<Object>;
        fn create_device(
            driver: &PyDriver,
            device_id: &Object,
            params: &Object,
            allocators: &Object,
        ) -> Result<Object>;
        fn create_device_by_uri(
            driver: &PyDriver,
            uri: &Object,
            allocators: &Object,
        ) -> Result<Object>;
    }
}

pub struct PyDriver(Driver);

fn list(gil: Gil, items: impl IntoIterator<Item = Result<Object>>) -> Result<Object> {
    imported!(gil, c"builtins", c"list")?.call(&[&gil.tuple(items)?])
}

fn text(object: &Object, what: &str) -> Result<String> {
    if object.passes(PyUnicode_Check) {
        object.to_text()
    } else {
        Err(object.wrong_type(what, "a string"))
    }
}

fn usable_drivers() -> Result<Object, Raised> {
    guard("drivers", |gil| {
        list(gil, without_gil(gil, Driver::usable).iter().map(|it| gil.str(it.name())))
    })
}

fn open_driver(name: &Object) -> Result<Object, Raised> {
    guard("driver", |gil| {
        let name = text(name, "name")?;
        let driver = without_gil(gil, || Driver::named(&name))?;
        let open = cached!(gil, imported!(gil, c"weakref", c"WeakValueDictionary")?.call(&[]))?;
        let fresh = bridge::wrap_driver(Box::new(PyDriver(driver)))?;
        open.call_method(name!(c"setdefault"), &[&gil.str(driver.name())?, &fresh])
    })
}

fn driver_name(driver: &PyDriver) -> &str {
    driver.0.name()
}

fn driver_repr(driver: &PyDriver) -> String {
    format!("<hostline.Driver {}>", driver.0.name())
}

fn driver_devices(driver: &PyDriver) -> Result<Object, Raised> {
    let describe = |gil: Gil, info: &DeviceInfo| {
        gil.dict([
            ("device_id", gil.uint(info.device_id as u64)?),
            ("path", gil.str(&info.path)?),
            ("name", gil.str(&info.name)?),
        ])
    };
    guard("query_available_devices", |gil| {
        list(gil, driver.0.devices()?.iter().map(|info| describe(gil, info)))
    })
}

fn create(
    allocators: &Object,
    make: impl FnOnce(&[String]) -> Result<Device> + Send,
) -> Result<Object> {
    let gil = allocators.gil();
    let layers: Vec<_> = match allocators.optional() {
        None => Vec::new(),
        Some(names) if names.passes(PyList_Check) || names.passes(PyTuple_Check) => {
            names.items()?.iter().map(|name| text(name, "an allocator")).collect::<Result<_>>()?
        }
        Some(other) => return Err(other.wrong_type("allocators", "a list such as [\"caching\"]")),
    };
    wrap_created(gil, &without_gil(gil, || make(&layers))?)
}

fn create_default_device(driver: &PyDriver, allocators: &Object) -> Result<Object, Raised> {
    guard("create_default_device", |_| {
        create(allocators, |layers| driver.0.create_default_device(layers))
    })
}

fn create_device(
    driver: &PyDriver,
    device_id: &Object,
    params: &Object,
    allocators: &Object,
) -> Result<Object, Raised> {
    guard("create_device", |gil| {
        let mut id = device_id.clone();
        if id.passes(PyDict_Check) {
            id = id.call_method(name!(c"get"), &[&gil.str("device_id")?])?;
            require!(
                !id.is_none(),
                Value,
                "{} has no device_id; pass an entry of query_available_devices()",
                device_id.repr()
            );
        }
        let (id, parameters) = (id.to_int("device_id")?, parameters(params)?);
        create(allocators, |layers| driver.0.create_device(id, &parameters, layers))
    })
}

fn parameters(params: &Object) -> Result<Vec<(String, String)>> {
    let Some(params) = params.optional() else { return Ok(Vec::new()) };
    if !params.passes(PyDict_Check) {
        return Err(params.wrong_type("params", "a dict such as {\"threads\": 2}"));
    }
    params.items()?.iter().map(|key| Ok((key.to_text()?, params.item(key)?.to_text()?))).collect()
}

fn create_device_by_uri(
    driver: &PyDriver,
    uri: &Object,
    allocators: &Object,
) -> Result<Object, Raised> {
    guard("create_device_by_uri", |_| {
        let uri = text(uri, "uri")?;
        create(allocators, |layers| driver.0.create_device_by_uri(&uri, layers))
    })
}
