//! How busy and how fast the host was while samples were taken.
//!
//! Two runs made minutes apart differ by the host's doing as well as by the program's. So a fixed
//! piece of reference work is timed between the samples, and the time that the thread spent waiting
//! for a core is read from the kernel. A comparison discounts what these explain.

use std::hint::black_box;

use crate::Report;
use crate::statistics::Quartiles;
use crate::workload::HostClock;

/// Seconds between two timings of the reference work, which takes about a hundredth of that.
const PERIOD: f64 = 2e-3;

pub struct Load {
    clock: HostClock,
    waited_before: Option<f64>,
    next_reading: f64,
    readings: Vec<f64>,
}

impl Load {
    pub fn new() -> Self {
        let waited_before = waited_for_a_core();
        Self { clock: HostClock::new(), waited_before, next_reading: 0.0, readings: Vec::new() }
    }

    /// Call it between samples. Gives the number of readings so far.
    pub fn watch(&mut self) -> usize {
        let now = self.clock.seconds();
        if now >= self.next_reading {
            self.next_reading = now + PERIOD;
            // The first pass fetches what the samples have evicted.
            self.readings.push(time_reference_work().min(time_reference_work()));
        }
        self.readings.len()
    }

    pub fn add_to(&self, report: &mut Report) {
        let tag = |name| format!("hostline/cpu_only/host/{name}");
        if !self.readings.is_empty() {
            let Quartiles { min, median, .. } = Quartiles::of(&self.readings);
            for (name, time) in [("reference/min", min), ("reference/median", median)] {
                report.add(&tag(name), "Reference", "duration", time, "Time of fixed work");
            }
        }
        if let Some((before, now)) = self.waited_before.zip(waited_for_a_core()) {
            let share = (now - before) / self.clock.seconds();
            report.add(&tag("wait"), "Wait", "percentage", share, "Share spent waiting for a core");
        }
    }
}

/// The work is the C library's, so that it is the same in every build of this crate. It keeps a
/// core's ports full, and so feels a busy sibling thread as well as the clock rate.
fn time_reference_work() -> f64 {
    #[repr(align(4096))]
    struct Page([u8; 4096]);
    static PAGE: Page = Page([1; 4096]);
    let clock = HostClock::new();
    for _ in 0..256 {
        // SAFETY: it reads the page, and nothing else.
        black_box(unsafe { libc::memchr(black_box(PAGE.0.as_ptr().cast()), 0, PAGE.0.len()) });
    }
    clock.seconds()
}

/// In seconds, since this thread started.
fn waited_for_a_core() -> Option<f64> {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    Some(text.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1e9)
}
