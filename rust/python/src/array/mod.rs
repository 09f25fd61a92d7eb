//! Turns Python's arrays into the runtime's views, and views back into arrays.
//!
//! [`import`] picks the quickest protocol that an object offers. Each protocol has a file, for both
//! directions. An imported view keeps its array's memory in place through a [`lender::Lender`].

pub mod buffer_protocol;
pub mod cuda_interface;
pub mod dlpack;
pub mod dtype;
mod exchange;
pub mod index;
pub mod lender;
pub mod lent;
pub mod numbers;
pub mod numpy;
pub mod objects;
pub mod operands;
pub mod results;
pub mod target;
mod torch;

use std::collections::VecDeque;

use anyhow::{Context, Result};
use hostline_runtime::{Buffer, Layout, Owner, Stream, View, fail};
use pyo3_ffi::*;

use crate::interpreter::{convert, hooks};
use crate::streams::dlpack_api::DlpackApi;
use crate::streams::frameworks::Origin;
use crate::{Gil, Object, imported, name, without_gil};
pub use lender::Lease;
pub use torch::{Writes, note_write};

/// An imported array. Before work uses a GPU's, [`crate::array::target::resolve`] must see it.
pub struct Array {
    pub view: View,
    pub origin: Origin,
    producer: Producer,
}

/// What may still be writing a GPU array. Work that uses the array must be ordered after it.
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

    pub fn placement(&self) -> Placement<'_> {
        Placement { buffer: self.view.buffer(), origin: self.origin, producer: &self.producer }
    }
}

/// Where an array lies and who makes it: all that the choice of a stream depends on.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    buffer: &'a Buffer,
    origin: Origin,
    producer: &'a Producer,
}

impl<'a> Placement<'a> {
    fn producer_stream(self) -> Option<&'a Stream> {
        if let Producer::Stream(stream) = self.producer { Some(stream) } else { None }
    }

    /// Has later work on `stream` wait for the array's producer.
    pub fn make_ready(self, gil: Gil, stream: &Stream) -> Result<()> {
        match self.producer {
            Producer::Stream(producer) if producer.id() != stream.id() => {
                without_gil(gil, || stream.order_after(producer))
            }
            Producer::Exporter(exporter)
                if stream.gpu().is_some() && !without_gil(gil, || stream.is_capturing())? =>
            {
                dlpack::order_after_exporter(exporter, self.buffer.device(), stream)
            }
            _ => Ok(()),
        }
    }
}

/// Imports an array without a copy. `None` for any other object, `bytes` and scalars included.
#[inline]
pub fn import(object: &Object) -> Result<Option<Array>> {
    import_for(object, Lease::Long)
}

#[inline]
pub fn import_for(object: &Object, lease: Lease) -> Result<Option<Array>> {
    match numpy::borrow(object, lease)? {
        Some(view) => Ok(Some(Array::new(view, Origin::NumPy))),
        None => import_other(object, lease),
    }
}

/// Imports the argument named `what`, which may also be `bytes`, a NumPy scalar or a capsule.
#[inline]
pub fn require(object: &Object, what: &'static str) -> Result<Array> {
    require_for(object, what, Lease::Long)
}

#[inline]
pub fn require_for(object: &Object, what: &'static str, lease: Lease) -> Result<Array> {
    match numpy::borrow(object, lease) {
        Ok(Some(view)) => Ok(Array::new(view, Origin::NumPy)),
        Ok(None) => require_other(object, what, lease),
        Err(error) => Err(error.context(what)),
    }
}

fn require_other(object: &Object, what: &'static str, lease: Lease) -> Result<Array> {
    match import_other(object, lease) {
        Ok(Some(array)) => return Ok(array),
        Ok(None) => {}
        Err(error) => return Err(error.context(what)),
    }
    let view = if object.passes(PyCapsule_CheckExact) {
        dlpack::consume(object).map(Some)
    } else if object.passes(PyBytes_Check) {
        buffer_protocol::import(object)
    } else if is_numpy_scalar(object)? {
        return require(&imported!(object.gil(), c"numpy", c"asarray")?.call(&[object])?, what);
    } else {
        Ok(None)
    };
    let expected = "an array (with __dlpack__, __cuda_array_interface__ or the buffer protocol)";
    let view = view.context(what)?.ok_or_else(|| object.wrong_type(what, expected))?;
    Ok(Array::new(view, Origin::Other))
}

pub fn is_numpy_scalar(object: &Object) -> Result<bool> {
    Ok(object.is_instance(imported!(object.gil(), c"numpy", c"generic")?))
}

/// Whether `object` is of a built-in type that is never an array.
fn is_plain(object: &Object) -> bool {
    const PLAIN: [unsafe fn(*mut PyObject) -> i32; 8] = [
        PyLong_CheckExact,
        PyFloat_CheckExact,
        PyUnicode_CheckExact,
        PyBytes_CheckExact,
        PyTuple_CheckExact,
        PyList_CheckExact,
        PyDict_CheckExact,
        PyType_CheckExact,
    ];
    object.is_none() || PLAIN.iter().any(|&check| object.passes(check))
}

fn import_other(object: &Object, lease: Lease) -> Result<Option<Array>> {
    if is_plain(object) {
        return Ok(None);
    }
    if let Some(view) = objects::unwrap_memory(object) {
        return Ok(Some(Array::new(view.clone(), Origin::Other)));
    }
    let origin = Origin::of(object)?;
    let (view, producer) = match origin {
        Origin::Torch => torch::import(object, lease)?,
        Origin::Jax => import_jax(object)?,
        Origin::CuPy => import_cupy(object)?,
        _ => match import_by_protocol(object, lease)? {
            Some(imported) => imported,
            None => return Ok(None),
        },
    };
    Ok(Some(Array { view, origin, producer }))
}

fn import_by_protocol(object: &Object, lease: Lease) -> Result<Option<(View, Producer)>> {
    Ok(if object.passes(PyBytes_Check) || object.passes(PyType_Check) || is_numpy_scalar(object)? {
        None
    } else if let Some(api) = DlpackApi::of(&object.class())? {
        Some(exchange::import(api, object)?)
    } else if let Some(method) = object.find_attr(name!(c"__dlpack__"))? {
        match import_behind_proxy(object, &method, lease)? {
            Some(array) => Some((array.view, array.producer)),
            None => Some(dlpack::import(object, Origin::Other)?),
        }
    } else if let Some(interface) = object.find_attr(name!(c"__cuda_array_interface__"))? {
        Some(cuda_interface::import(object, &interface)?)
    } else if buffer_protocol::is_supported(object) {
        buffer_protocol::import(object)?.map(|view| (view, Producer::Nothing))
    } else {
        None
    })
}

/// If `proxy` only forwards the `__dlpack__` of a framework's array, imports that array. DLPack
/// alone would lose some of its meaning, such as a negative bit or an ml_dtypes type.
fn import_behind_proxy(proxy: &Object, method: &Object, lease: Lease) -> Result<Option<Array>> {
    let Some(array) = method.find_attr(name!(c"__self__"))?.filter(|it| !it.is(proxy)) else {
        return Ok(None);
    };
    if !numpy::is_array(&array)? && Origin::of(&array)? == Origin::Other {
        return Ok(None);
    }
    numpy::refuse_mask_or_unit(proxy)?;
    import_for(&array, lease)
}

/// JAX's export keeps the memory alive, even if the array is later donated or deleted.
fn import_jax(array: &Object) -> Result<(View, Producer)> {
    let (view, producer) = dlpack::import(array, Origin::Jax).or_else(|cause| {
        let explain = hooks::EXPLAIN_JAX_ARRAY.get(array.gil())?;
        match explain.call(&[array])?.optional() {
            Some(why) => fail!(Buffer, "JAX cannot share this array: {}", why.escaped()),
            None => Err(cause),
        }
    })?;
    Ok((view.with_readonly(true), producer))
}

/// CuPy's export rounds strides that are not whole elements, as those of a record's field are. So
/// the strides are taken from the array itself.
fn import_cupy(array: &Object) -> Result<(View, Producer)> {
    let (view, producer) = dlpack::import(array, Origin::CuPy)?;
    let strides = convert::integers(&array.getattr(name!(c"strides"))?, "strides")?;
    if view.layout().strides() == &strides[..] {
        return Ok((view, producer));
    }
    let layout = Layout::new(view.shape(), &strides, view.dtype().size())?;
    // SAFETY: this is the array's own layout, and the view keeps the array alive.
    Ok((unsafe { redescribed(&view, layout, Box::new(view.clone()))? }, producer))
}

/// A view at the same address as an imported `view`, with another layout or owner.
///
/// # Safety
/// `owner` keeps the memory of `layout` alive.
unsafe fn redescribed(view: &View, layout: Layout, owner: Owner) -> Result<View> {
    let (device, place) = (view.device().clone(), view.buffer().place());
    // SAFETY: the caller's promise.
    let new = unsafe { View::foreign(view.address(), layout, view.dtype(), device, place, owner)? };
    Ok(new.with_readonly(view.is_readonly()))
}

/// Refuses a GPU array inside a list, tuple or dict, since the function would get it
/// uncopied and unordered. The search is breadth-first, and stops after a fixed number of items.
pub fn refuse_nested_gpu_array(arg: &Object, index: usize) -> Result<()> {
    const ITEMS_A_CONTAINER: usize = 256;
    const ITEMS: usize = 1024;
    const CONTAINERS: [unsafe fn(*mut PyObject) -> i32; 3] =
        [PyTuple_Check, PyList_Check, PyDict_Check];
    let is_container = |object: &Object| CONTAINERS.iter().any(|&check| object.passes(check));
    if !is_container(arg) {
        return Ok(());
    }
    let (mut pending, mut left) = (VecDeque::from([arg.clone()]), ITEMS);
    while let (Some(mut container), 1..) = (pending.pop_front(), left) {
        if container.passes(PyDict_Check) {
            container = container.call_method(name!(c"values"), &[])?;
        }
        for item in container.iter()?.take(left.min(ITEMS_A_CONTAINER)) {
            let item = item?;
            left -= 1;
            if is_container(&item) {
                pending.push_back(item);
            } else if !numpy::is_array(&item)?
                && let Ok(Some(array)) = import_other(&item, Lease::UntilReturn)
                && !array.view.is_host()
            {
                fail!(
                    Type,
                    "argument {index} is a {} that holds a GPU array, {}; pass each GPU array as \
                     an argument of its own",
                    arg.type_name(),
                    array.view
                );
            }
        }
    }
    Ok(())
}

/// Waits, without the GIL, for the writes that hostline has queued to a view of its host memory.
pub fn wait_for_writes(gil: Gil, view: &View) -> Result<()> {
    view.pending_writes().map_or(Ok(()), |writes| without_gil(gil, || writes.wait()))
}

/// Has later work on `consumer` wait for all that may still be writing a GPU's view: hostline's
/// queued work, and whatever is on the current stream, such as a graph's replay. For a view of host
/// memory, this thread waits for hostline's queued writes.
pub fn order_export(gil: Gil, view: &View, consumer: &Stream) -> Result<()> {
    if view.is_host() {
        return wait_for_writes(gil, view);
    }
    // A buffer from `queue_alloca` has nothing to export until that has run.
    view.buffer().resolve_committed()?;
    let current = crate::streams::current(gil, view.device())?;
    without_gil(gil, || {
        view.device().context().map_or(Ok(()), |gpu| gpu.open_pool_to_active_gpus())?;
        consumer.order_after_uses(view.resolved()?.buffer())?;
        consumer.order_after(&current)
    })
}

/// A stream's handle as DLPack and `__cuda_array_interface__` give it, where 0 is not allowed.
fn protocol_handle(gil: Gil, stream: &Stream) -> Result<Object> {
    gil.uint(stream.gpu().map_or(1, |stream| (stream.handle() as u64).max(1)))
}
