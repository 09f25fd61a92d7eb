//! Issuing ready copies and graphs to a GPU. They share a pool of streams.
//!
//! An operation follows its dependency on that one's stream if it can, which needs no event wait.
//! One that depends on an event from outside the queues never shares a stream with unrelated work,
//! since that event may be behind a parked stream. Each kind gets half of the hardware's queues.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use anyhow::Result;

use super::backlog::TOTALS;
use super::events::SignalEvent;
use super::failure::SemaphoreFailure;
use super::fence::Timepoint;
use super::operation::Operation;
use super::propagation::Propagation;
use super::workers::Busy;
use crate::backend::gpu::{self, Context, Event, GpuStream};
use crate::threads::lock;

/// A launch blocks once about a thousand wait in its stream.
const ROOM: usize = 256;

/// Half of the GPU's hardware queues. Streams past those only share them, and wait for each other.
pub(super) fn streams_of_a_kind() -> usize {
    gpu::driver().map_or(1, |driver| (driver.hardware_queues() / 2).max(1))
}

#[derive(Default)]
pub(super) struct StreamPool(Vec<PooledStream>);

struct PooledStream {
    stream: Arc<GpuStream>,
    /// Its unfinished launches.
    load: Arc<AtomicUsize>,
    /// Marks its last operation.
    tail: Weak<Event>,
    /// Whether all that it was given since it was last idle is unconditional.
    unconditional: bool,
}

impl PooledStream {
    fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    fn ends_with(&self, signal: &SignalEvent) -> bool {
        self.tail.as_ptr() == Arc::as_ptr(&signal.event)
    }
}

/// What an operation asks of a stream.
#[derive(Clone, Copy)]
struct Need {
    unconditional: bool,
    launches: usize,
    /// Whether it cannot be held on the host, and so takes a stream even if all are busy or full.
    may_block: bool,
}

impl StreamPool {
    /// Without `busy` this is the thread that queued the operation, which must not be held up.
    pub fn issue(mut op: Box<Operation>, busy: Option<Busy>) {
        let device = op.entry.device.clone();
        let state = device.queue_state();
        let streams = match busy {
            Some(_) => Some(lock(&state.streams)),
            None => state.streams.try_lock().ok().filter(|_| state.issuer.is_idle()),
        };
        let Some(mut streams) = streams else { return op.dispatch() };

        op.promised.retain(|((semaphore, value), _)| semaphore.counter().value() < *value);
        let work = op.work.as_ref().expect("it is issued once");
        let unconditional = op.promised.iter().all(|(_, signal)| signal.unconditional);
        let (name, launches) = (work.name(), work.launches().min(ROOM));
        let need = Need { unconditional, launches, may_block: unconditional && busy.is_some() };
        let context = device.context().expect("the placement is a GPU");
        let unissued = match streams.choose(&op.promised, need, context) {
            Ok(None) if busy.is_none() => return op.dispatch(),
            Ok(None) => {
                let unissued = op.entry.take_unissued();
                Propagation::run(|next| next.hold_for_promised(op));
                unissued
            }
            Ok(Some(pooled)) => pooled.issue(op, need),
            Err(error) => {
                let failure = op.report(name, error);
                return Propagation::run(|next| next.finish(op, &Err(failure)));
            }
        };
        TOTALS.get().unissued.fetch_sub(unissued, Ordering::SeqCst);
    }

    /// Signals a timepoint after the work that an event holds now.
    ///
    /// # Safety
    /// `event` is a live `cudaEvent_t`.
    pub unsafe fn import(
        &mut self,
        context: &'static Context,
        event: usize,
        timepoint: Timepoint,
    ) -> Result<()> {
        let need = Need { unconditional: false, launches: 1, may_block: true };
        let pooled = self.choose(&[], need, context)?.expect("it may block");
        let stream = pooled.stream.clone();
        let mut enqueue = stream.enqueue()?;
        // SAFETY: the caller vouches for the event.
        unsafe { enqueue.wait_for_handle(event)? };
        let (signal, load) = pooled.note(enqueue.mark()?, need);
        Propagation::run(|next| next.promise(&timepoint, &signal));
        enqueue.when_marked(signal.event, move |result| {
            load.fetch_sub(need.launches, Ordering::Relaxed);
            let outcome = result.map_err(|error| SemaphoreFailure::caused_by(&error));
            Propagation::run(|next| next.signal(&[timepoint], &outcome));
        });
        Ok(())
    }

    /// `None` if no stream has room.
    fn choose(
        &mut self,
        promised: &[(Timepoint, SignalEvent)],
        need: Need,
        context: &'static Context,
    ) -> Result<Option<&mut PooledStream>> {
        let streams = &mut self.0;
        let peers = || {
            let is_peer = |pooled: &PooledStream| {
                pooled.unconditional == need.unconditional && pooled.load() > 0
            };
            streams.iter().enumerate().filter(move |(_, pooled)| is_peer(pooled))
        };
        let follows =
            |pooled: &PooledStream| promised.iter().any(|(_, signal)| pooled.ends_with(signal));
        let chosen = match peers().find(|(_, pooled)| follows(pooled)) {
            Some((index, _)) => Some(index),
            None if peers().count() < streams_of_a_kind() => {
                streams.iter().position(|pooled| pooled.load() == 0).or(Some(streams.len()))
            }
            None if need.unconditional || need.may_block => {
                peers().min_by_key(|(_, pooled)| pooled.load()).map(|it| it.0).or(
                    // They have all finished meanwhile.
                    streams.iter().position(|pooled| pooled.load() == 0),
                )
            }
            None => None,
        };
        if chosen == Some(streams.len()) {
            let stream = Arc::new(GpuStream::create(context)?);
            streams.push(PooledStream {
                stream,
                load: Arc::default(),
                tail: Weak::new(),
                unconditional: true,
            });
        }
        let pooled = chosen.map(|index| &mut streams[index]);
        Ok(pooled.filter(|pooled| need.may_block || pooled.load() + need.launches <= ROOM))
    }
}

impl PooledStream {
    /// Counts work that ends with `event`. The caller lowers the load at that end.
    fn note(&mut self, event: Arc<Event>, need: Need) -> (SignalEvent, Arc<AtomicUsize>) {
        (self.tail, self.unconditional) = (Arc::downgrade(&event), need.unconditional);
        self.load.fetch_add(need.launches, Ordering::Relaxed);
        (SignalEvent { event, unconditional: need.unconditional, rings: false }, self.load.clone())
    }

    /// Returns the operation's share of the count of unissued ones.
    fn issue(&mut self, mut op: Box<Operation>, need: Need) -> usize {
        let unissued = op.entry.take_unissued();
        let work = op.work.take().expect("it is issued once");
        let (name, signals) = (work.name(), op.signals.clone());
        let stream = self.stream.clone();
        let issued = stream.enqueue().and_then(|mut enqueue| {
            let mut elsewhere = op.promised.iter().filter(|(_, signal)| !self.ends_with(signal));
            elsewhere.try_for_each(|(_, signal)| enqueue.wait_for(&signal.event))?;
            match op.label.take() {
                Some(label) => stream.traced(|| *label, || work.issue(&mut enqueue))?,
                None => work.issue(&mut enqueue)?,
            }
            Ok((enqueue.mark()?, enqueue))
        });
        let (event, mut enqueue) = match issued {
            Ok(issued) => issued,
            Err(error) => {
                // Some of it may be in the stream, so the stream starts afresh if it can.
                if let Ok(fresh) = GpuStream::create(stream.context()) {
                    (self.stream, self.tail) = (Arc::new(fresh), Weak::new());
                }
                let failure = op.report(name, error);
                Propagation::run(|next| next.finish(op, &Err(failure)));
                return unissued;
            }
        };
        let (signal, load) = self.note(event, need);
        Propagation::run(|next| {
            signals.iter().for_each(|timepoint| next.promise(timepoint, &signal))
        });
        enqueue.when_marked(signal.event, move |result| {
            load.fetch_sub(need.launches, Ordering::Relaxed);
            drop(work);
            Propagation::run(|next| match result {
                Ok(()) => next.hold_for_promised(op),
                Err(error) => {
                    let failure = op.report(name, error);
                    next.finish(op, &Err(failure));
                }
            });
        });
        unissued
    }
}
