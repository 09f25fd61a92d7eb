//! Streams: work that runs first in, first out.

mod first_failure;
mod launching;
mod tracing;
mod transfer;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

pub(crate) use first_failure::{FirstFailure, WeakFirstFailure};

use crate::backend::StreamBackend;
use crate::backend::cpu::CpuStream;
use crate::backend::gpu::{self, GpuStream};
use crate::failure::{self, Severity, Submission};
use crate::memory::HostWrites;
use crate::threads::callback::in_callback;
use crate::threads::pool;
use crate::threads::queue::Queue;
use crate::threads::streams::StreamState;
use crate::threads::timeline::{Timepoint, wait_for_all};
use crate::{Buffer, Deadline, Device, Owner, require};

/// A shared handle to a stream of any device. Dropping it cancels nothing.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    backend: Backend,
}

/// A stream without its device. A device can keep one without keeping itself alive.
#[derive(Clone)]
pub(crate) enum Backend {
    Cpu(CpuStream),
    Gpu(GpuStream),
}

/// Returns the oldest failure that nobody has seen. It never waits.
pub fn check() -> Result<()> {
    gpu::collect_failures();
    failure::check()
}

impl Device {
    /// The default stream. On a GPU it is the driver's legacy default stream.
    pub fn stream(&self) -> Stream {
        let backend = match self.context() {
            Some(context) => Backend::Gpu(context.default_stream()),
            None => Backend::Cpu(CpuStream::new(self.default_stream().clone(), self)),
        };
        Stream::new(self.clone(), backend)
    }

    pub fn create_stream(&self) -> Result<Stream> {
        let backend = match self.context() {
            Some(context) => Backend::Gpu(GpuStream::create(context)?),
            None => Backend::Cpu(CpuStream::new(self.streams().add(), self)),
        };
        Ok(Stream::new(self.clone(), backend))
    }
}

impl Stream {
    pub(crate) fn new(device: Device, backend: Backend) -> Stream {
        Stream { device, backend }
    }

    /// Wraps a `cudaStream_t`, which `owner` may keep alive. The default handles (0, 1 and 2) are
    /// those of `device` if it is a GPU, else of the thread's current GPU.
    ///
    /// # Safety
    /// `handle` is a live stream for as long as `owner` lives, or with none, for as long as work is
    /// queued through the result.
    pub unsafe fn from_handle(
        handle: usize,
        device: Option<&Device>,
        owner: Option<Owner>,
    ) -> Result<Stream> {
        let hint = device.and_then(Device::context);
        // SAFETY: the caller vouches for the handle.
        let stream = unsafe { GpuStream::wrap(handle, hint, owner)? };
        let index = stream.context().index();
        let device = match device {
            Some(device) if hint.is_some() && device.index() == index => device.clone(),
            _ => Device::gpu(index)?,
        };
        Ok(Stream::new(device, Backend::Gpu(stream)))
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A number that all wrappers of one stream share, and that no other stream has.
    pub fn id(&self) -> usize {
        self.state().id as usize
    }

    /// The end of the work that hostline has queued on this stream so far, outside graphs. It does
    /// not cover the functions that the stream passes without waiting.
    pub fn timepoint(&self) -> Timepoint {
        match &self.backend {
            Backend::Cpu(stream) => stream.state().work().timeline().latest(),
            Backend::Gpu(stream) => stream.own_state().on_gpu.latest(),
        }
    }

    /// Has readers of `writes` wait for the work that was just queued, unless that was captured.
    #[inline]
    pub(crate) fn note_writes(&self, writes: &HostWrites) {
        if !writes.is_empty() && self.is_capturing().is_ok_and(|is_capturing| !is_capturing) {
            writes.note(&self.timepoint());
        }
    }

    /// Waits for the work queued so far, calls that the stream did not wait for included, then
    /// returns its oldest failure that nobody has seen. Any thread may call it.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        self.device.check_may_wait("waiting")?;
        require!(
            self.wait(deadline)?,
            Timeout,
            "synchronize: the stream on {} is still busy at the timeout; its work goes on",
            self.device
        );
        failure::check_stream(self.state())
    }

    /// Whether [`Stream::synchronize`] would return at once.
    pub fn query(&self) -> Result<bool> {
        self.wait(Deadline::after(Duration::ZERO))
    }

    fn wait(&self, deadline: Deadline) -> Result<bool> {
        // The calls are read before the wait, which leaves out those that are queued during it. The
        // host learns of a replay's functions only as the GPU reaches them.
        let (state, calls) = (self.state(), self.state().end_of_calls());
        Ok(self.backend().wait(deadline)?
            && wait_for_all(&[calls, state.set.end_of_replays()], deadline)?)
    }

    /// A handle to this stream whose calls count as `other`'s: their functions run in order with
    /// that stream's, and that stream raises their failures. It has no effect unless both are
    /// streams of one GPU.
    pub fn on_behalf_of(&self, other: &Stream) -> Stream {
        let pair = self.gpu().zip(other.gpu()).filter(|_| self.device.same_hardware(&other.device));
        pair.map_or(self.clone(), |(own, other)| {
            Stream::new(self.device.clone(), Backend::Gpu(own.on_behalf_of(other)))
        })
    }

    /// Whether work queued now is recorded in a graph instead of being run.
    pub fn is_capturing(&self) -> Result<bool> {
        self.gpu().map_or(Ok(false), |stream| Ok(stream.enqueue()?.is_captured()))
    }

    /// Has later work wait for what another GPU stream holds now. Work in a graph and work outside
    /// it cannot wait for each other, and are left unordered.
    pub fn order_after(&self, producer: &Stream) -> Result<()> {
        let (Some(consumer), Some(source)) = (self.gpu(), producer.gpu()) else { return Ok(()) };
        if self.id() == producer.id() && consumer.handle() == source.handle() {
            return Ok(());
        }
        let work = consumer.enqueue()?;
        // The legacy stream is never captured, and during a capture it may refuse to say so.
        let capture = if source.handle() == 0 { None } else { source.enqueue()?.capture_id() };
        if capture == work.capture_id() { work.wait_for_stream(source) } else { Ok(()) }
    }

    /// Has later work wait for all that hostline has queued on a GPU's buffer, outside graphs.
    pub fn order_after_uses(&self, buffer: &Buffer) -> Result<()> {
        let (Some(stream), uses) = (self.gpu(), buffer.uses().elsewhere(self.state().id)) else {
            return Ok(());
        };
        let work = stream.enqueue()?;
        uses.iter().filter(|_| !work.is_captured()).try_for_each(|it| work.wait_for_use(&**it))
    }

    /// The GPU's side, if this is a GPU's stream.
    pub fn gpu(&self) -> Option<&GpuStream> {
        if let Backend::Gpu(stream) = &self.backend { Some(stream) } else { None }
    }

    /// The queue, if this is a stream of the CPU device.
    pub fn host_queue(&self) -> Option<&Arc<Queue>> {
        self.gpu().is_none().then(|| self.state().work())
    }

    /// Returns the failure of a call with no `on_error` whose task nobody holds, if the next call on
    /// this stream must raise it. That is never so under capture or inside a host function.
    #[inline]
    pub fn raise_unhandled(&self) -> Result<()> {
        if !failure::may_stop_a_call()
            || pool::on_worker()
            || in_callback()
            || self.is_capturing()?
        {
            return Ok(());
        }
        failure::raise_unhandled(self.state())
    }

    /// Whether [`Stream::raise_unhandled`] could return a failure for any stream. It is one load.
    pub fn may_raise_unhandled() -> bool {
        failure::may_stop_a_call()
    }

    /// Where the failure of work that is queued now belongs, if that work takes no `on_error`.
    pub(crate) fn submission(&self) -> Submission {
        Submission::new(self.state().clone(), false, Severity::Unplanned)
    }

    pub(crate) fn state(&self) -> &Arc<StreamState> {
        self.backend().state()
    }

    pub(crate) fn into_backend(self) -> Backend {
        self.backend
    }

    pub(crate) fn backend(&self) -> &dyn StreamBackend {
        match &self.backend {
            Backend::Cpu(stream) => stream,
            Backend::Gpu(stream) => stream,
        }
    }
}
