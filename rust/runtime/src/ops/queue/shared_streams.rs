//! Issues a queue's ready copies and graphs to a GPU, on a pool of streams that they share.
//!
//! Once an operation is issued, its signals are *promised*: later operations wait for its CUDA
//! event, and need no word from the host. An operation goes to the stream of the one that it
//! depends on if it can, since it then needs no event wait.
//!
//! An event from outside the queue may lie behind a parked stream. So an operation that depends on
//! such an event never shares a stream with unrelated work, and is called *conditional*. Each of
//! the two kinds gets half of the hardware's queues.
//!
//! Work whose wait fails must be skipped, and issued work cannot be. So an operation behind a signal
//! that may still fail stays on the host until that signal's verdict.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use anyhow::Result;

use super::operation::{Operation, attempt};
use super::placement;
use super::workers::Busy;
use crate::Semaphore;
use crate::backend::gpu::{self, Context, Enqueue, Event, GpuStream};
use crate::ops::Op;
use crate::threads::lock;
use crate::timeline::{Propagation, SemaphoreFailure, SemaphoreValue, SignalEvent};

/// The most launches that one stream is given. The driver blocks once about a thousand wait.
const ROOM: usize = 256;

/// Half of the GPU's hardware queues. Further streams would share those, and wait for each other.
pub(super) fn streams_of_a_kind() -> usize {
    gpu::driver().map_or(1, |driver| (driver.hardware_queues() / 2).max(1))
}

#[derive(Default)]
pub(super) struct SharedStreams(Vec<SharedStream>);

struct SharedStream {
    stream: Arc<GpuStream>,
    /// How many of its launches are unfinished.
    load: Arc<AtomicUsize>,
    /// The event after its last operation.
    tail: Weak<Event>,
    /// Whether all that it was given since it was last idle is unconditional.
    unconditional: bool,
}

/// What an operation asks of a stream.
#[derive(Clone, Copy)]
struct Need {
    unconditional: bool,
    launches: usize,
    /// Whether the operation takes a stream even if all are full, and is not held on the host.
    may_block: bool,
}

impl SharedStreams {
    /// As [`Operation::run`].
    pub fn issue(mut operation: Box<Operation>, busy: Option<Busy>) {
        let device = operation.entry.device.clone();
        let state = device.queue_state();
        let streams = match busy {
            Some(_) => Some(lock(&state.shared_streams)),
            None => state.shared_streams.try_lock().ok().filter(|_| state.issuer.is_idle()),
        };
        let Some(mut streams) = streams else { return operation.dispatch() };

        operation.promised.retain(|((semaphore, value), _)| semaphore.last_value() < *value);
        if operation.verdicts().any(|verdict| verdict.last_value() == 0) {
            return operation.hold_for_verdicts();
        }
        let unconditional = operation.promised.iter().all(|(_, signal)| signal.unconditional);
        let launches = placement::launches(operation.work.as_ref().expect("it is issued once"));
        let may_block = unconditional && busy.is_some();
        let need = Need { unconditional, launches: launches.min(ROOM), may_block };
        let context = device.context().expect("the placement is a GPU");
        match streams.choose(&operation.promised, need, context) {
            Ok(None) if busy.is_none() => operation.dispatch(),
            Ok(None) => {
                let _unissued = operation.entry.unissued.take();
                operation.hold_for_promised();
            }
            Ok(Some(shared)) => shared.issue(operation, need),
            Err(error) => operation.end(Err(error)),
        }
    }

    /// Gives a signal after the work that an event holds now.
    ///
    /// # Safety
    /// `event` is a live `cudaEvent_t`.
    pub unsafe fn import(
        &mut self,
        context: &'static Context,
        event: usize,
        signal: SemaphoreValue,
    ) -> Result<()> {
        let need = Need { unconditional: false, launches: 1, may_block: true };
        let shared = self.choose(&[], need, context)?.expect("it may block");
        let stream = shared.stream.clone();
        let mut enqueue = stream.enqueue()?;
        // SAFETY: the caller vouches for the event.
        unsafe { enqueue.wait_for_handle(event)? };
        let (promise, load) = shared.add_load(enqueue.mark()?, need, None);
        Propagation::run(|next| next.promise(&signal, &promise));
        enqueue.when_marked(promise.event, move |result| {
            load.fetch_sub(need.launches, Ordering::Relaxed);
            let outcome = result.map_err(|error| SemaphoreFailure::caused_by(&error));
            Propagation::run(|next| next.signal(&[signal], &outcome));
        });
        Ok(())
    }

    /// The stream for an operation that waits for `promised`, or `None` if no stream has room.
    fn choose(
        &mut self,
        promised: &[(SemaphoreValue, SignalEvent)],
        need: Need,
        context: &'static Context,
    ) -> Result<Option<&mut SharedStream>> {
        let streams = &mut self.0;
        // The busy streams of the operation's own kind.
        let peers = || {
            let is_peer =
                |it: &SharedStream| it.unconditional == need.unconditional && it.load() > 0;
            streams.iter().enumerate().filter(move |(_, shared)| is_peer(shared))
        };
        let idle = || streams.iter().position(|shared| shared.load() == 0);
        let follows = |it: &SharedStream| promised.iter().any(|(_, signal)| it.ends_with(signal));
        let chosen = match peers().find(|(_, shared)| follows(shared)) {
            Some((index, _)) => Some(index),
            None if peers().count() < streams_of_a_kind() => idle().or(Some(streams.len())),
            // The peers may all have finished since they were counted.
            None if need.unconditional || need.may_block => {
                peers().min_by_key(|(_, shared)| shared.load()).map(|it| it.0).or_else(idle)
            }
            None => None,
        };
        if chosen == Some(streams.len()) {
            let (stream, load) = (Arc::new(GpuStream::create(context)?), Arc::default());
            streams.push(SharedStream { stream, load, tail: Weak::new(), unconditional: true });
        }
        let shared = chosen.map(|index| &mut streams[index]);
        Ok(shared.filter(|shared| need.may_block || shared.load() + need.launches <= ROOM))
    }
}

impl SharedStream {
    fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    fn ends_with(&self, signal: &SignalEvent) -> bool {
        self.tail.as_ptr() == Arc::as_ptr(&signal.event)
    }

    /// Counts work that ends with `event`. The caller lowers the load when that work has ended.
    fn add_load(
        &mut self,
        event: Arc<Event>,
        need: Need,
        verdict: Option<Semaphore>,
    ) -> (SignalEvent, Arc<AtomicUsize>) {
        (self.tail, self.unconditional) = (Arc::downgrade(&event), need.unconditional);
        self.load.fetch_add(need.launches, Ordering::Relaxed);
        (
            SignalEvent { event, unconditional: need.unconditional, rings: false, verdict },
            self.load.clone(),
        )
    }

    fn issue(&mut self, mut operation: Box<Operation>, need: Need) {
        let _unissued = operation.entry.unissued.take();
        let work = operation.work.take().expect("it is issued once");
        let stream = self.stream.clone();
        let issued = stream.enqueue().and_then(|mut enqueue| {
            let mut elsewhere = operation.promised.iter().filter(|(_, it)| !self.ends_with(it));
            elsewhere.try_for_each(|(_, signal)| enqueue.wait_for(&signal.event))?;
            let mut launch = || attempt(operation.name, || launch(&work, &mut enqueue));
            match operation.label.take() {
                Some(label) => stream.traced(|| *label, launch)?,
                None => launch()?,
            }
            Ok((enqueue.mark()?, enqueue))
        });
        let (event, mut enqueue) = match issued {
            Ok(issued) => issued,
            Err(error) => {
                // Part of the work may be in the stream, so later work gets a new one if it can.
                if let Ok(fresh) = GpuStream::create(stream.context()) {
                    (self.stream, self.tail) = (Arc::new(fresh), Weak::new());
                }
                return operation.end(Err(error));
            }
        };
        let (promise, load) = self.add_load(event, need, operation.verdicts().next().cloned());
        Propagation::run(|next| operation.signals.iter().for_each(|it| next.promise(it, &promise)));
        enqueue.when_marked(promise.event, move |result| {
            load.fetch_sub(need.launches, Ordering::Relaxed);
            drop(work);
            if result.is_ok() { operation.hold_for_promised() } else { operation.end(result) }
        });
    }
}

/// Queues work whose placement is a shared stream.
fn launch(work: &Op, enqueue: &mut Enqueue) -> Result<()> {
    match work {
        // It reads no index, so only its part on the host can fail, for want of memory.
        Op::Transfer(transfer) => enqueue.transfer(&transfer.resolved()?, None),
        Op::Execute(programs) => programs.iter().try_for_each(|program| {
            program.check_buffers("queue_execute")?;
            program.launch(enqueue.stream())
        }),
        _ => unreachable!("it has another placement"),
    }
}
