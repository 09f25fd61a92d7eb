//! Whether functions are being kept from the GIL. After one timeout for want of it, waiting
//! `max_stall` again for each call behind would turn one stall into hours.

use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::reason::Reason;
use crate::threads::lock;
use crate::threads::process::PerProcess;

/// Names the thread that held the GIL, as the subject of a sentence. It is formatted when shown.
pub type GilHolder = Arc<dyn Display + Send + Sync>;

static WITNESS: OnceLock<fn() -> Option<GilHolder>> = OnceLock::new();

/// Has `witness` asked at each timeout for want of the GIL, before the stream is released. It runs
/// on the watchdog's thread, and must not block.
pub fn set_gil_witness(witness: fn() -> Option<GilHolder>) {
    _ = WITNESS.set(witness);
}

#[derive(Default)]
struct Gil {
    waiting: AtomicUsize,
    times_had: AtomicU64,
    /// Functions count as starved until `times_had` reaches this.
    starved_until: AtomicU64,
    last_timeout: Mutex<(Duration, Option<GilHolder>)>,
}

static GIL: PerProcess<Gil> = PerProcess::new();

pub(super) fn begin_wait() {
    GIL.get().waiting.fetch_add(1, SeqCst);
}

pub(super) fn end_wait() {
    GIL.get().waiting.fetch_sub(1, SeqCst);
    note_gil_was_had();
}

pub(super) fn note_gil_was_had() {
    GIL.get().times_had.fetch_add(1, SeqCst);
}

/// Returns the reason of the last timeout, unless some thread has had the GIL since.
pub(super) fn current() -> Option<Reason> {
    let gil = GIL.get();
    let is_starved = gil.times_had.load(SeqCst) < gil.starved_until.load(SeqCst);
    let (waited, holder) = is_starved.then(|| lock(&gil.last_timeout).clone())?;
    Some(Reason::Starved(waited, holder))
}

/// Call it at a timeout. If a worker is waiting for the GIL, later calls fail at once from now on,
/// and this returns the reason. `times_had` is read first, so that the end of that worker's wait is
/// sure to raise it past the mark.
pub(super) fn begin(waited: Duration) -> Option<Reason> {
    let gil = GIL.get();
    let times_had = gil.times_had.load(SeqCst);
    let holder =
        (gil.waiting.load(SeqCst) > 0).then(|| WITNESS.get().and_then(|witness| witness()))?;
    *lock(&gil.last_timeout) = (waited, holder.clone());
    gil.starved_until.fetch_max(times_had + 1, SeqCst);
    Some(Reason::Starved(waited, holder))
}
