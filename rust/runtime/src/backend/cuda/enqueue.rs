//! Queuing work on a stream, and keeping alive what it uses, eagerly or under capture.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use cudarc::driver::sys::{self, CUstreamCaptureStatus};
use smallvec::SmallVec;

use super::{Context, CudaStream, Entered, Event, Kernel};
use crate::backend::StreamBackend;
use crate::{Buffer, Fault, Kind, Owner, View, require};

/// A stream with its context current on this thread. Its methods can block while the stream's
/// launch queue is full, so hold no lock that a callback needs.
pub struct Enqueue<'a> {
    stream: &'a CudaStream,
    capture: Option<Capture>,
    kept: SmallVec<[Buffer; 4]>,
    _entered: Entered,
}

#[derive(Clone, Copy)]
struct Capture {
    id: u64,
    graph: sys::CUgraph,
}

impl<'a> Enqueue<'a> {
    pub(super) fn new(stream: &'a CudaStream) -> Result<Enqueue<'a>> {
        let entered = stream.context().enter()?;
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut capture = Capture { id: 0, graph: ptr::null_mut() };
        // SAFETY: the stream is alive, the pointers are to locals, and the rest are optional.
        unsafe {
            cu!(cuStreamGetCaptureInfo_v3(
                stream.handle(),
                &mut status,
                &mut capture.id,
                &mut capture.graph,
                ptr::null_mut(),
                ptr::null_mut(),
                ptr::null_mut(),
            ))?;
        }
        require!(
            status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
            Device(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED as i32),
            "an earlier error has invalidated this stream's capture; end it and capture again"
        );
        let active = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        let capture = active.then_some(capture);
        Ok(Enqueue { stream, capture, kept: SmallVec::new(), _entered: entered })
    }

    pub fn stream(&self) -> &'a CudaStream {
        self.stream
    }

    pub fn context(&self) -> &'static Context {
        self.stream.context()
    }

    pub fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    /// Unique to one capture in this process.
    pub fn capture_id(&self) -> Option<u64> {
        self.capture.map(|capture| capture.id)
    }

    /// Keeps a view's memory alive for the work queued through `self`, or for as long as the graph
    /// unless graphs borrow it. Call it before queuing that work.
    pub fn keep(&mut self, view: &View) -> Result<()> {
        self.keep_buffer(view.buffer())
    }

    /// As [`Enqueue::keep`].
    pub fn keep_buffer(&mut self, buffer: &Buffer) -> Result<()> {
        if self.capture.is_none() {
            self.kept.push(buffer.clone());
        } else if !buffer.is_borrowed_by_graphs() {
            self.tie_to_graph(Box::new(buffer.clone()))?;
        }
        Ok(())
    }

    /// Drops `owner` once the graph being captured and all that were made from it are gone. That
    /// happens on a thread of the driver's, where no CUDA call is allowed.
    pub fn tie_to_graph(&self, owner: Owner) -> Result<()> {
        extern "C" fn release(owner: *mut c_void) {
            // SAFETY: this is the box made below, and the driver calls this once.
            drop(unsafe { Box::from_raw(owner.cast::<Owner>()) });
        }
        let graph = self.capture.expect("the stream is being captured").graph;
        let owner = Box::into_raw(Box::new(owner)).cast();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let transfer = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        let mut object = ptr::null_mut();
        // SAFETY: the graph lives until the capture ends. Each path releases the box just once.
        unsafe {
            cu!(cuUserObjectCreate(&mut object, owner, Some(release), 1, no_sync))
                .inspect_err(|_| release(owner))?;
            cu!(cuGraphRetainUserObject(graph, object, 1, transfer))
                .inspect_err(|_| _ = sys::cuUserObjectRelease(object, 1))
        }
    }

    /// Runs `then` once the work queued so far has ended, or with the error that killed the
    /// context. It runs on any thread and must not block. Not for a stream under capture.
    pub fn on_completion(&mut self, then: impl FnOnce(Result<()>) + Send + 'static) {
        match self.mark() {
            Ok(event) => self.when_marked(event, then),
            Err(_) => {
                // Synchronising the context instead would break another thread's capture.
                let (context, then) = (self.context(), self.after_releasing_kept(then));
                super::release::after_all_work(
                    context,
                    Box::new(move || then(context.check_alive())),
                );
            }
        }
    }

    /// An event after the work queued so far. Not for a stream under capture.
    pub(crate) fn mark(&self) -> Result<Arc<Event>> {
        assert!(!self.is_captured());
        let event = self.context().completions.spare_event(self.context())?;
        self.record(&event).map(|()| Arc::new(event))
    }

    /// As [`Enqueue::on_completion`] with the latest mark, which then serves for what is kept too.
    pub(crate) fn when_marked(
        &mut self,
        event: Arc<Event>,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let (context, stream) = (self.context(), Arc::as_ptr(self.stream.lane()) as usize);
        let on_gpu = self.kept.iter().filter(|buffer| !buffer.is_host());
        on_gpu.for_each(|buffer| buffer.uses().note(stream, &event));
        let then = Box::new(self.after_releasing_kept(then));
        context.completions.watch(context, stream, event, then);
    }

    /// Queues `part` of a larger piece of work. What is kept so far outlasts that part's completion.
    pub(super) fn still_keeping<T>(&mut self, part: impl FnOnce(&mut Self) -> T) -> T {
        let kept = std::mem::take(&mut self.kept);
        let result = part(self);
        self.kept.extend(kept);
        result
    }

    fn after_releasing_kept<Then: FnOnce(Result<()>) + Send + 'static>(
        &mut self,
        then: Then,
    ) -> impl FnOnce(Result<()>) + Send + use<Then> {
        let kept = std::mem::take(&mut self.kept);
        move |outcome| {
            drop(kept);
            then(outcome);
        }
    }

    /// # Safety
    /// `Params` is the kernel's argument type, and all that it points to is kept alive.
    pub unsafe fn launch<Params: ?Sized>(
        &self,
        kernel: Kernel,
        grid: [u32; 3],
        block: [u32; 3],
        params: &Params,
    ) -> Result<()> {
        let mut arguments = [ptr::from_ref(params).cast_mut().cast::<c_void>()];
        // SAFETY: the caller vouches for the argument, which the driver copies before returning.
        unsafe {
            cu!(cuLaunchKernel(
                kernel.0 as sys::CUfunction,
                grid[0],
                grid[1],
                grid[2],
                block[0],
                block[1],
                block[2],
                0,
                self.stream.handle(),
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            ))
        }
    }

    /// # Safety
    /// Both ranges are device or pinned memory, are kept alive, and do not overlap.
    pub unsafe fn memcpy(&self, src: usize, dst: usize, nbytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { cu!(cuMemcpyAsync(dst as u64, src as u64, nbytes, self.stream.handle())) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { cu!(cuEventRecord(event.handle(), self.stream.handle())) }
    }

    /// Has later work wait for the event's last record. The event may be dropped at once.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { cu!(cuStreamWaitEvent(self.stream.handle(), event.handle(), 0)) }
    }

    /// As [`Enqueue::wait_for`], for another library's event.
    ///
    /// # Safety
    /// `handle` is a live `cudaEvent_t`.
    pub(crate) unsafe fn wait_for_handle(&self, handle: usize) -> Result<()> {
        let message =
            || format!("{handle:#x} is not a CUDA event; pass one that has been recorded");
        // The driver follows a handle without checking it.
        require!(super::stream::is_mapped(handle), Value, "{}", message());
        // SAFETY: the caller vouches for the event, and the stream is alive.
        unsafe { cu!(cuStreamWaitEvent(self.stream.handle(), handle as sys::CUevent, 0)) }
            .with_context(|| Fault { kind: Kind::Value, message: message() })
    }

    /// Has later work wait for what `producer` has queued so far.
    pub fn wait_for_stream(&self, producer: &CudaStream) -> Result<()> {
        if Arc::ptr_eq(producer.lane(), self.stream.lane()) {
            return Ok(());
        }
        let source = producer.context();
        let event = source.completions.spare_event(source)?;
        producer.enqueue()?.record(&event)?;
        self.wait_for(&event)?;
        source.completions.recycle(event);
        Ok(())
    }
}

impl Drop for Enqueue<'_> {
    fn drop(&mut self) {
        if !self.kept.is_empty() {
            self.on_completion(drop);
        }
    }
}
