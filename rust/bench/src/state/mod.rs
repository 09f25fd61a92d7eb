//! One state of a benchmark, measured as NVBench measures it.

mod gpu;
mod series;
mod throttle;

use anyhow::Result;
use hostline_runtime::Stream;

use crate::gpu::StrayWork;
use crate::host::{HostStopwatch, Load, shifted};
use crate::workload::{HostClock, Stopwatch, sample};
use crate::{Criterion, Report, Workload};
use series::Series;

/// How to measure. Times are seconds.
#[derive(Clone, Debug)]
pub struct Settings {
    pub criterion: Criterion,
    pub min_samples: usize,
    /// The wall time allowed for each measurement.
    pub timeout: f64,
    /// The state is skipped if its warm-up is quicker.
    pub skip_time: f64,
    pub warmup_runs: usize,
    /// Negative for no limit.
    pub max_warmup_time: f64,
    /// A fraction of the default SM clock rate.
    pub throttle_threshold: f64,
    pub throttle_recovery_delay: f64,
    /// Whether a batch measurement follows the cold one, and how much GPU time it gathers.
    pub batch: bool,
    pub batch_target_time: f64,
    /// Whether the stream is held while a launch is queued, and for how long; negative for a day.
    pub blocker: bool,
    pub blocker_timeout: f64,
    /// Whether the first sample's wait is shortened, to catch a launcher that always deadlocks.
    pub early_deadlock_check: bool,
    pub run_once: bool,
    /// The launcher waits for the GPU.
    pub sync: bool,
    /// The launcher starts and stops a [`crate::Timer`].
    pub self_timed: bool,
    pub cupti: bool,
    /// What one launch handles, for the rates.
    pub items: u64,
    pub bytes: u64,
}

/// Times `workload` on a GPU's `stream`, or with none on the host's clock. After a failure the
/// stream is released, and has drained unless the failure was an interrupt.
pub fn run_state(
    workload: &dyn Workload,
    stream: Option<&Stream>,
    settings: &Settings,
) -> Result<Report> {
    let mut report = Report::default();
    match stream {
        Some(stream) => gpu::run(workload, stream, settings, &mut report)?,
        None => run_cpu_only(workload, settings, &mut report)?,
    }
    Ok(report)
}

fn run_cpu_only(workload: &dyn Workload, settings: &Settings, report: &mut Report) -> Result<()> {
    let (clock, stopwatch) = (HostClock::new(), HostStopwatch::new(workload));
    // A launcher that marks its own stretches may well mean to time the queuing alone.
    let timer: &dyn Stopwatch = if settings.self_timed { &clock } else { &stopwatch };
    let take = || sample(timer, workload, settings.self_timed);
    if !settings.run_once && report.skips(series::warm_up(settings, take)?.time, settings) {
        return Ok(());
    }
    let (mut series, mut load) = (Series::new(settings), Load::new());
    while !series.is_over(report) {
        series.add(shifted(load.watch(), take)?);
    }
    let (count, wall_time) = (series.times.len(), series.wall_time());
    load.add_to(report);
    stopwatch.warning().into_iter().for_each(|text| report.warn(text.into()));
    if !settings.self_timed && !settings.run_once && StrayWork::is_left_by(workload, take)? {
        report.warn(StrayWork::HOST_WARNING.into());
    }
    report.add_effort("cpu_only", count, wall_time);
    let mean = report.add_times("cpu_only", "CPU", &series.times, workload)?.moments.mean;
    report.add_rates("cpu_only", settings, mean);
    report.pass(format!(
        "CpuOnly: {:.6}ms mean CPU, {:.2}s total CPU, {wall_time:.2}s total wall, {count}x",
        1e3 * mean,
        mean * count as f64
    ));
    series.hand_over(report);
    Ok(())
}

impl Report {
    /// Records the skip if a warm-up of `time` calls for one.
    fn skips(&mut self, time: f64, settings: &Settings) -> bool {
        self.skip_reason = (time < settings.skip_time).then(|| {
            let (time, limit) = (1e6 * time, 1e6 * settings.skip_time);
            format!("The warm-up took {time:.3}us, less than the skip time of {limit:.3}us.")
        });
        self.skip_reason.is_some()
    }

    fn add_rates(&mut self, kind: &str, settings: &Settings, mean: f64) {
        if settings.items > 0 {
            let (tag, rate) = (format!("nv/{kind}/bw/item_rate"), settings.items as f64 / mean);
            self.add(&tag, "Elem/s", "item_rate", rate, "Elements a second").show();
        }
        if settings.bytes > 0 {
            let tag = format!("nv/{kind}/bw/global/bytes_per_second");
            let rate = settings.bytes as f64 / mean;
            self.add(&tag, "GlobalMem BW", "byte_rate", rate, "Bytes moved a second").show();
        }
    }
}
