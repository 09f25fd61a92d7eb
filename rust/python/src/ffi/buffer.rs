//! `Buffer`.

use anyhow::Result;
use hostline_runtime::{
    Buffer, BufferUsage, DType, Layout, Op, Request, Transfer, View, dlpack, require,
};

use super::submit::submit_to_stream;
use super::{allocator, sharing, view};
use crate::array::objects::{self, ClaimedView, PyBuffer, unwrap_buffer, wrap_view};
use crate::array::{self, Array, buffer_protocol, dtype, target};
use crate::interpreter::convert;
use crate::streams::frameworks::Origin;
use crate::streams::objects::wrap_device;
use crate::streams::{self};
use crate::{Gil, Object, Raised, collected, guard, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;

        #[cxx_name = "wrap"]
        fn wrap_buffer(buffer: Box<PyBuffer>) -> Result<Object>;
        #[cxx_name = "unwrap"]
        fn unwrap_buffer(object: &Object) -> *const PyBuffer;
    }

    extern "Rust" {
        type PyBuffer;
        #[cxx_name = "traverse"]
        unsafe fn traverse_buffer(value: &PyBuffer, visit: usize, argument: usize) -> i32;
        /// The value of `instance`, which is being constructed.
        fn new_buffer(
            instance: &Object,
            nbytes: &Object,
            device: &Object,
            pinned: bool,
            shareable: bool,
        ) -> Result<Box<PyBuffer>>;
        fn buffer_nbytes(buffer: &PyBuffer) -> usize;
        fn buffer_capacity(buffer: &PyBuffer) -> usize;
        fn buffer_memory_type(buffer: &PyBuffer) -> Result<Object>;
        fn buffer_usage(buffer: &PyBuffer) -> Result<Object>;
        fn buffer_address(buffer: &PyBuffer) -> Result<usize>;
        fn buffer_device(buffer: &PyBuffer) -> Result<Object>;
        fn buffer_repr(buffer: &PyBuffer) -> String;
        fn buffer_map(buffer: &PyBuffer) -> Result<Object>;
        fn buffer_fill_zero(
            buffer: &PyBuffer,
            offset: &Object,
            length: &Object,
            stream: &Object,
        ) -> Result<()>;
        fn buffer_view(
            buffer: &Object,
            shape: &Object,
            dtype: &Object,
            strides: &Object,
            offset: &Object,
        ) -> Result<Object>;
        fn buffer_to_dlpack(
            buffer: &PyBuffer,
            dtype: &Object,
            shape: &Object,
            strides: &Object,
        ) -> Result<Object>;
    }
}

collected!(traverse_buffer, PyBuffer => .0);

/// Returns the buffer's Python object, and makes it if none is alive. A buffer has at most one
/// writable object and one read-only object.
pub fn wrap(gil: Gil, buffer: &Buffer, readonly: bool) -> Result<Object> {
    let make = || Ok(bridge::wrap_buffer(PyBuffer::new(gil, buffer.clone(), readonly)?)?);
    convert::interned(gil, buffer.id() + usize::from(readonly), make)
}

/// Returns a Python object for a new buffer. Entering the object in the table that [`wrap`]
/// searches costs more than the allocation. So, unless the buffer is shareable, [`intern`] does
/// that only when the first view is made.
pub fn wrap_new(gil: Gil, buffer: Buffer) -> Result<Object> {
    match buffer.usage().contains(BufferUsage::SHARING) {
        true => wrap(gil, &buffer, false),
        false => Ok(bridge::wrap_buffer(PyBuffer::new(gil, buffer, false)?)?),
    }
}

/// Enters a writable `Buffer` in the table that [`wrap`] searches, so that `view.buffer` returns
/// this same object. Any other object is ignored.
pub fn intern(object: &Object) -> Result<()> {
    let Some(bytes) = unwrap_buffer(object).filter(|bytes| !bytes.is_readonly()) else {
        return Ok(());
    };
    convert::interned(object.gil(), bytes.buffer().id(), || Ok(object.clone())).map(drop)
}

pub(super) fn bind_class() {
    // SAFETY: the shim's `unwrap` returns null or a pointer into its argument.
    unsafe { objects::BUFFER.bind(bridge::wrap_buffer, bridge::unwrap_buffer) }
}

impl PyBuffer {
    fn new(gil: Gil, buffer: Buffer, readonly: bool) -> Result<Box<PyBuffer>> {
        if buffer.usage().contains(BufferUsage::SHARING) {
            sharing::prepare_to_share(gil, "Buffer")?;
        }
        let layout = Layout::dense(&[buffer.nbytes()], 1)?;
        let bytes = View::new(buffer, 0, layout, DType::UINT8)?.with_readonly(readonly);
        Ok(Box::new(PyBuffer(ClaimedView::new(gil, bytes))))
    }
}

fn view_of(bytes: &View, offset: usize, layout: Layout, dtype: DType) -> Result<View> {
    Ok(View::new(bytes.buffer().clone(), offset, layout, dtype)?.with_readonly(bytes.is_readonly()))
}

fn new_buffer(
    instance: &Object,
    nbytes: &Object,
    device: &Object,
    pinned: bool,
    shareable: bool,
) -> Result<Box<PyBuffer>, Raised> {
    guard("Buffer", |gil| {
        let (nbytes, device) = (nbytes.to_int("nbytes")?, streams::device_of(device)?);
        let request = Request::new(&device, nbytes, pinned)?.zeroed(true).shareable(shareable);
        let buffer = allocator::allocate(gil, &device, &request)?;
        let (id, value) = (buffer.id(), PyBuffer::new(gil, buffer, false)?);
        if shareable {
            convert::interned(gil, id, || Ok(instance.clone()))?;
        }
        Ok(value)
    })
}

fn buffer_capacity(buffer: &PyBuffer) -> usize {
    buffer.0.buffer().capacity()
}

fn buffer_memory_type(buffer: &PyBuffer) -> Result<Object, Raised> {
    let bits = buffer.0.buffer().memory_type().bits().into();
    guard("Buffer.memory_type", |gil| allocator::memory_type_class(gil)?.call(&[&gil.uint(bits)?]))
}

fn buffer_usage(buffer: &PyBuffer) -> Result<Object, Raised> {
    let bits = buffer.0.buffer().usage().bits().into();
    guard("Buffer.usage", |gil| allocator::usage_class(gil)?.call(&[&gil.uint(bits)?]))
}

fn buffer_nbytes(buffer: &PyBuffer) -> usize {
    buffer.0.nbytes()
}

fn buffer_address(buffer: &PyBuffer) -> Result<usize, Raised> {
    guard("Buffer.address", |_| Ok(buffer.0.lend_address()?.address()))
}

fn buffer_device(buffer: &PyBuffer) -> Result<Object, Raised> {
    guard("Buffer.device", |gil| wrap_device(gil, buffer.0.device()))
}

fn buffer_repr(buffer: &PyBuffer) -> String {
    let (nbytes, device) = (buffer.0.nbytes(), buffer.0.device());
    format!("<hostline.Buffer of {nbytes} bytes on {device}{}>", view::remarks(&buffer.0))
}

fn buffer_map(buffer: &PyBuffer) -> Result<Object, Raised> {
    guard("Buffer.map", |gil| buffer_protocol::map(gil, &buffer.0))
}

fn buffer_fill_zero(
    buffer: &PyBuffer,
    offset: &Object,
    length: &Object,
    stream: &Object,
) -> Result<(), Raised> {
    guard("Buffer.fill_zero", |gil| {
        let offset = offset.to_int("offset")?;
        let rest = buffer.0.nbytes().saturating_sub(offset);
        let length = length.optional().map_or(Ok(rest), |length| length.to_int("length"))?;
        let range = view_of(&buffer.0, offset, Layout::dense(&[length], 1)?, DType::UINT8)?;
        range.check_destination("fill_zero")?;
        let mut chosen =
            target::resolve(stream, &[Array::new(range.clone(), Origin::Other).placement()])?;
        // The caller reads host bytes through a mapping, which does not wait for queued work. So a
        // fill that names no stream must be done on return, unless it is being captured.
        let is_mapped_next = range.is_host()
            && stream.is_none()
            && !without_gil(gil, || chosen.stream.is_capturing())?;
        chosen.done_on_return |= is_mapped_next;
        // Inside a host function, this fill writes at once, as a mapping does. So a buffer from
        // `queue_alloca` must already have its memory.
        if chosen.done_on_return && hostline_runtime::calls::current_run().is_some() {
            range.buffer().resolve_committed()?;
        }
        submit_to_stream(gil, Op::Transfer(Transfer::fill(range, &[0])?), &chosen).map(drop)
    })
}

fn buffer_view(
    buffer: &Object,
    shape: &Object,
    dtype: &Object,
    strides: &Object,
    offset: &Object,
) -> Result<Object, Raised> {
    guard("Buffer.view", |gil| {
        let (shape, dtype) = (convert::integers(shape, "shape")?, dtype::parse(dtype)?);
        let layout = match convert::optional_integers(strides, "strides")? {
            Some(strides) => Layout::new(&shape, &strides, dtype.size())?,
            None => Layout::dense(&shape, dtype.size())?,
        };
        let bytes = unwrap_buffer(buffer).ok_or_else(|| buffer.wrong_type("self", "a Buffer"))?;
        intern(buffer)?;
        wrap_view(gil, view_of(bytes, offset.to_int("offset")?, layout, dtype)?)
    })
}

fn buffer_to_dlpack(
    buffer: &PyBuffer,
    dtype: &Object,
    shape: &Object,
    strides: &Object,
) -> Result<Object, Raised> {
    guard("Buffer.to_dlpack", |gil| {
        let (dtype, nbytes) = (dtype::parse(dtype)?, buffer.0.nbytes());
        let mut shape = convert::integers(shape, "shape")?;
        if shape.is_empty() {
            require!(
                nbytes % dtype.size() == 0,
                Value,
                "{nbytes} bytes are not a whole number of {dtype} elements; give a shape"
            );
            shape.push(nbytes / dtype.size());
        }
        let steps =
            convert::optional_integers(strides, "strides")?.filter(|steps| !steps.is_empty());
        let view =
            view_of(&buffer.0, 0, dlpack::element_layout(&shape, steps.as_deref(), dtype)?, dtype)?;
        array::order_export(gil, &view, &streams::current(gil, view.device())?)?;
        // Every consumer takes a legacy capsule, but only a versioned one can be read-only.
        array::dlpack::capsule(gil, &view, view.is_readonly(), false)
    })
}
