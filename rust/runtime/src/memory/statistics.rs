//! How many bytes an allocator has handed out and got back.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Totals in bytes, by the sizes that were asked for and not by the rounded ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub peak: u64,
    pub allocated: u64,
    pub freed: u64,
}

/// `DEVICE_LOCAL` memory counts as the device's, and the rest as the host's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    pub host: Totals,
    pub device: Totals,
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:12} {:>15} {:>15} {:>15} {:>15}",
            "bytes", "peak", "allocated", "freed", "live"
        )?;
        for (name, totals) in [("HOST_LOCAL", self.host), ("DEVICE_LOCAL", self.device)] {
            let Totals { peak, allocated, freed } = totals;
            let live = allocated.saturating_sub(freed);
            write!(f, "\n{name:12} {peak:15} {allocated:15} {freed:15} {live:15}")?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct ByteCounts {
    live: AtomicU64,
    peak: AtomicU64,
    freed: AtomicU64,
}

impl ByteCounts {
    pub fn add(&self, nbytes: usize) {
        let live = self.live.fetch_add(nbytes as u64, Relaxed) + nbytes as u64;
        if live > self.peak.load(Relaxed) {
            self.peak.fetch_max(live, Relaxed);
        }
    }

    pub fn remove(&self, nbytes: usize) {
        self.live.fetch_sub(nbytes as u64, Relaxed);
        self.freed.fetch_add(nbytes as u64, Relaxed);
    }

    pub fn totals(&self) -> Totals {
        let freed = self.freed.load(Relaxed);
        Totals { peak: self.peak.load(Relaxed), allocated: freed + self.live.load(Relaxed), freed }
    }
}
