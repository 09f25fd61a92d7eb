//! The writes that streams have yet to make to hostline's host memory.
//!
//! `Op::submit` notes each such write on its buffer. Whoever then maps or exports those bytes waits
//! for it, and so reads the same on every device. Graphs and a device's queue note nothing: the
//! host cannot see a replay, and a queue's operation may be waiting for a signal from the reader.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use smallvec::SmallVec;

use super::{View, WeakBuffer};
use crate::Deadline;
use crate::threads::callback::in_callback;
use crate::threads::timeline::{self, Timepoint};
use crate::threads::{lock, pool};

/// One buffer's unfinished writes. Each is a range of its bytes, and the timepoint that ends it.
#[derive(Default)]
pub(super) struct QueuedWrites(Mutex<Vec<(Range<usize>, Timepoint)>>);

impl QueuedWrites {
    fn add(&self, bytes: Range<usize>, end: &Timepoint) {
        let mut writes = lock(&self.0);
        // A loop that writes the same array again and again needs only one entry.
        writes.pop_if(|(earlier, its_end)| *earlier == bytes && end.includes(its_end));
        if writes.len() == writes.capacity() {
            writes.retain(|(_, end)| !end.is_reached());
            // The spare room makes this search rare, however many writes are queued.
            let unfinished = writes.len();
            writes.reserve(unfinished);
        }
        writes.push((bytes, end.clone()));
    }

    fn overlapping(&self, bytes: Range<usize>) -> Vec<Timepoint> {
        let mut writes = lock(&self.0);
        writes.retain(|(_, end)| !end.is_reached());
        let overlaps = |other: &Range<usize>| other.start < bytes.end && bytes.start < other.end;
        writes.iter().filter(|write| overlaps(&write.0)).map(|write| write.1.clone()).collect()
    }
}

/// The parts of hostline's host memory that a piece of work writes. It keeps none of them alive.
#[derive(Default)]
pub(crate) struct HostWrites(SmallVec<[(WeakBuffer, Range<usize>); 1]>);

impl HostWrites {
    /// Picks those of `destinations` that lie in hostline's host memory.
    #[inline]
    pub fn of<'a>(destinations: impl Iterator<Item = &'a View>) -> HostWrites {
        let mut writes = HostWrites::default();
        let own = destinations.filter(|view| view.is_host() && !view.buffer().is_foreign());
        own.for_each(|view| writes.0.push((view.buffer().downgrade(), view.byte_range())));
        writes
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes that the work has been queued, and ends at `end`.
    pub fn note(&self, end: &Timepoint) {
        for (buffer, bytes) in &self.0 {
            buffer.upgrade().inspect(|buffer| buffer.queued_writes().add(bytes.clone(), end));
        }
    }
}

/// The queued writes that the reader of a view must wait for.
#[must_use]
pub struct PendingWrites(Vec<Timepoint>);

impl PendingWrites {
    /// Blocks until they have ended, whether or not they succeed. Ctrl-C ends it with an error.
    /// The caller must hold no lock that a host function needs.
    pub fn wait(self) -> Result<()> {
        timeline::wait_for_all(&self.0, Deadline::NEVER).map(drop)
    }
}

impl View {
    /// Returns the writes that hostline has queued on streams between this view's first byte and
    /// its last, or `None` if there are none. Inside a host function it is always `None`, since
    /// the writes may be queued behind that function. The same goes for a run's own arrays on any
    /// thread, to which the function may have handed its work.
    pub fn pending_writes(&self) -> Option<PendingWrites> {
        let ends = self.buffer().queued_writes().overlapping(self.byte_range());
        let must_wait = !ends.is_empty() && !self.is_of_run && !in_callback() && !pool::on_worker();
        must_wait.then_some(PendingWrites(ends))
    }

    /// The buffer's bytes from this view's lowest to its highest.
    fn byte_range(&self) -> Range<usize> {
        let (span, offset) = (self.layout().span(), self.offset());
        offset.wrapping_add_signed(span.start)..offset.wrapping_add_signed(span.end)
    }
}
