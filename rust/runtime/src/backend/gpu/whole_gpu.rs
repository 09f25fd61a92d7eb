//! Waits for all the work on a GPU, and the record of how far they have got.
//!
//! A library that has seen hostline's memory may have used it on any stream of any GPU, and lets
//! go of it before that work has ended. Only a wait for a whole GPU covers streams that hostline
//! has never seen. There are two such waits:
//!
//! - The driver's synchronize, which `Device::synchronize` makes. It breaks any capture that is
//!   under way, so hostline never makes one of its own accord.
//! - Freeing a block that lies outside the pool. CUDA's documents say only that this may wait, but
//!   the drivers that were measured do, and the self-test checks it. It spares captures.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;

use super::{Driver, Entered, system};
use crate::Kind;
use crate::threads::lock;

/// A point in the order of drops and waits. It comes from a counter, not from a clock.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(u64);

impl Moment {
    pub fn now() -> Moment {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Moment(NEXT.fetch_add(1, Ordering::SeqCst))
    }
}

#[derive(Default)]
struct Record {
    /// When the latest wait that has finished began.
    finished_before: Moment,
    /// The block that the next wait frees. It is allocated ahead of time, because a wait is most
    /// needed when no memory is left.
    spare_block: Option<usize>,
}

/// Holds each GPU's record, by its ordinal. The lock is never held across a driver call.
static RECORDS: Mutex<BTreeMap<usize, Record>> = Mutex::new(BTreeMap::new());

fn with_record<T>(gpu: usize, action: impl FnOnce(&mut Record) -> T) -> T {
    action(lock(&RECORDS).entry(gpu).or_default())
}

/// The GPUs that any library of this process has opened.
fn active(driver: &dyn Driver) -> impl Iterator<Item = usize> {
    (0..driver.gpus().len()).filter(|&gpu| driver.is_active(gpu))
}

/// Returns a moment such that all work queued before it, on any GPU, has ended.
pub(super) fn all_finished_before() -> Moment {
    let (Ok(_in_use), Ok(driver)) = (system::InUse::new(), system::driver()) else {
        return Moment::default();
    };
    active(driver).map(|gpu| with_record(gpu, |it| it.finished_before)).min().unwrap_or_default()
}

/// Allocates the GPU's spare block unless it has one. The GPU's context must be current.
pub(super) fn reserve_block(driver: &dyn Driver, gpu: usize) -> Result<()> {
    if with_record(gpu, |record| record.spare_block.is_none()) {
        let block = driver.allocate(1)?;
        with_record(gpu, |record| record.spare_block = Some(block));
    }
    Ok(())
}

/// Makes the driver's own wait for a GPU, whose context must be current, and records it.
pub(super) fn synchronize(driver: &dyn Driver, gpu: usize) -> Result<()> {
    record_wait(driver, gpu, || driver.synchronize())
}

/// Waits for each active GPU by freeing its spare block. Only the reaper calls it. If a wait
/// fails, nothing is recorded for that GPU, and so lent memory stays held.
pub(super) fn wait_for_all() {
    let (Ok(_in_use), Ok(driver)) = (system::InUse::new(), system::driver()) else {
        return;
    };
    for gpu in active(driver) {
        let Ok(_entered) = Entered::relaxed_on(driver, gpu) else { continue };
        _ = record_wait(driver, gpu, || {
            reserve_block(driver, gpu)?;
            let block = with_record(gpu, |record| record.spare_block.take());
            // SAFETY: the block is from `allocate`, and no work has ever used it.
            unsafe { driver.free(block.expect("only the reaper takes it")) }
        });
        _ = reserve_block(driver, gpu);
    }
}

fn record_wait(driver: &dyn Driver, gpu: usize, wait: impl FnOnce() -> Result<()>) -> Result<()> {
    let began = Moment::now();
    let outcome = wait();
    if outcome.is_ok() || is_dead(driver) {
        with_record(gpu, |record| record.finished_before = record.finished_before.max(began));
    }
    outcome
}

/// Whether an error has killed the current context. Its work never runs then, which is as good as
/// having ended. A dead context refuses even to create an event.
fn is_dead(driver: &dyn Driver) -> bool {
    let probe = driver.create_event(false).map(|event| driver.destroy_event(event));
    probe.is_err_and(|error| Kind::of(&error) != Kind::Memory)
}
