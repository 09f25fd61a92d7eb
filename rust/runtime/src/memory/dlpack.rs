//! Views as DLPack tensors, in both directions.

use std::{ptr, slice};

use anyhow::Result;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLTensor};
use dlpark::metadata::Dynamic;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use hostline_layout::{MAX_RANK, Shape, Strides};

use super::{Owner, Place, View};
use crate::{DType, Device, Kind, Layout, Tuple, fail, require};

/// Returns the device and the place that a DLPack device stands for.
pub fn locate(device: DLDevice) -> Result<(Device, Place)> {
    Ok(match (device.device_type, usize::try_from(device.device_id)) {
        (DLDeviceType::CPU, _) => (Device::cpu().clone(), Place::Host),
        (DLDeviceType::CUDAHOST, _) => (Device::cpu().clone(), Place::Pinned),
        (DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED, Ok(index)) => {
            (Device::gpu(index)?, Place::Device)
        }
        (other, _) => fail!(
            Buffer,
            "DLPack device ({}, {}) is not supported; move the array to the CPU or to a CUDA GPU",
            other.0,
            device.device_id
        ),
    })
}

/// Makes a layout from strides that are counted in elements, as DLPack counts them. With no
/// strides, the layout is dense.
pub fn element_layout(shape: &[usize], steps: Option<&[isize]>, dtype: DType) -> Result<Layout> {
    let Some(steps) = steps else { return Layout::dense(shape, dtype.size()) };
    // CuPy divides a negative stride by the element's size as if it were unsigned.
    let from_cupy = |step: usize| Some(step.checked_mul(dtype.size())? as isize);
    let bytes = |&step: &isize| {
        step.checked_mul(dtype.size() as isize)
            .or_else(|| from_cupy(step as usize).filter(|bytes| (-1 << 48..0).contains(bytes)))
    };
    match steps.iter().map(bytes).collect::<Option<Strides>>() {
        Some(strides) => Layout::new(shape, &strides, dtype.size()),
        None => {
            fail!(Value, "strides {} overflow 63 bits as bytes; use smaller ones", Tuple(steps))
        }
    }
}

impl View {
    /// Imports another library's tensor. `owner` is called only once the tensor's description has
    /// been accepted, so a refused tensor is not consumed.
    ///
    /// # Safety
    /// `tensor` follows DLPack, and its memory is valid while the owner lives.
    pub unsafe fn from_dlpack(tensor: &DLTensor, owner: impl FnOnce() -> Owner) -> Result<View> {
        let dtype = DType::from_dlpack(tensor.dtype.code.0, tensor.dtype.bits, tensor.dtype.lanes)?;
        let rank = tensor.ndim as usize;
        require!(
            rank <= MAX_RANK && (rank == 0 || !tensor.shape.is_null()),
            Value,
            "a DLPack tensor of rank {} is not valid; it needs a shape of 0 to {MAX_RANK} axes",
            tensor.ndim
        );
        // SAFETY: the shape and the strides, where they are not null, have one entry an axis.
        let read = |values: *mut i64| unsafe {
            (!values.is_null()).then(|| slice::from_raw_parts(values.cast::<isize>(), rank))
        };
        let extents = read(tensor.shape).unwrap_or_default();
        let Ok(shape) = extents.iter().map(|&n| usize::try_from(n)).collect::<Result<Shape, _>>()
        else {
            fail!(Value, "the shape {} is not valid; no extent may be negative", Tuple(extents));
        };
        let layout = element_layout(&shape, read(tensor.strides), dtype)?;
        let (device, place) = locate(tensor.device)?;
        let first = match tensor.data as usize {
            0 => 0,
            data => data.wrapping_add(tensor.byte_offset as usize),
        };
        // SAFETY: the caller vouches for the memory.
        unsafe { View::foreign(first, layout, dtype, device, place, owner()) }
    }

    /// The view's DLPack device. Pinned memory is given as the CPU's, since not every consumer
    /// knows DLPack's name for it.
    pub fn dlpack_device(&self) -> DLDevice {
        let device_type = if self.is_host() { DLDeviceType::CPU } else { DLDeviceType::CUDA };
        DLDevice { device_type, device_id: self.device().index() as i32 }
    }

    /// Exports the view as a tensor that keeps the memory alive. Its deleter may run on any thread,
    /// at any time. `copied` tells the consumer that nothing else refers to the memory.
    pub fn to_dlpack<M: ManagedTensorBase>(&self, copied: bool) -> Result<Managed<M>> {
        let (code, bits, lanes) = self.dtype().to_dlpack().ok_or_else(|| {
            Kind::Buffer.error(format_args!("DLPack has no type for {self}; view it as uint8"))
        })?;
        let (layout, size) = (self.layout(), self.dtype().size() as isize);
        let mut axes = layout.shape().iter().zip(layout.strides());
        require!(
            layout.is_empty() || axes.all(|(&extent, stride)| extent == 1 || stride % size == 0),
            Buffer,
            "DLPack counts strides in elements, but {self} has strides {}; export a copy made by \
             hl.contiguous",
            Tuple(layout.strides())
        );
        let steps: Strides = layout.strides().iter().map(|stride| stride / size).collect();
        let lent = self.lend()?;
        let mut tensor = Dynamic::new(layout.shape(), &steps[..])
            .initialize_as::<M>(Box::new(lent.buffer().clone()))?;
        tensor
            .set_data(if layout.is_empty() { ptr::null_mut() } else { lent.address() as *mut _ })
            .set_device(self.dlpack_device())
            .set_dtype(DLDataType { code: DLDataTypeCode(code), bits, lanes });
        let mut flags = DlpackFlags::empty();
        flags.set(DlpackFlags::READ_ONLY, self.is_readonly());
        flags.set(DlpackFlags::IS_COPIED, copied);
        // SAFETY: the tensor describes this view, whose buffer is its context.
        unsafe {
            tensor.set_flags_unchecked(flags);
            Ok(tensor.finish())
        }
    }
}
