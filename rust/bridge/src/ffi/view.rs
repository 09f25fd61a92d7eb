//! Views: arrays in hostline's memory or in the caller's.

use anyhow::Result;
use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use dlpark::{DlpackFlags, ManagedTensorBase};
use hostline_layout::{Part, Shape, Strides};
use hostline_runtime as runtime;
use hostline_runtime::{DeviceKind, Layout, Place, Tuple, fail, gpu, require};

use super::cause::{guard, guard_brief, make};
use super::device::Device;
use super::dtype::DType;
use crate::CxxError;
use crate::foreign::{Owned, share};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/device.rs.h");
        include!("hostline/bridge/dtype.rs.h");
        include!("hostline/detail/foreign.hpp");
        type Device = super::Device;
        type DType = super::DType;
        type Owned = super::Owned;
    }

    extern "Rust" {
        type View;
        fn allocate_view(
            shape: &[i64],
            dtype: DType,
            device: &Device,
            pinned: bool,
            zeroed: bool,
        ) -> Result<Box<View>>;
        /// The elements are valid while `owner` lives. Strides are bytes; with none it is dense.
        unsafe fn wrap_memory(
            address: usize,
            shape: &[i64],
            strides: &[i64],
            dtype: DType,
            device: &Device,
            owner: Owned,
        ) -> Result<Box<View>>;
        /// `tensor` is the address of a `DLTensor`, whose memory is valid while `owner` lives.
        unsafe fn import_tensor(tensor: usize, owner: Owned) -> Result<Box<View>>;
        /// The same for a `DLManagedTensorVersioned`, whose deleter is left to `owner`.
        unsafe fn import_versioned_tensor(tensor: usize, owner: Owned) -> Result<Box<View>>;
        /// The address of a new `DLManagedTensorVersioned`, or else `DLManagedTensor`.
        fn export_tensor(self: &View, versioned: bool) -> Result<usize>;

        fn shape(self: &View) -> &[usize];
        fn strides(self: &View) -> &[isize];
        fn dtype(self: &View) -> DType;
        fn device(self: &View) -> Box<Device>;
        fn nbytes(self: &View) -> usize;
        fn is_readonly(self: &View) -> bool;
        fn is_dense(self: &View) -> bool;
        fn is_host(self: &View) -> bool;
        fn describe(self: &View) -> String;
        /// Throws unless the elements may be treated as a `dtype`.
        fn prepare_to_read(self: &View, dtype: DType) -> Result<()>;
        /// Of the first element, which the caller will treat as a `dtype`.
        fn address(self: &View, dtype: DType, for_writing: bool) -> Result<usize>;
        /// As `address`, but the view must be a plain array in host memory.
        fn map(self: &View, dtype: DType, alignment: usize, for_writing: bool) -> Result<usize>;

        fn as_readonly(self: &View) -> Box<View>;
        /// With no axes, it reverses them.
        fn transposed(self: &View, axes: &[i64]) -> Result<Box<View>>;
        fn reshaped(self: &View, shape: &[i64]) -> Result<Box<View>>;
        fn reinterpreted(self: &View, dtype: DType) -> Result<Box<View>>;
        fn slice(self: &View, axis: i64, start: i64, stop: i64, step: i64) -> Result<Box<View>>;
        fn select(self: &View, axis: i64, index: i64) -> Result<Box<View>>;
    }
}

pub struct View(pub runtime::View);
share!(Opaque View = "hostline::bridge::View");

fn shape_of(extents: &[i64]) -> Result<Shape> {
    let Ok(shape) = extents.iter().map(|&extent| usize::try_from(extent)).collect() else {
        fail!(Value, "the shape {} is not valid; no extent may be negative", Tuple(extents));
    };
    Ok(shape)
}

fn signed(values: &[i64]) -> Strides {
    values.iter().map(|&value| value as isize).collect()
}

/// Returns the alignment, in bytes, that elements of `dtype` need.
pub fn alignment_of(dtype: runtime::DType) -> usize {
    match dtype {
        _ if dtype.is_opaque() => 1,
        _ if dtype.is_complex() => dtype.size() / 2,
        _ => dtype.size(),
    }
}

/// Builds the layout that a C++ program describes, with strides in bytes. torch and DLPack count
/// strides in elements, and such strides would give garbage here. So strides that misalign or
/// overlap the elements are refused.
pub fn layout_of(shape: &[i64], strides: &[i64], dtype: runtime::DType) -> Result<Layout> {
    let size = dtype.size();
    if strides.is_empty() {
        return Layout::dense(&shape_of(shape)?, size);
    }
    let layout = Layout::new(&shape_of(shape)?, &signed(strides), size)?;
    let is_whole =
        |step: usize| step == 0 || step >= size && step.is_multiple_of(alignment_of(dtype));
    let mut axes = layout.shape().iter().zip(layout.strides());
    require!(
        layout.is_empty()
            || axes.all(|(&extent, step)| extent == 1 || is_whole(step.unsigned_abs())),
        Value,
        "the strides {} do not step by whole elements of {dtype}; strides count bytes, so multiply \
         strides in elements by {size}. For packed records, describe the bytes as uint8 and use \
         View::view",
        Tuple(strides)
    );
    Ok(layout)
}

fn allocate_view(
    shape: &[i64],
    dtype: DType,
    device: &Device,
    pinned: bool,
    zeroed: bool,
) -> Result<Box<View>, CxxError> {
    make(if zeroed { "zeros" } else { "empty" }, || {
        let (shape, dtype) = (shape_of(shape)?, dtype.resolve()?);
        runtime::View::allocate(&device.0, &shape, dtype, pinned, zeroed).map(View)
    })
}

unsafe fn wrap_memory(
    address: usize,
    shape: &[i64],
    strides: &[i64],
    dtype: DType,
    device: &Device,
    owner: Owned,
) -> Result<Box<View>, CxxError> {
    make("View.wrap", || {
        let dtype = dtype.resolve()?;
        let layout = layout_of(shape, strides, dtype)?;
        let (device, place) = match device.0.kind() {
            DeviceKind::Cpu => (&device.0, Place::Host),
            _ if layout.is_empty() => (&device.0, Place::Device),
            _ => match gpu::gpu_of_address(address)? {
                None => (runtime::Device::cpu(), Place::Pinned),
                Some(index) if index == device.0.index() => (&device.0, Place::Device),
                Some(index) => fail!(
                    Value,
                    "the address {address:#x} is on cuda:{index}, not on {}; pass that device",
                    device.0
                ),
            },
        };
        let (device, owner) = (device.clone(), Box::new(owner));
        // SAFETY: the caller vouches for the memory.
        unsafe { runtime::View::foreign(address, layout, dtype, device, place, owner) }.map(View)
    })
}

unsafe fn import_tensor(tensor: usize, owner: Owned) -> Result<Box<View>, CxxError> {
    // SAFETY: the caller vouches for the tensor and its memory.
    make("View.from_dlpack", || unsafe {
        runtime::View::from_dlpack(tensor_at::<DLTensor>(tensor)?, || Box::new(owner)).map(View)
    })
}

unsafe fn import_versioned_tensor(tensor: usize, owner: Owned) -> Result<Box<View>, CxxError> {
    // SAFETY: the caller vouches for the tensor and its memory. The version is checked before the
    // other fields are read.
    make("View.from_dlpack", || unsafe {
        let major = *tensor_at::<u32>(tensor)?;
        require!(major == 1, Buffer, "the tensor is of DLPack {major}; pass one of version 1");
        let managed = tensor_at::<DLManagedTensorVersioned>(tensor)?;
        let readonly = managed.flags().contains(DlpackFlags::READ_ONLY);
        let view = runtime::View::from_dlpack(&managed.dl_tensor, || Box::new(owner))?;
        Ok(View(view.with_readonly(readonly)))
    })
}

/// # Safety
/// `address` is 0 or that of a `T`.
unsafe fn tensor_at<'a, T>(address: usize) -> Result<&'a T> {
    require!(address != 0, Value, "the tensor is null; pass one that its producer has filled");
    // SAFETY: the address is not 0, so the caller vouches that it points to a `T`.
    Ok(unsafe { &*(address as *const T) })
}

impl View {
    fn export_tensor(&self, versioned: bool) -> Result<usize, CxxError> {
        let view = &self.0;
        guard("View.to_dlpack", || {
            self.wait_for_writes()?;
            view.device().context().map_or(Ok(()), |gpu| gpu.open_pool_to_active_gpus())?;
            if versioned {
                return Ok(view.to_dlpack::<DLManagedTensorVersioned>(false)?.into_raw() as usize);
            }
            require!(
                !view.is_readonly(),
                Buffer,
                "{view} is read-only, and a DLManagedTensor has no flag for that; ask for a \
                 DLManagedTensorVersioned"
            );
            Ok(view.to_dlpack::<DLManagedTensor>(false)?.into_raw() as usize)
        })
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn strides(&self) -> &[isize] {
        self.0.layout().strides()
    }

    fn dtype(&self) -> DType {
        self.0.dtype().into()
    }

    fn device(&self) -> Box<Device> {
        Device::share(self.0.device())
    }

    fn nbytes(&self) -> usize {
        self.0.nbytes()
    }

    fn is_readonly(&self) -> bool {
        self.0.is_readonly()
    }

    fn is_dense(&self) -> bool {
        self.0.layout().is_dense()
    }

    fn is_host(&self) -> bool {
        self.0.is_host()
    }

    fn describe(&self) -> String {
        self.0.to_string()
    }

    fn prepare_to_read(&self, dtype: DType) -> Result<(), CxxError> {
        guard("View.to_vector", || {
            dtype.check_matches(&self.0).and_then(|()| self.wait_for_writes())
        })
    }

    fn wait_for_writes(&self) -> Result<()> {
        self.0.pending_writes().map_or(Ok(()), |writes| writes.wait())
    }

    fn lend(&self, dtype: DType, for_writing: bool) -> Result<usize> {
        let view = &self.0;
        dtype.check_matches(view)?;
        require!(
            !(for_writing && view.is_readonly()),
            Value,
            "{view} is read-only; ask for const elements"
        );
        self.wait_for_writes()?;
        Ok(view.lend()?.address())
    }

    fn address(&self, dtype: DType, for_writing: bool) -> Result<usize, CxxError> {
        guard("View.data", || self.lend(dtype, for_writing))
    }

    fn map(&self, dtype: DType, alignment: usize, for_writing: bool) -> Result<usize, CxxError> {
        let view = &self.0;
        guard("View.span", || {
            require!(
                view.is_host(),
                Buffer,
                "{view} is in a GPU's memory, which the host cannot read; copy it to the host"
            );
            let address = self.lend(dtype, for_writing)?;
            require!(
                view.layout().is_empty() || self.is_dense() && address.is_multiple_of(alignment),
                Buffer,
                "{view} with strides {} at {address:#x} is not dense and aligned; copy it with \
                 contiguous",
                Tuple(self.strides())
            );
            Ok(address)
        })
    }

    fn as_readonly(&self) -> Box<View> {
        Box::new(View(self.0.clone().with_readonly(true)))
    }

    fn transposed(&self, axes: &[i64]) -> Result<Box<View>, CxxError> {
        let axes = (!axes.is_empty()).then(|| signed(axes));
        guard_brief("transpose", || self.0.transposed(axes.as_deref()).map(View)).map(Box::new)
    }

    fn reshaped(&self, shape: &[i64]) -> Result<Box<View>, CxxError> {
        self.part("View.reshaped", |layout| Ok((0, layout.reshaped(&signed(shape))?)))
    }

    fn reinterpreted(&self, dtype: DType) -> Result<Box<View>, CxxError> {
        guard_brief("View.view", || self.0.reinterpreted(dtype.resolve()?).map(View)).map(Box::new)
    }

    fn slice(&self, axis: i64, start: i64, stop: i64, step: i64) -> Result<Box<View>, CxxError> {
        let range = start as isize..stop as isize;
        self.part("View.slice", |layout| layout.slice(axis as isize, range, step as isize))
    }

    fn select(&self, axis: i64, index: i64) -> Result<Box<View>, CxxError> {
        self.part("View.select", |layout| layout.select(axis as isize, index as isize))
    }

    fn part(
        &self,
        operation: &'static str,
        of: impl FnOnce(&Layout) -> Result<Part>,
    ) -> Result<Box<View>, CxxError> {
        guard_brief(operation, || {
            let (shift, layout) = of(self.0.layout())?;
            self.0.with_layout(shift, layout).map(View).map(Box::new)
        })
    }
}
