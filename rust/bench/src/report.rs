//! The outcome of one benchmark state, under NVBench's tags.

use anyhow::Result;

use crate::Workload;
use crate::statistics::{self, MIN_SAMPLES_FOR_NOISE, Moments, Quartiles};

/// One figure. Times are seconds, and percentages fractions.
#[derive(Clone, Debug)]
pub struct Summary {
    pub tag: String,
    /// The column's heading.
    pub name: String,
    pub description: String,
    /// How to print it: `duration`, `percentage`, `sample_size` (an integer) and so on.
    pub hint: &'static str,
    /// Whether tables have a column for it.
    pub shown: bool,
    pub value: f64,
}

/// A line of the log.
#[derive(Clone, Debug)]
pub struct Message {
    /// `Pass` or `Warn`.
    pub level: &'static str,
    pub text: String,
}

/// Everything measured for one state.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub summaries: Vec<Summary>,
    pub log: Vec<Message>,
    /// The cold GPU times or the CPU-only times.
    pub times: Vec<f32>,
    /// The SM clock rate during each of `times`, or nothing where it was not probed.
    pub frequencies: Vec<f32>,
    /// Set when the warm-up was quicker than the skip time.
    pub skip_reason: Option<String>,
}

/// What [`Report::add_times`] found.
pub(crate) struct Statistics {
    pub moments: Moments,
    pub quartiles: Quartiles,
    /// A 95% confidence interval for the median.
    pub interval: (f64, f64),
}

impl Report {
    pub(crate) fn pass(&mut self, text: String) {
        self.log.push(Message { level: "Pass", text });
    }

    pub(crate) fn warn(&mut self, text: String) {
        self.log.push(Message { level: "Warn", text });
    }

    /// Adds a figure that tables leave out, unless it is then [shown](Summary::show).
    pub(crate) fn add(
        &mut self,
        tag: &str,
        name: &str,
        hint: &'static str,
        value: f64,
        description: &str,
    ) -> &mut Summary {
        let (tag, name, description) = (tag.into(), name.into(), description.into());
        self.summaries.push(Summary { tag, name, description, hint, shown: false, value });
        self.summaries.last_mut().expect("one was just pushed")
    }

    /// Adds the sample count and the wall time of the measurement called `kind`.
    pub(crate) fn add_effort(&mut self, kind: &str, count: usize, wall_time: f64) {
        self.add_sample_size(kind, count);
        let tag = format!("nv/{kind}/walltime");
        self.add(&tag, "Walltime", "duration", wall_time, "Wall time of the measurement");
    }

    pub(crate) fn add_sample_size(&mut self, kind: &str, count: usize) {
        let tag = format!("nv/{kind}/sample_size");
        self.add(&tag, "Samples", "sample_size", count as f64, "Launches measured").show();
    }

    /// Adds the statistics of `samples`, taken on the `clock` "CPU" or "GPU".
    pub(crate) fn add_times(
        &mut self,
        kind: &str,
        clock: &str,
        samples: &[f64],
        workload: &dyn Workload,
    ) -> Result<Statistics> {
        let moments = Moments::of(samples.iter().copied());
        workload.check_interrupt()?;
        let quartiles = Quartiles::in_steps(samples, || workload.check_interrupt())?;
        let Quartiles { min, q1, median, q3, max } = quartiles;
        let (low, high) = statistics::median_interval(samples, median);
        let time = |name: &str| format!("{name} {clock} Time").trim_start().to_owned();
        let mut rows = vec![
            ("nv", "min", time("Min"), min, "Shortest sample"),
            ("nv", "max", time("Max"), max, "Longest sample"),
            ("nv", "mean", time(""), moments.mean, "Mean of the samples"),
            ("nv", "stdev/absolute", "Noise".into(), moments.stdev(), "Standard deviation"),
            ("nv", "stdev/relative", "Noise".into(), moments.noise(), "Deviation over the mean"),
            ("nv", "q1", time("Q1"), q1, "First quartile"),
            ("nv", "median", time("Median"), median, "Median"),
            ("nv", "q3", time("Q3"), q3, "Third quartile"),
            ("nv", "iqr/absolute", "IQR".into(), q3 - q1, "Interquartile range"),
            ("hostline", "median/low", time("Low"), low, "The median's 95% interval: lower end"),
            ("hostline", "median/high", time("High"), high, "The median's 95% interval: upper end"),
        ];
        if samples.len() >= MIN_SAMPLES_FOR_NOISE && median > 0.0 {
            let spread = (q3 - q1) / median;
            rows.push(("nv", "iqr/relative", "Rel IQR".into(), spread, "IQR over the median"));
        }
        if kind == "cpu_only" {
            workload.check_interrupt()?;
            let p10 = statistics::tenth_percentile(samples);
            rows.push(("hostline", "p10", time("P10"), p10, "Tenth percentile"));
        }
        workload.check_interrupt()?;
        for (owner, statistic, name, value, description) in rows {
            let tag = format!("{owner}/{kind}/time/{}/{statistic}", clock.to_lowercase());
            let hint = if statistic.ends_with("relative") { "percentage" } else { "duration" };
            self.add(&tag, &name, hint, value, description).shown =
                matches!(statistic, "mean" | "stdev/relative");
        }
        Ok(Statistics { moments, quartiles, interval: (low, high) })
    }
}

impl Summary {
    pub(crate) fn show(&mut self) {
        self.shown = true;
    }
}
