//! Which stream runs an operation, given its `stream=` argument and its arrays.

use anyhow::Result;
use hostline_runtime::{Device, Stream, fail};
use smallvec::SmallVec;

use super::Placement;
use crate::streams::frameworks::{self, Origin};
use crate::streams::{current, gpu_in_use, start_driver, stream_of};
use crate::{Gil, Object, without_gil};

/// The stream that runs an operation.
pub struct ChosenStream {
    pub stream: Stream,
    /// No stream was named, and the caller must wait for the work.
    pub done_on_return: bool,
    /// Some of the arrays are torch's.
    pub has_tensors: bool,
}

/// The thread's current stream on the GPU that is in use, if there is one.
pub fn current_gpu_stream(gil: Gil) -> Result<Option<Stream>> {
    gpu_in_use(gil)?.map(|gpu| current(gil, &gpu)).transpose()
}

/// Resolves a `stream=` argument, and orders that stream after whatever produces the arrays.
pub fn resolve(stream: &Object, arrays: &[Placement]) -> Result<ChosenStream> {
    let gil = stream.gil();
    let on_gpus = || arrays.iter().copied().filter(|array| !array.buffer.is_host());
    let gpu = on_gpus().next().map(|array| array.buffer.device());
    let (chosen, done_on_return) = match (stream.optional(), gpu) {
        (Some(stream), _) => (stream_of(stream, gpu)?, false),
        (None, None) => for_host_arrays(gil, arrays)?,
        (None, Some(gpu)) => {
            if let Some(other) = on_gpus().find(|array| !array.buffer.device().same_hardware(gpu)) {
                let other = other.buffer.device();
                fail!(
                    Value,
                    "the arrays are on {gpu} and on {other}; pass stream= to choose the GPU that \
                     runs the work"
                );
            }
            let from = |origin| on_gpus().find(|array| array.origin == origin);
            let stream = match from(Origin::Torch)
                .or_else(|| from(Origin::CuPy))
                .and_then(Placement::producer_stream)
            {
                Some(stream) => stream.clone(),
                None => current(gil, gpu)?,
            };
            (stream, count_pageable(gil, arrays) > 0)
        }
    };
    on_gpus().try_for_each(|array| array.make_ready(gil, &chosen))?;
    let has_tensors = arrays.iter().any(|array| array.origin == Origin::Torch);
    Ok(ChosenStream { stream: chosen, done_on_return, has_tensors })
}

fn count_pageable(gil: Gil, arrays: &[Placement]) -> usize {
    let buffers = arrays.iter().map(|array| array.buffer);
    let on_host: SmallVec<[_; 4]> = buffers.filter(|it| it.is_host()).collect();
    let count = || on_host.iter().filter(|buffer| buffer.is_pageable()).count();
    if on_host.iter().any(|buffer| buffer.is_foreign()) { without_gil(gil, count) } else { count() }
}

/// The stream for work with no array on a GPU, and whether that work is done on return.
fn for_host_arrays(gil: Gil, arrays: &[Placement]) -> Result<(Stream, bool)> {
    // A callback's arguments are pinned, but work queued on a GPU would wait for the callback.
    let in_callback = hostline_runtime::calls::current_run().is_some();
    // Only a started driver can tell whether a framework's host array is pinned.
    if !in_callback && frameworks::gpu_in_use(gil)? && start_driver(gil).is_ok() {
        let pageable = count_pageable(gil, arrays);
        if (pageable < arrays.len() || arrays.is_empty())
            && let Some(gpu) = gpu_in_use(gil)?
        {
            return Ok((current(gil, &gpu)?, pageable > 0));
        }
    }
    let mut devices = arrays.iter().map(|array| array.buffer.device());
    let device = devices.find(|&device| device != Device::cpu()).unwrap_or(Device::cpu());
    let stream = if in_callback { device.current_stream() } else { device.stream() };
    Ok((stream, true))
}
