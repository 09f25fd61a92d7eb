//! What counts as an array. Each protocol has a file, for both directions.

pub mod buffer_protocol;
pub mod cuda_interface;
pub mod dlpack;
pub mod exchange;
pub mod index;

use anyhow::{Context, Result};
use hostline_runtime::{Stream, View};
use pyo3_ffi::*;

use crate::frameworks::{self, Origin};
use crate::{Gil, Object, ffi, imported, name, numpy, without_gil};
use exchange::Exchange;

/// An imported array. Before work uses a GPU's, [`crate::streams::resolve`] must see it.
pub struct Array {
    pub view: View,
    pub origin: Origin,
    producer: Producer,
}

/// What may still be writing a GPU's array.
enum Producer {
    Nothing,
    Stream(Stream),
    /// An object whose `__dlpack__` does the ordering, once it is told the consumer's stream.
    Exporter(Object),
}

impl Array {
    /// An array that nothing is writing, or that hostline's own streams write.
    pub fn new(view: View, origin: Origin) -> Array {
        Array { view, origin, producer: Producer::Nothing }
    }

    pub fn producer_stream(&self) -> Option<&Stream> {
        if let Producer::Stream(stream) = &self.producer { Some(stream) } else { None }
    }

    /// Has later work on `stream` wait for the array's producer.
    pub fn make_ready(&self, gil: Gil, stream: &Stream) -> Result<()> {
        match &self.producer {
            Producer::Stream(producer) if producer.id() != stream.id() => {
                without_gil(gil, || stream.order_after(producer))
            }
            Producer::Exporter(exporter)
                if stream.cuda().is_some() && !stream.is_capturing()? =>
            {
                dlpack::order_after_exporter(exporter, self.view.device(), stream)
            }
            _ => Ok(()),
        }
    }
}

/// Imports an array without a copy. `None` for any other object, `bytes` and scalars included.
#[inline]
pub fn import(object: &Object) -> Result<Option<Array>> {
    match numpy::borrow(object)? {
        Some(view) => Ok(Some(Array::new(view, Origin::NumPy))),
        None => import_other(object),
    }
}

/// Imports the argument named `what`, which may also be `bytes`, a NumPy scalar or a capsule.
#[inline]
pub fn require(object: &Object, what: &'static str) -> Result<Array> {
    if let Some(array) = import(object).context(what)? {
        return Ok(array);
    }
    let view = if object.passes(PyCapsule_CheckExact) {
        dlpack::consume(object)
    } else if object.passes(PyBytes_Check) {
        buffer_protocol::import(object)
    } else if is_numpy_scalar(object)? {
        return require(&imported!(object.gil(), c"numpy", c"asarray")?.call(&[object])?, what);
    } else {
        let expected =
            "an array (with __dlpack__, __cuda_array_interface__ or the buffer protocol)";
        return Err(object.wrong_type(what, expected));
    };
    Ok(Array::new(view.context(what)?, Origin::Other))
}

fn is_numpy_scalar(object: &Object) -> Result<bool> {
    Ok(object.is_instance(imported!(object.gil(), c"numpy", c"generic")?))
}

fn import_other(object: &Object) -> Result<Option<Array>> {
    const PLAIN: [unsafe fn(*mut PyObject) -> i32; 8] = [
        PyLong_Check,
        PyFloat_CheckExact,
        PyUnicode_Check,
        PyBytes_Check,
        PyTuple_CheckExact,
        PyList_CheckExact,
        PyDict_CheckExact,
        PyType_Check,
    ];
    if let Some(view) = ffi::view::unwrap(object).or_else(|| ffi::buffer::unwrap(object)) {
        return Ok(Some(Array::new(view.clone(), Origin::Other)));
    }
    let origin = Origin::of(object)?;
    if origin == Origin::Other
        && (object.is_none()
            || PLAIN.iter().any(|&check| object.passes(check))
            || is_numpy_scalar(object)?)
    {
        return Ok(None);
    }
    let (view, producer) = if let Some(exchange) = Exchange::of(&object.class())? {
        exchange.import(object)?
    } else if origin == Origin::Torch {
        dlpack::import(&object.call_method(name!(c"detach"), &[])?, origin)?
    } else if object.find_attr(name!(c"__dlpack__"))?.is_some() {
        dlpack::import(object, origin)?
    } else if let Some(interface) = object.find_attr(name!(c"__cuda_array_interface__"))? {
        cuda_interface::import(object, &interface)?
    } else if buffer_protocol::is_supported(object) {
        (buffer_protocol::import(object)?, Producer::Nothing)
    } else {
        return Ok(None);
    };
    if origin == Origin::Torch {
        frameworks::refuse_lazy_tensor(object, view.dtype())?;
    }
    Ok(Some(Array { view: view.with_readonly(origin == Origin::Jax), origin, producer }))
}

/// Has later work on `consumer` wait for all that may still be writing a GPU's view: hostline's
/// queued work, and whatever is on the current stream, such as a graph's replay.
pub fn order_export(gil: Gil, view: &View, consumer: &Stream) -> Result<()> {
    let current = crate::streams::current(gil, view.device())?;
    without_gil(gil, || {
        consumer.order_after_uses(view.resolved()?.buffer())?;
        consumer.order_after(&current)
    })
}

/// A stream's handle as DLPack and `__cuda_array_interface__` give it, where 0 is not allowed.
fn protocol_handle(gil: Gil, stream: &Stream) -> Result<Object> {
    gil.uint(stream.cuda().map_or(1, |stream| (stream.handle() as u64).max(1)))
}
