//! Queuing work on a stream, and keeping alive what it uses, eagerly or under capture.

use std::ptr;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use smallvec::SmallVec;

use super::driver::{Capture, EventHandle};
use super::{Context, Driver, Entered, Event, GpuStream, Kernel};
use crate::failure::{Severity, Submission};
use crate::memory::Use;
use crate::threads::timeline::{Ticket, Timepoint};
use crate::{Buffer, Fault, Kind, Owner, View, require};

/// A stream with its context current on this thread. Its methods can block while the stream's
/// launch queue is full, so hold no lock that a callback needs.
pub struct Enqueue<'a> {
    stream: &'a GpuStream,
    capture: Option<Capture>,
    kept: SmallVec<[Buffer; 4]>,
    _entered: Entered,
}

impl<'a> Enqueue<'a> {
    pub(super) fn new(stream: &'a GpuStream) -> Result<Enqueue<'a>> {
        let _entered = stream.context().enter()?;
        let capture = stream.context().driver().capture_of(stream.raw())?;
        Ok(Enqueue { stream, capture, kept: SmallVec::new(), _entered })
    }

    fn driver(&self) -> &'static dyn Driver {
        self.context().driver()
    }

    /// Whose failure it is if work queued through `self` fails.
    pub(crate) fn submission(&self) -> Submission {
        Submission::new(self.stream.state().clone(), self.is_captured(), Severity::Unplanned)
    }

    pub fn stream(&self) -> &'a GpuStream {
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
        self.capture.as_ref().map(|capture| capture.id)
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
    /// happens on a thread of the driver's, where no driver call is allowed.
    pub fn tie_to_graph(&self, owner: Owner) -> Result<()> {
        self.driver().tie_to_graph(
            &self.capture.as_ref().expect("the stream is being captured").graph,
            owner,
        )
    }

    /// How many nodes the graph that is being captured has so far.
    pub fn captured_nodes(&self) -> Result<usize> {
        self.capture.as_ref().map_or(Ok(0), |capture| self.driver().count_nodes(&capture.graph))
    }

    /// Runs `then` once the work queued so far has ended, or with the error that killed the
    /// context. It runs on any thread and must not block. The timepoint is reached after that. Not
    /// for a stream under capture.
    pub fn on_completion(&mut self, then: impl FnOnce(Result<()>) + Send + 'static) -> Timepoint {
        match self.mark() {
            Ok(event) => self.when_marked(event, then),
            Err(_) => {
                // Synchronising the context instead would break another thread's capture.
                let (context, then) = (self.context(), self.after_releasing_kept(then));
                let ticket = Ticket::alone();
                let timepoint = ticket.timepoint();
                context.after_gpu_wait(Box::new(move || {
                    then(context.check_alive());
                    drop(ticket);
                }));
                timepoint
            }
        }
    }

    /// An event after the work queued so far. Not for a stream under capture.
    pub(crate) fn mark(&self) -> Result<Arc<Event>> {
        assert!(!self.is_captured());
        let event = self.context().spare_event()?;
        self.record(&event).map(|()| Arc::new(event))
    }

    /// As [`Enqueue::on_completion`] with the latest mark, which then serves for what is kept too.
    pub(crate) fn when_marked(
        &mut self,
        event: Arc<Event>,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Timepoint {
        let (context, stream) = (self.context(), self.stream.state().id);
        let on_gpu = self.kept.iter().filter(|buffer| !buffer.is_host());
        on_gpu.for_each(|buffer| buffer.uses().note(stream, Arc::downgrade(&event) as _));
        let then = Box::new(self.after_releasing_kept(then));
        context.watch(self.stream.own_state(), event, then)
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
        kernel: &Kernel,
        grid: [u32; 3],
        block: [u32; 3],
        params: &Params,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the argument, which the driver copies before returning.
        unsafe {
            self.driver().launch(
                self.stream.raw(),
                kernel,
                grid,
                block,
                ptr::from_ref(params).cast(),
            )
        }
    }

    /// # Safety
    /// Both ranges are device or pinned memory, are kept alive, and do not overlap.
    pub unsafe fn memcpy(&self, src: usize, dst: usize, nbytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.driver().memcpy(self.stream.raw(), src, dst, nbytes) }
    }

    /// # Safety
    /// The range is device memory that is kept alive.
    pub unsafe fn memset(&self, dst: usize, byte: u8, nbytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.driver().memset(self.stream.raw(), dst, byte, nbytes) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        self.driver().record(&event.handle, self.stream.raw())
    }

    /// Has later work wait for the event's last record. The event may be dropped at once.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.driver().wait_event(self.stream.raw(), &event.handle)
    }

    pub(crate) fn wait_for_use(&self, last: &dyn Use) -> Result<()> {
        // SAFETY: the event lives as long as the use.
        self.driver().wait_event(self.stream.raw(), &unsafe { EventHandle::new(last.event()) })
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
        // SAFETY: the caller vouches for the event.
        self.driver()
            .wait_event(self.stream.raw(), &unsafe { EventHandle::new(handle) })
            .with_context(|| Fault { kind: Kind::Value, message: message() })
    }

    /// Has later work wait for what `producer` has queued so far.
    pub fn wait_for_stream(&self, producer: &GpuStream) -> Result<()> {
        if (producer.handle(), producer.context().index())
            == (self.stream.handle(), self.context().index())
        {
            return Ok(());
        }
        let source = producer.context();
        let event = source.spare_event()?;
        producer.enqueue()?.record(&event)?;
        self.wait_for(&event)?;
        source.recycle(event);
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
