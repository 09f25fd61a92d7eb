//! The counter, cold and batch measurements of a state on a GPU.

use std::time::Duration;

use anyhow::Result;
use hostline_runtime::threads::wait::Notifier;
use hostline_runtime::{Deadline, Stream, require};

use super::Settings;
use super::series::{self, Series};
use super::throttle::{Throttle, Verdict};
use crate::gpu::{self, Gate, METRICS, RangeProfiler, StrayWork, StreamTimer};
use crate::statistics::{Moments, Quartiles};
use crate::workload::{HostClock, Sample, Stopwatch, duration, idle, sample};
use crate::{Report, Workload};

/// In a batch, this many launches are queued behind the blocker, and the rest as the GPU runs.
const BLOCKED_LAUNCHES: usize = 2;

struct Run<'a> {
    workload: &'a dyn Workload,
    settings: &'a Settings,
    timer: &'a StreamTimer<'a>,
    report: &'a mut Report,
}

pub fn run(
    workload: &dyn Workload,
    stream: &Stream,
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    let timer = StreamTimer::new(stream, workload)?;
    let _entered = timer.stream().context().enter()?;
    let mut run = Run { workload, settings, timer: &timer, report };
    timer.flush.set(true);
    if settings.run_once {
        return gpu::profiled(|| run.cold(None));
    }
    // With no blocker, since a first launch may compile or load a kernel, which synchronises.
    let warm_up = series::warm_up(settings, || run.sample())?;
    if run.report.skips(warm_up.time, settings) {
        return Ok(());
    }
    if settings.cupti {
        run.counters()?;
    }
    timer.probe.set(true);
    if settings.blocker && !settings.sync {
        let timeout =
            if settings.blocker_timeout < 0.0 { f64::MAX } else { settings.blocker_timeout };
        timer.gate.set(Gate::Blocker(duration(timeout)));
    }
    let first = run.check_for_deadlock(warm_up.host_time)?;
    run.cold(first)?;
    if settings.batch && !settings.sync && !settings.self_timed {
        timer.flush.set(false);
        timer.probe.set(false);
        run.batch()?;
    }
    Ok(())
}

impl Run<'_> {
    fn sample(&self) -> Result<Sample> {
        sample(self.timer, self.workload, self.settings.self_timed)
    }

    fn unless_stalled(&self, sample: Sample) -> Result<Sample> {
        require!(
            !sample.stalled,
            Runtime,
            "deadlock: the launcher waited for the GPU while the stream was blocked. That happens \
             if it synchronises, copies pageable memory, loads a kernel or queues over a thousand \
             launches. Pass sync=True to exec; if the launcher is only slow, raise \
             set_blocking_kernel_timeout"
        );
        Ok(sample)
    }

    /// Takes the first sample with a short wait, in proportion to an unblocked launch. It has a
    /// second try, since the host may have been held up by something else.
    fn check_for_deadlock(&self, unblocked_time: f64) -> Result<Option<Sample>> {
        let Gate::Blocker(limit) = self.timer.gate.get() else { return Ok(None) };
        let short = duration((4.0 * unblocked_time).max(1.0));
        if !self.settings.early_deadlock_check || 2 * short >= limit {
            return Ok(None);
        }
        self.timer.gate.set(Gate::Blocker(short));
        let first = self.sample()?;
        let first = if first.stalled { self.sample()? } else { first };
        self.timer.gate.set(Gate::Blocker(limit));
        Ok(Some(first))
    }

    fn cold(&mut self, mut first: Option<Sample>) -> Result<()> {
        let settings = self.settings;
        let default_rate = self.timer.properties.default_clock_rate()? as f64;
        let floor = if settings.sync { 0.0 } else { settings.throttle_threshold * default_rate };
        let mut throttle = Throttle::new(floor, settings.throttle_recovery_delay, settings.timeout);
        let (mut series, mut strays) = (Series::new(settings), StrayWork::default());
        let (mut host_times, mut frequencies) = (Vec::new(), Vec::new());
        while !series.is_over(self.report) {
            let sample = self.unless_stalled(first.take().map_or_else(|| self.sample(), Ok)?)?;
            strays.look(self.timer)?;
            match throttle.judge(sample.frequency, series.wall_time()) {
                Verdict::Keep => {
                    series.add(sample);
                    host_times.push(sample.host_time);
                    frequencies.push(sample.frequency);
                }
                Verdict::Discard(pause) => self.rest(duration(pause))?,
            }
        }
        let (count, wall_time) = (series.times.len(), series.wall_time());
        if strays.found() {
            self.report.warn(StrayWork::WARNING.into());
        } else if self.timer.timed_nothing(Quartiles::of(&series.times).median)? {
            self.report.warn(
                "The times are those of an empty stream, so the launcher may be using another \
                 stream. Launch on launch.get_stream(), or name yours with state.set_stream."
                    .into(),
            );
        }
        self.report.add_effort("cold", count, wall_time);
        let host_mean =
            self.report.add_times("cold", "CPU", &host_times, self.workload)?.moments.mean;
        let mean = self.report.add_times("cold", "GPU", &series.times, self.workload)?.moments.mean;
        self.report.add_rates("cold", settings, mean);
        if settings.bytes > 0 {
            let used =
                settings.bytes as f64 / mean / self.timer.properties.peak_bandwidth()? as f64;
            let tag = "nv/cold/bw/global/utilization";
            self.report.add(tag, "BWUtil", "percentage", used, "Share of peak bandwidth").show();
        }
        self.report_clock(&frequencies, &throttle, default_rate);
        self.report.pass(format!(
            "Cold: {:.6}ms GPU, {:.6}ms CPU, {:.2}s total GPU, {wall_time:.2}s total wall, {count}x",
            1e3 * mean,
            1e3 * host_mean,
            mean * count as f64
        ));
        series.hand_over(self.report);
        Ok(())
    }

    fn rest(&self, time: Duration) -> Result<()> {
        idle(self.workload, || Notifier::default().wait(Deadline::after(time), || false))?;
        Ok(())
    }

    fn report_clock(
        &mut self,
        frequencies: &[Option<f64>],
        throttle: &Throttle,
        default_rate: f64,
    ) {
        let report = &mut *self.report;
        let Moments { count, mean, .. } = Moments::of(frequencies.iter().flatten().copied());
        if count == 0 {
            return;
        }
        // A sample too short for the timer to tick has no reading of its own.
        report.frequencies = frequencies.iter().map(|rate| rate.unwrap_or(mean) as f32).collect();
        report.add("nv/cold/sm_clock_rate/mean", "Clock Rate", "frequency", mean, "Mean SM clock");
        let tag = "nv/cold/sm_clock_rate/scaling/percent";
        report.add(tag, "Clock Scaling", "percentage", mean / default_rate, "Share of the default");
        let Throttle { discarded, kept, lowest, .. } = *throttle;
        if discarded + kept == 0 {
            return;
        }
        let mut warning = format!(
            "The GPU throttled to {:.0}% of its default clock ({:.0} MHz), and {discarded} samples \
             were discarded.",
            100.0 * lowest / default_rate,
            lowest / 1e6,
        );
        if kept > 0 {
            warning += &format!(
                " It did not recover, so the results include {kept} throttled samples. If the \
                 clock is low on purpose, lower --throttle-threshold."
            );
            let (tag, share) = ("hostline/cold/throttled", kept as f64 / frequencies.len() as f64);
            report.add(tag, "Throttled", "percentage", share, "Share of throttled samples").show();
        }
        report.warn(warning);
    }

    /// Times `count` launches back to back, or as many as fit before `timeout` on `clock`.
    fn burst(&self, count: usize, clock: &HostClock) -> Result<(usize, f64)> {
        let mut launched = 0;
        let sample = self.timer.around(&mut || {
            while launched < count && (launched == 0 || clock.seconds() < self.settings.timeout) {
                self.workload.check_interrupt()?;
                self.workload.launch(None)?;
                launched += 1;
                if launched == BLOCKED_LAUNCHES {
                    self.timer.release();
                }
            }
            Ok(())
        })?;
        Ok((launched, self.unless_stalled(sample)?.time))
    }

    fn batch(&mut self) -> Result<()> {
        let Settings { batch_target_time: target, timeout, min_samples, .. } = *self.settings;
        let wanted = min_samples.max(self.report.times.len());
        let clock = HostClock::new();
        let (mut count, mut total, mut each) = (0, 0.0, self.burst(1, &clock)?.1);
        loop {
            let for_time = ((target - total) / (0.95 * each)).ceil() as usize;
            let fits = ((timeout - clock.seconds()) / each) as usize;
            let size = for_time.max(wanted.saturating_sub(count)).max(wanted.min(4)).min(fits);
            let (launched, time) = self.burst(size.max(1), &clock)?;
            count += launched;
            total += time;
            each = total / count as f64;
            if total >= target && count >= wanted {
                break;
            }
            if clock.seconds() > timeout {
                self.report.warn(format!(
                    "The batch timed out ({:.2}s) with {total:.2}s of {target:.2}s, and {count} \
                     of {wanted} launches.",
                    clock.seconds()
                ));
                break;
            }
        }
        let (report, wall_time) = (&mut *self.report, clock.seconds());
        report.add_effort("batch", count, wall_time);
        let description = "Mean GPU time of launches made back to back";
        report.add("nv/batch/time/gpu/mean", "Batch GPU", "duration", each, description).show();
        report.pass(format!(
            "Batch: {:.6}ms GPU, {total:.2}s total GPU, {wall_time:.2}s total wall, {count}x",
            1e3 * each
        ));
        Ok(())
    }

    /// CUPTI's failures only warn. One of the launcher's own will come again in the cold samples.
    fn counters(&mut self) -> Result<()> {
        let clock = HostClock::new();
        let collected = RangeProfiler::new(self.timer, self.workload)
            .and_then(|profiler| profiler.collect(self.settings.self_timed));
        match collected {
            Ok((passes, values)) => {
                for (metric, value) in METRICS.iter().zip(values) {
                    let tag = format!("nv/cupti/{}", metric.name.to_string_lossy());
                    self.report
                        .add(&tag, metric.column, "percentage", value, metric.description)
                        .show();
                }
                self.report.add_effort("cupti", passes, clock.seconds());
            }
            Err(error) if self.workload.is_interrupt(&error) => return Err(error),
            Err(error) => self.report.warn(format!("No CUPTI metrics: {error:#}")),
        }
        Ok(())
    }
}
