//! Buffers: ranges of bytes, which other processes can share.

use hostline_runtime as runtime;
use hostline_runtime::{Request, require};

use super::cause::{guard, make};
use super::device::Device;
use super::dtype::DType;
use super::view::{View, alignment_of, layout_of};
use crate::CxxError;
use crate::foreign::share;

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/view.rs.h");
        type Device = super::Device;
        type DType = super::DType;
        type View = super::View;
    }

    extern "Rust" {
        type Buffer;
        /// It is zeroed.
        fn allocate_buffer(
            nbytes: usize,
            device: &Device,
            pinned: bool,
            shareable: bool,
        ) -> Result<Box<Buffer>>;
        fn open_buffer(handle: &[u8]) -> Result<Box<Buffer>>;
        fn open_buffer_for(handle: &[u8], device: &Device) -> Result<Box<Buffer>>;
        /// All the memory that `view` keeps alive.
        fn buffer_of(view: &View) -> Box<Buffer>;
        fn export_handle(self: &Buffer) -> Result<Vec<u8>>;
        fn nbytes(self: &Buffer) -> usize;
        fn capacity(self: &Buffer) -> usize;
        fn device(self: &Buffer) -> Box<Device>;
        /// Strides are bytes; with none it is dense.
        fn view(
            self: &Buffer,
            shape: &[i64],
            dtype: DType,
            strides: &[i64],
            offset: usize,
        ) -> Result<Box<View>>;
    }
}

pub struct Buffer {
    pub memory: runtime::Buffer,
    /// Says whether the buffer was taken from a read-only view. If so, its own views are read-only
    /// too.
    readonly: bool,
}
share!(Opaque Buffer = "hostline::bridge::Buffer");

impl From<runtime::Buffer> for Buffer {
    fn from(memory: runtime::Buffer) -> Buffer {
        Buffer { memory, readonly: false }
    }
}

fn allocate_buffer(
    nbytes: usize,
    device: &Device,
    pinned: bool,
    shareable: bool,
) -> Result<Box<Buffer>, CxxError> {
    make("Buffer", || {
        let request = Request::new(&device.0, nbytes, pinned)?.zeroed(true).shareable(shareable);
        device.0.allocator().allocate(&request).map(Buffer::from)
    })
}

fn open_buffer(handle: &[u8]) -> Result<Box<Buffer>, CxxError> {
    make("Buffer.open", || runtime::Buffer::open(handle, None).map(Buffer::from))
}

fn open_buffer_for(handle: &[u8], device: &Device) -> Result<Box<Buffer>, CxxError> {
    make("Buffer.open", || runtime::Buffer::open(handle, Some(&device.0)).map(Buffer::from))
}

fn buffer_of(view: &View) -> Box<Buffer> {
    Box::new(Buffer { memory: view.0.buffer().clone(), readonly: view.0.is_readonly() })
}

impl Buffer {
    fn export_handle(&self) -> Result<Vec<u8>, CxxError> {
        guard("Buffer.export_handle", || self.memory.export(false))
    }

    fn nbytes(&self) -> usize {
        self.memory.nbytes()
    }

    fn capacity(&self) -> usize {
        self.memory.capacity()
    }

    fn device(&self) -> Box<Device> {
        Device::share(self.memory.device())
    }

    fn view(
        &self,
        shape: &[i64],
        dtype: DType,
        strides: &[i64],
        offset: usize,
    ) -> Result<Box<View>, CxxError> {
        make("Buffer.view", || {
            let dtype = dtype.resolve()?;
            let layout = layout_of(shape, strides, dtype)?;
            let view = runtime::View::new(self.memory.clone(), offset, layout, dtype)?;
            require!(
                offset.is_multiple_of(alignment_of(dtype)),
                Value,
                "the offset {offset} would misalign elements of {dtype}; an offset counts bytes. \
                 For packed data, describe the bytes as uint8 and use View::view"
            );
            Ok(View(view.with_readonly(self.readonly)))
        })
    }
}
