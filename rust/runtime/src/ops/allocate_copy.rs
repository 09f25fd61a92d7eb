//! A new buffer that starts as a copy of an array.

use anyhow::Result;

use super::{Op, Target};
use crate::{Allocator, BufferUsage, DType, Request, Stream, Transfer, View};

impl Allocator<'_> {
    /// A dense copy of `src`, made on `stream` and done on return, whatever the usage. `request` is
    /// for its bytes, which `dtype` reinterprets along the last axis.
    pub fn allocate_copy(
        self,
        request: &Request,
        src: &View,
        dtype: DType,
        stream: &Stream,
    ) -> Result<View> {
        let layout = src.layout().to_dense().reinterpreted(dtype.size())?;
        let usage = request.usage | BufferUsage::TRANSFER;
        let buffer = self.allocate(&Request { usage, ..*request })?;
        let dense = View::new(buffer.clone(), 0, src.layout().to_dense(), src.dtype())?;
        let copy = Op::Transfer(Transfer::copy(src.clone(), dense)?);
        copy.submit(Target::DoneOnReturn { stream, current: None })?;
        buffer.restrict(request.usage);
        View::new(buffer, 0, layout, dtype)
    }
}
