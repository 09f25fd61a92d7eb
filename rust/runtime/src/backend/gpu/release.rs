//! Giving things back to the driver, which a reaper does: a drop may run where no call is allowed.
//!
//! Device memory is freed in stream order, which waits for nothing. Freeing pinned memory and
//! unmapping may wait for every stream and hold up other threads' driver calls meanwhile, a parked
//! stream's own function among them. So those are left for a moment when no calls are coming.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Context, Driver, Event, GpuStream, system};
use crate::Deadline;
use crate::threads::process::PerProcess;
use crate::threads::reaper::Reaper;
use crate::threads::{lock, wait};

/// With more memory than this waiting for a quiet moment, it is given back anyway.
const MAX_POSTPONED_BYTES: usize = 4 << 30;
/// Memory that was lent stays untouched this much longer, up to so many bytes in all. Nothing else
/// protects work on a stream that hostline has never seen.
const GRACE: Duration = Duration::from_millis(500);
const MAX_GRACE_BYTES: usize = 256 << 20;

type Release = Box<dyn FnOnce() + Send>;

static RELEASES: Reaper<Release> = Reaper::new(|batch| batch.into_iter().for_each(|run| run()));
/// On a thread of their own, since they can block; each with its bytes.
static BLOCKING: Reaper<(usize, Release)> = Reaper::new(|batch| {
    let nbytes: usize = batch.iter().map(|(nbytes, _)| nbytes).sum();
    let can_wait = nbytes <= MAX_POSTPONED_BYTES && TRIMS.load(Ordering::Relaxed) == 0;
    let postpone = can_wait && Context::all_open().any(|gpu| gpu.poller().is_busy());
    for (nbytes, release) in batch {
        if postpone && nbytes > 0 { BLOCKING.defer((nbytes, release)) } else { release() }
    }
});
/// Oldest first, each with its bytes.
static IN_GRACE: Reaper<(Instant, usize, Release)> = Reaper::new(|mut batch| {
    batch.sort_by_key(|(since, ..)| *since);
    let mut held: usize = batch.iter().map(|(_, nbytes, _)| nbytes).sum();
    for (since, nbytes, release) in batch {
        // The newest is kept whatever its size, so that a large buffer has its grace too.
        held -= nbytes;
        let is_due = held >= MAX_GRACE_BYTES || since.elapsed() >= GRACE;
        match is_due || TRIMS.load(Ordering::Relaxed) > 0 {
            true => RELEASES.defer(release),
            false => IN_GRACE.defer((since, nbytes, release)),
        }
    }
});
static TRIMS: AtomicUsize = AtomicUsize::new(0);
/// All that has gathered here shares one event on each stream.
static AWAITING_WORK: Mutex<Vec<Release>> = Mutex::new(Vec::new());

/// Any thread may call these, the driver's own included. After a fork or the exit they do nothing.
impl Context {
    /// Runs `release` later, with this context current. It must not wait for a GPU.
    pub(super) fn release(&'static self, release: impl FnOnce(&dyn Driver) + Send + 'static) {
        if system::is_open() {
            RELEASES.defer(self.entering(release));
        }
    }

    /// As [`Context::release`] for one that may wait for every stream. With no bytes at stake, it
    /// holds up no other thread, and so needs no quiet moment.
    pub(super) fn release_when_quiet(
        &'static self,
        nbytes: usize,
        release: impl FnOnce(&dyn Driver) + Send + 'static,
    ) {
        if system::is_open() {
            BLOCKING.defer((nbytes, self.entering(release)));
        }
    }

    fn entering(&'static self, release: impl FnOnce(&dyn Driver) + Send + 'static) -> Release {
        Box::new(move || match self.enter_relaxed() {
            Ok(_entered) => release(self.driver()),
            // What it owns may still be in the driver's use.
            Err(_) => abandon(release),
        })
    }
}

/// Never drops it, but keeps it within reach, so that a program's leak checker does not count it.
fn abandon(release: impl Send + 'static) {
    static ABANDONED: PerProcess<Mutex<Vec<Box<dyn Send>>>> = PerProcess::new();
    lock(ABANDONED.get()).push(Box::new(release));
}

/// Runs `release` on a reaper, after the work that is now queued on every stream that hostline can
/// reach. A context-wide event or wait would reach the others too, but breaks any capture.
pub(super) fn after_all_work(release: Release) {
    if !system::is_open() {
        return abandon(release);
    }
    let mut awaiting = lock(&AWAITING_WORK);
    awaiting.push(release);
    if awaiting.len() == 1 {
        RELEASES.defer(Box::new(|| {
            let batch = Arc::new(Batch::new(std::mem::take(&mut *lock(&AWAITING_WORK))));
            Context::all_open().flat_map(Context::live_streams).for_each(|it| batch.outlast(it));
        }));
    }
}

/// As [`after_all_work`], for memory that another library may have given to any stream.
pub(super) fn after_borrowers(nbytes: usize, release: Release) {
    after_all_work(Box::new(move || IN_GRACE.defer((Instant::now(), nbytes, release))));
}

/// Released when its last holder lets go.
struct Batch(Mutex<Vec<Release>>);

static BATCHES: AtomicUsize = AtomicUsize::new(0);

impl Batch {
    fn new(releases: Vec<Release>) -> Batch {
        BATCHES.fetch_add(1, Ordering::SeqCst);
        Batch(Mutex::new(releases))
    }

    fn outlast(self: &Arc<Self>, stream: GpuStream) {
        let (batch, context) = (self.clone(), stream.context());
        let Ok(_entered) = context.enter_relaxed() else { return };
        let driver = context.driver();
        let is_eager = || matches!(driver.capture_of(stream.raw()), Ok(None));
        let event = Event::new(context, false).ok().filter(|event| {
            // A capture that begins meanwhile takes the event, which then cannot be queried.
            is_eager() && driver.record(&event.handle, stream.raw()).is_ok() && is_eager()
        });
        if let Some(event) = event {
            let then = Box::new(move |_| drop(batch));
            context.completions.watch(context, stream.state().id, Arc::new(event), then);
        } else if driver.is_idle(&context.memory_stream).is_ok() {
            // The context is alive, so the stream can be asked once its capture has ended.
            RELEASES.defer(Box::new(move || batch.outlast(stream)));
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        lock(&self.0).drain(..).for_each(|release| RELEASES.defer(release));
        BATCHES.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Waits for the releases asked for so far, and for those that they ask for. During a capture it
/// leaves out those that wait for all work, since they wait for the capture's end.
pub(super) fn wait() -> Result<()> {
    let flush = |defer: fn(Release)| {
        let pending = Arc::new(());
        let marker = pending.clone();
        defer(Box::new(|| drop(marker)));
        wait::poll(Deadline::NEVER, || {
            RELEASES.start().and(IN_GRACE.start()).and(BLOCKING.start())?;
            Ok(Arc::strong_count(&pending) == 1 || !system::is_open())
        })
    };
    let is_captured = |stream: GpuStream| !stream.enqueue().is_ok_and(|work| !work.is_captured());
    let no_work = || {
        let mut streams = Context::all_open().flat_map(Context::live_streams);
        Ok(BATCHES.load(Ordering::SeqCst) == 0 || streams.any(is_captured))
    };
    TRIMS.fetch_add(1, Ordering::Relaxed);
    let waited = flush(|marker| RELEASES.defer(marker))
        .and_then(|_| wait::poll(Deadline::NEVER, no_work))
        .and_then(|_| flush(|marker| RELEASES.defer(marker)))
        // The second round takes what the first has put back just before the trim began.
        .and_then(|_| flush(|marker| IN_GRACE.defer((Instant::now(), 0, marker))))
        .and_then(|_| flush(|marker| IN_GRACE.defer((Instant::now(), 0, marker))))
        .and_then(|_| flush(|marker| RELEASES.defer(Box::new(|| RELEASES.defer(marker)))))
        .and_then(|_| flush(|marker| BLOCKING.defer((1, marker))));
    TRIMS.fetch_sub(1, Ordering::Relaxed);
    waited.map(drop)
}
