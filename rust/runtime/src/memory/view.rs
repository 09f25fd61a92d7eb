//! An array: a type and a layout over a buffer.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context as _, Result};

use super::{Backed, Buffer, BufferUsage, Owner, Place, flag_names};
use crate::{DType, Device, Layout, Tuple, require};

/// An array. Every element lies inside the buffer, which the view keeps alive.
#[derive(Clone)]
pub struct View {
    buffer: Buffer,
    offset: usize,
    layout: Layout,
    dtype: DType,
    readonly: bool,
    /// Whether a call's function was given this view. Its readers then wait for no queued write,
    /// on any thread, since that write may be the call's own.
    pub(super) is_of_run: bool,
}

impl View {
    /// A writable view whose first element is `offset` bytes into `buffer`.
    pub fn new(buffer: Buffer, offset: usize, layout: Layout, dtype: DType) -> Result<View> {
        assert_eq!(layout.itemsize(), dtype.size());
        let span = layout.span();
        let (start, end) = (offset as i128 + span.start as i128, offset as i128 + span.end as i128);
        require!(
            start >= 0 && end <= buffer.nbytes() as i128,
            Value,
            "a {dtype} view of shape {} with strides {} at offset {offset} reaches bytes {start} \
             to {end} of a buffer of {}; keep it inside the buffer",
            Tuple(layout.shape()),
            Tuple(layout.strides()),
            buffer.nbytes()
        );
        Ok(View { buffer, offset, layout, dtype, readonly: false, is_of_run: false })
    }

    /// Another library's array, whose first element is at `first`.
    ///
    /// # Safety
    /// The layout's span around `first` lies in `place` on `device`, and is valid while `owner`
    /// lives.
    #[inline]
    pub unsafe fn foreign(
        first: usize,
        layout: Layout,
        dtype: DType,
        device: Device,
        place: Place,
        owner: Owner,
    ) -> Result<View> {
        let span = layout.span();
        let (offset, nbytes) = (span.start.unsigned_abs(), span.len());
        require!(
            nbytes == 0 || (first > offset && first.checked_add(span.end as usize).is_some()),
            Value,
            "an array of shape {} with strides {} cannot start at address {first:#x}; \
             pass an array that has memory",
            Tuple(layout.shape()),
            Tuple(layout.strides())
        );
        // SAFETY: this is the span that the caller vouches for.
        let buffer = unsafe { Buffer::foreign(first - offset, nbytes, device, place, owner) };
        assert_eq!(layout.itemsize(), dtype.size());
        Ok(View { buffer, offset, layout, dtype, readonly: false, is_of_run: false })
    }

    /// The same memory in another layout, `shift` bytes from this view's first element.
    pub fn with_layout(&self, shift: isize, layout: Layout) -> Result<View> {
        let offset = if layout.is_empty() { 0 } else { self.offset.wrapping_add_signed(shift) };
        let view = View::new(self.buffer.clone(), offset, layout, self.dtype)?;
        Ok(View { readonly: self.readonly, is_of_run: self.is_of_run, ..view })
    }

    /// Reorders the axes as `numpy.transpose` does, without a copy.
    pub fn transposed(&self, axes: Option<&[isize]>) -> Result<View> {
        Ok(View { layout: self.layout.transposed(axes)?, buffer: self.buffer.clone(), ..*self })
    }

    /// The same bytes as a type of any size; see [`Layout::reinterpreted`].
    pub fn reinterpreted(&self, dtype: DType) -> Result<View> {
        let layout = self.layout.reinterpreted(dtype.size())?;
        Ok(View { buffer: self.buffer.clone(), layout, dtype, ..*self })
    }

    /// The same bytes as another type of the same size.
    pub fn with_dtype(self, dtype: DType) -> View {
        assert_eq!(dtype.size(), self.dtype.size());
        View { dtype, ..self }
    }

    /// Makes the view read-only if `readonly` is true. It never makes one writable.
    pub fn with_readonly(mut self, readonly: bool) -> View {
        self.readonly |= readonly;
        self
    }

    /// Marks the view as one that a call's function is given; see [`View::pending_writes`].
    pub fn for_run(self) -> View {
        View { is_of_run: true, ..self }
    }

    /// Returns the view as a captured graph holds it. For another library's GPU memory that is just
    /// the addresses, which keep nothing alive.
    pub fn for_graph(&self) -> View {
        let buffer = &self.buffer;
        if !buffer.is_borrowed_by_graphs() {
            return self.clone();
        }
        let (address, device) = (buffer.address(), buffer.device().clone());
        // SAFETY: as for a captured kernel, the user keeps this memory alive while the graph runs,
        // and the host never touches it.
        let buffer = unsafe {
            Buffer::foreign(address, buffer.nbytes(), device, Place::Device, Box::new(()))
        };
        View { buffer, layout: self.layout.clone(), ..*self }
    }

    /// Returns the view that work must use. For a deferred buffer that is a view of its memory,
    /// which this may allocate.
    #[inline]
    pub fn resolved(&self) -> Result<Backed<'_, View>> {
        Backed::new(Cow::Borrowed(self))
    }

    /// Marks the memory as lent, and returns a view whose address may be given to other code.
    pub fn lend_address(&self) -> Result<Cow<'_, View>> {
        let view = self.over(self.buffer.resolve_committed()?);
        view.buffer.mark_lent();
        Ok(view)
    }

    /// Like [`View::lend_address`], for an export as an array. Host memory must have the usage
    /// `MAPPING`.
    pub fn lend(&self) -> Result<Cow<'_, View>> {
        let usage = self.buffer.usage();
        require!(
            !self.is_host() || usage.contains(BufferUsage::MAPPING),
            Buffer,
            "{self} cannot be mapped, as its buffer's usage is {}; allocate it with MAPPING, or \
             copy it with hl.copy",
            flag_names(usage)
        );
        self.lend_address()
    }

    pub(super) fn over(&self, memory: Option<Buffer>) -> Cow<'_, View> {
        memory.map_or(Cow::Borrowed(self), |buffer| {
            Cow::Owned(View { buffer, layout: self.layout.clone(), ..*self })
        })
    }

    /// Refuses a view that copies, fills and calls may not use.
    pub fn check_transfer(&self, operation: &str) -> Result<()> {
        let usage = self.buffer.usage();
        require!(
            usage.contains(BufferUsage::TRANSFER),
            Value,
            "{operation}: {self} cannot be transferred, as its buffer's usage is {}; allocate it \
             with TRANSFER",
            flag_names(usage)
        );
        self.buffer.check_not_released().with_context(|| operation.to_owned())
    }

    /// Refuses a view that `operation` cannot write every element of.
    pub fn check_destination(&self, operation: &str) -> Result<()> {
        self.check_transfer(operation)?;
        require!(
            !self.readonly,
            Value,
            "{operation}: the destination ({self}) is read-only; pass a writable array"
        );
        require!(
            !self.layout.overlaps_itself(),
            Value,
            "{operation}: elements of the destination ({self}, with strides {}) overlap each \
             other; pass an array whose elements are distinct",
            Tuple(self.layout.strides())
        );
        Ok(())
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Bytes from the start of the buffer to the first element.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The address of the first element; see [`Buffer::address`].
    #[inline]
    pub fn address(&self) -> usize {
        self.buffer.address() + self.offset
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub fn nbytes(&self) -> usize {
        self.layout.nbytes()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn device(&self) -> &Device {
        self.buffer.device()
    }

    pub fn is_host(&self) -> bool {
        self.buffer.is_host()
    }

    pub fn is_readonly(&self) -> bool {
        self.readonly
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of shape {} on {}", self.dtype, Tuple(self.shape()), self.device())
    }
}
