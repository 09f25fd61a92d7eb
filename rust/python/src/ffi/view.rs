//! `BufferView`, and the functions that make one.

use anyhow::Result;
use hostline_runtime::{BufferUsage, Device, Layout, Place, Request, Tuple, View, fail, require};

use crate::array::objects::{self, PyView, wrap_view};
use crate::array::{self, buffer_protocol, cuda_interface, dlpack, dtype, index, numpy};
use crate::interpreter::convert;
use crate::streams::objects::wrap_device;
use crate::streams::{self};
use crate::{Gil, Object, Raised, collected, guard, name};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;

        #[cxx_name = "wrap"]
        fn wrap_view(view: Box<PyView>) -> Result<Object>;
        #[cxx_name = "unwrap"]
        fn unwrap_view(object: &Object) -> *const PyView;
    }

    extern "Rust" {
        type PyView;
        #[cxx_name = "traverse"]
        unsafe fn traverse_view(value: &PyView, visit: usize, argument: usize) -> i32;
        fn empty(shape: &Object, dtype: &Object, device: &Object, pinned: bool) -> Result<Object>;
        fn zeros(shape: &Object, dtype: &Object, device: &Object, pinned: bool) -> Result<Object>;
        fn asview(array: &Object) -> Result<Object>;

        fn view_shape(view: &PyView) -> Result<Object>;
        fn view_ndim(view: &PyView) -> usize;
        fn view_size(view: &PyView) -> usize;
        fn view_strides(view: &PyView) -> Result<Object>;
        fn view_dtype(view: &PyView) -> Result<Object>;
        fn view_device(view: &PyView) -> Result<Object>;
        fn view_buffer(view: &PyView) -> Result<Object>;
        fn view_address(view: &PyView) -> Result<usize>;
        fn view_nbytes(view: &PyView) -> usize;
        fn view_readonly(view: &PyView) -> bool;
        fn view_repr(view: &PyView) -> String;
        fn view_len(view: &PyView) -> Result<usize>;
        fn view_select(view: &PyView, key: &Object) -> Result<Object>;
        fn view_transpose(view: &PyView, axes: &Object) -> Result<Object>;
        fn view_reshape(view: &PyView, shape: &Object, extents: &Object) -> Result<Object>;
        fn view_reinterpret(view: &PyView, dtype: &Object) -> Result<Object>;
        fn view_map(view: &PyView) -> Result<Object>;
        fn view_numpy(view: &PyView) -> Result<Object>;
        fn view_array(view: &PyView, dtype: &Object, copy: &Object) -> Result<Object>;
        fn view_dlpack(
            view: &PyView,
            stream: &Object,
            max_version: &Object,
            dl_device: &Object,
            copy: &Object,
        ) -> Result<Object>;
        fn view_dlpack_device(view: &PyView) -> Result<Object>;
        fn view_cuda_interface(view: &PyView) -> Result<Object>;

        /// The addresses of `bf_getbuffer` and `bf_releasebuffer`.
        fn buffer_slots() -> [usize; 2];
    }
}

collected!(traverse_view, PyView => .0);

pub(super) fn bind_class() {
    // SAFETY: the shim's `unwrap` returns null or a pointer into its argument.
    unsafe { objects::VIEW.bind(bridge::wrap_view, bridge::unwrap_view) }
}

/// Does what [`View::allocate`] does, but releases the GIL if the allocation can be slow.
pub fn allocate(
    gil: Gil,
    device: &Device,
    shape: &[usize],
    dtype: hostline_runtime::DType,
    pinned: bool,
    zeroed: bool,
) -> Result<View> {
    let layout = Layout::dense(shape, dtype.size())?;
    let request = Request::new(device, layout.nbytes(), pinned)?.zeroed(zeroed);
    View::new(super::allocator::allocate(gil, device, &request)?, 0, layout, dtype)
}

fn create(
    shape: &Object,
    dtype: &Object,
    device: &Object,
    pinned: bool,
    zeroed: bool,
) -> Result<Object> {
    let gil = shape.gil();
    let (shape, dtype) = (convert::integers(shape, "shape")?, dtype::parse(dtype)?);
    wrap_view(gil, allocate(gil, &streams::device_of(device)?, &shape, dtype, pinned, zeroed)?)
}

fn empty(shape: &Object, dtype: &Object, device: &Object, pinned: bool) -> Result<Object, Raised> {
    guard("empty", |_| create(shape, dtype, device, pinned, false))
}

fn zeros(shape: &Object, dtype: &Object, device: &Object, pinned: bool) -> Result<Object, Raised> {
    guard("zeros", |_| create(shape, dtype, device, pinned, true))
}

fn asview(object: &Object) -> Result<Object, Raised> {
    guard("asview", |gil| {
        if objects::VIEW.unwrap(object).is_some() {
            return Ok(object.clone());
        }
        super::buffer::intern(object)?;
        let array = array::require(object, "array")?;
        if !array.view.is_host() {
            array.placement().make_ready(gil, &streams::current(gil, array.view.device())?)?;
        }
        wrap_view(gil, array.view)
    })
}

fn view_shape(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.shape", |gil| convert::tuple_of(gil, view.0.shape()))
}

fn view_ndim(view: &PyView) -> usize {
    view.0.layout().rank()
}

fn view_size(view: &PyView) -> usize {
    view.0.layout().count()
}

fn view_strides(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.strides", |gil| convert::tuple_of(gil, view.0.layout().strides()))
}

fn view_dtype(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.dtype", |gil| dtype::to_public(gil, view.0.dtype()))
}

fn view_device(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.device", |gil| wrap_device(gil, view.0.device()))
}

fn view_buffer(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.buffer", |gil| {
        super::buffer::wrap(gil, view.0.buffer(), view.0.is_readonly())
    })
}

fn view_address(view: &PyView) -> Result<usize, Raised> {
    guard("BufferView.address", |_| Ok(view.0.lend_address()?.address()))
}

fn view_nbytes(view: &PyView) -> usize {
    view.0.nbytes()
}

fn view_readonly(view: &PyView) -> bool {
    view.0.is_readonly()
}

fn view_repr(view: &PyView) -> String {
    let layout = view.0.layout();
    let strides = match layout.is_dense() {
        true => String::new(),
        false => format!(", strides {}", Tuple(layout.strides())),
    };
    format!("<hostline.BufferView {}{strides}{}>", *view.0, remarks(&view.0))
}

/// Returns the end of a `repr`, which says whether the memory is pinned, shareable or read-only.
pub(super) fn remarks(view: &View) -> String {
    let pinned = if view.buffer().place() == Place::Pinned { ", pinned" } else { "" };
    let shares = view.buffer().usage().contains(BufferUsage::SHARING);
    let shareable = if shares { ", shareable" } else { "" };
    format!("{pinned}{shareable}{}", if view.is_readonly() { ", read-only" } else { "" })
}

fn view_len(view: &PyView) -> Result<usize, Raised> {
    guard("len", |_| match view.0.shape().first() {
        Some(&extent) => Ok(extent),
        None => fail!(Type, "{} has no axes, and so no length; use its shape or size", *view.0),
    })
}

fn view_select(view: &PyView, key: &Object) -> Result<Object, Raised> {
    guard("BufferView[]", |gil| wrap_view(gil, index::select(&view.0, key)?))
}

fn view_transpose(view: &PyView, axes: &Object) -> Result<Object, Raised> {
    guard("BufferView.transpose", |gil| {
        wrap_view(gil, view.0.transposed(convert::optional_integers(axes, "axes")?.as_deref())?)
    })
}

fn view_reshape(view: &PyView, shape: &Object, extents: &Object) -> Result<Object, Raised> {
    guard("BufferView.reshape", |gil| {
        let mut shape = convert::integers::<isize>(shape, "shape")?;
        shape.extend(convert::integers::<isize>(extents, "shape")?);
        wrap_view(gil, view.0.with_layout(0, view.0.layout().reshaped(&shape)?)?)
    })
}

fn view_reinterpret(view: &PyView, dtype: &Object) -> Result<Object, Raised> {
    guard("BufferView.view", |gil| wrap_view(gil, view.0.reinterpreted(dtype::parse(dtype)?)?))
}

fn view_map(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.map", |gil| buffer_protocol::map(gil, &view.0))
}

fn map_as_numpy(gil: Gil, view: &View) -> Result<Object> {
    let lent = view.lend()?;
    array::wait_for_writes(gil, view)?;
    numpy::from_view(gil, &lent, true)
}

fn view_numpy(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.numpy", |gil| match view.0.is_host() {
        true => map_as_numpy(gil, &view.0),
        false => {
            numpy::from_view(gil, &dlpack::duplicate(gil, &view.0, Device::cpu(), None)?, true)
        }
    })
}

fn view_array(view: &PyView, dtype: &Object, copy: &Object) -> Result<Object, Raised> {
    guard("BufferView.__array__", |gil| {
        require!(
            view.0.is_host(),
            Type,
            "{} is in a GPU's memory, which NumPy cannot read; copy it to the host with numpy()",
            *view.0
        );
        let array = map_as_numpy(gil, &view.0)?;
        // Unless a copy is asked for, NumPy itself converts the result to `dtype`. With
        // `copy=False` it raises if that needs a copy.
        if !copy.is_true()? {
            return Ok(array);
        }
        let dtype = dtype.optional().cloned().map_or_else(|| array.getattr(name!(c"dtype")), Ok)?;
        array.call_method(name!(c"astype"), &[&dtype])
    })
}

fn view_dlpack(
    view: &PyView,
    stream: &Object,
    max_version: &Object,
    dl_device: &Object,
    copy: &Object,
) -> Result<Object, Raised> {
    guard("BufferView.__dlpack__", |_| {
        dlpack::export(&view.0, stream, max_version, dl_device, copy)
    })
}

fn view_dlpack_device(view: &PyView) -> Result<Object, Raised> {
    let device = view.0.dlpack_device();
    let pair = [device.device_type.0 as i32, device.device_id];
    guard("BufferView.__dlpack_device__", |gil| convert::tuple_of(gil, &pair))
}

fn view_cuda_interface(view: &PyView) -> Result<Object, Raised> {
    guard("BufferView.__cuda_array_interface__", |gil| cuda_interface::export(gil, &view.0))
}

fn buffer_slots() -> [usize; 2] {
    [buffer_protocol::get as *const () as usize, buffer_protocol::release as *const () as usize]
}
