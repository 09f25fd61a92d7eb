//! What is timed, and what times it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use hostline_runtime::{Kind, require};

/// The code under test, and its embedder. Every method is called on the measuring thread.
pub trait Workload {
    /// Runs the work once, or queues it on the timed stream. Given a `timer`, it starts and stops
    /// that around the part to be timed.
    fn launch(&self, timer: Option<&Timer>) -> Result<()>;

    /// Calls `wait`, which may block, without any lock that queued work might need (the GIL).
    fn idle(&self, wait: &mut dyn FnMut()) {
        wait()
    }

    /// Fails if the user has asked to stop. Called between samples.
    fn check_interrupt(&self) -> Result<()> {
        Ok(())
    }

    /// Whether `error` is such a request, which is neither retried nor kept waiting.
    fn is_interrupt(&self, error: &anyhow::Error) -> bool {
        Kind::of(error) == Kind::Interrupted
    }

    /// Whether this thread is capturing a CUDA graph, which a wait for the whole GPU would ruin.
    fn is_capturing(&self) -> bool {
        false
    }
}

impl<F: Fn() -> Result<()>> Workload for F {
    fn launch(&self, _: Option<&Timer>) -> Result<()> {
        self()
    }
}

/// [`Workload::idle`] for a wait with a result.
pub(crate) fn idle<T>(workload: &dyn Workload, mut wait: impl FnMut() -> Result<T>) -> Result<T> {
    let mut result = None;
    workload.idle(&mut || result = Some(wait()));
    result.expect("Workload::idle calls its argument")
}

/// A user's time span, kept between nothing and a day.
pub(crate) fn duration(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.clamp(0.0, 86_400.0))
}

/// One timed stretch.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    /// Seconds on the clock of the device under test.
    pub time: f64,
    pub host_time: f64,
    /// The mean SM clock rate in Hz, where it was probed.
    pub frequency: Option<f64>,
    /// The blocker ran out of time before the host released it.
    pub stalled: bool,
}

/// Brackets a stretch of work.
pub(crate) trait Stopwatch {
    fn start(&self) -> Result<()>;

    /// Waits for the work since `start`.
    fn stop(&self) -> Result<Sample>;

    /// Cleans up after a failure, which may have come between `start` and `stop`.
    fn abandon(&self, _cause: &anyhow::Error) {}

    /// Times `work` as a whole.
    fn around(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Sample> {
        let sample = self.start().and_then(|()| work()).and_then(|()| self.stop());
        sample.inspect_err(|error| self.abandon(error))
    }
}

/// Times one launch: as a whole, or the parts that it marks if it is `self_timed`.
pub(crate) fn sample(
    stopwatch: &dyn Stopwatch,
    workload: &dyn Workload,
    self_timed: bool,
) -> Result<Sample> {
    workload.check_interrupt()?;
    if !self_timed {
        return stopwatch.around(&mut || workload.launch(None));
    }
    let timer = Timer { stopwatch, running: Cell::new(false), total: Cell::new(None) };
    let sample = workload.launch(Some(&timer)).and_then(|()| timer.total());
    sample.inspect_err(|error| stopwatch.abandon(error))
}

/// Lets a launcher leave its preparations out of a sample. Several stretches add up.
pub struct Timer<'a> {
    stopwatch: &'a dyn Stopwatch,
    running: Cell<bool>,
    total: Cell<Option<Sample>>,
}

impl Timer<'_> {
    pub fn start(&self) -> Result<()> {
        require!(!self.running.replace(true), Runtime, "the timer is already running");
        self.stopwatch.start()
    }

    /// Waits for the work queued since [`Self::start`].
    pub fn stop(&self) -> Result<()> {
        require!(self.running.get(), Runtime, "the timer has not been started");
        let mut sample = self.stopwatch.stop()?;
        self.running.set(false);
        if let Some(earlier) = self.total.take() {
            sample.time += earlier.time;
            sample.host_time += earlier.host_time;
            sample.stalled |= earlier.stalled;
        }
        self.total.set(Some(sample));
        Ok(())
    }

    fn total(&self) -> Result<Sample> {
        let total = self.total.take().filter(|_| !self.running.get());
        total.ok_or_else(|| {
            anyhow::anyhow!(
                "with timer=True, the launcher must call timer.start() and timer.stop()"
            )
        })
    }
}

/// The host's monotonic clock.
pub(crate) struct HostClock(Cell<Instant>);

impl HostClock {
    pub fn new() -> Self {
        Self(Cell::new(Instant::now()))
    }

    pub fn restart(&self) {
        self.0.set(Instant::now());
    }

    pub fn seconds(&self) -> f64 {
        self.0.get().elapsed().as_secs_f64()
    }
}

impl Stopwatch for HostClock {
    fn start(&self) -> Result<()> {
        self.restart();
        Ok(())
    }

    fn stop(&self) -> Result<Sample> {
        let time = self.seconds();
        Ok(Sample { time, host_time: time, ..Sample::default() })
    }
}
