//! One figure for a piece of work, in a fraction of a second.

mod compare;
mod gpu;
mod host;

use anyhow::Result;
use hostline_runtime::{Stream, fail, require};

use crate::report::Statistics;
use crate::statistics::{Quartiles, drift, drift_warning, median_interval};
use crate::workload::HostClock;
use crate::{Report, Workload};
pub use compare::{Comparison, Status, compare};
use gpu::GpuSampler;
use host::HostSampler;

/// Times that move by more than this share have not settled.
const DRIFT_TOLERANCE: f64 = 0.03;
/// The fewest samples that bracket their median 95 times in 100.
const MIN_SAMPLES: usize = 6;

/// How to measure. Times are seconds of wall time.
#[derive(Clone, Debug)]
pub struct Options {
    /// Samples span at least this long.
    pub min_time: f64,
    /// Sampling ends here even if the times are unsettled or imprecise, once there are six.
    pub max_time: f64,
    /// How far the interval may reach from the median, as a share of it.
    pub precision: f64,
    /// Whether caches are emptied before every launch.
    pub cold: bool,
    /// Whether to time replays of a CUDA graph. `None` does for a warm cache, if capture succeeds.
    pub graph: Option<bool>,
    /// Whether work that queues nothing on the stream is timed on the host instead of refused.
    pub or_host: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            min_time: 0.2,
            max_time: 1.0,
            precision: 0.01,
            cold: false,
            graph: None,
            or_host: false,
        }
    }
}

impl Options {
    fn is_precise(&self, median: f64, (low, high): (f64, f64)) -> bool {
        (median - low).max(high - median) <= self.precision * median
    }

    /// When to judge the samples again. Looks get rarer, since each takes longer.
    fn next_look(&self, now: f64) -> f64 {
        (now + self.min_time.max(now / 4.0) / 2.0).min(self.max_time)
    }
}

/// What the samples were read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The host's monotonic clock.
    Clock,
    /// CUDA events around one launch.
    Events,
    /// CUDA events around a graph of launches.
    Graph,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Method::Clock => "clock",
            Method::Events => "events",
            Method::Graph => "graph",
        }
    }
}

/// Times are seconds for one launch.
#[derive(Clone, Debug)]
pub struct Measurement {
    pub median: f64,
    /// A 95% confidence interval for the median.
    pub interval: (f64, f64),
    pub mean: f64,
    pub stdev: f64,
    /// In the order taken. Each is the mean of `launches_per_sample` launches.
    pub samples: Vec<f64>,
    pub launches_per_sample: usize,
    pub method: Method,
    pub cold: bool,
    pub warnings: Vec<String>,
    /// The same figures and more, as a result file has them.
    pub report: Report,
}

/// Takes the samples of one workload, which it has warmed up.
trait Sampler {
    fn method(&self) -> Method;

    /// How many launches make one sample.
    fn launches(&self) -> usize;

    /// Changes that number, where that costs nothing.
    fn prefer_launches(&mut self, _launches: usize) {}

    /// One sample, in seconds for one launch.
    fn take(&mut self) -> Result<f64>;

    /// Adds what it has noticed about the samples.
    fn annotate(&self, measurement: &mut Measurement);
}

/// Times `workload`, which queues its work on `stream` or, with none, has done it on return.
/// Unless it is interrupted, the stream is idle afterwards.
pub fn measure(
    workload: &dyn Workload,
    stream: Option<&Stream>,
    options: &Options,
) -> Result<Measurement> {
    let _entered = enter(stream, options)?;
    let mut sampler = prepare(workload, stream, options)?;
    let (samples, drift) = collect(options, || sampler.take())?;
    let mut measurement = summarise(&*sampler, samples, workload, options)?;
    measurement.warnings.splice(..0, drift.map(drift_warning));
    Ok(measurement)
}

/// Checks the options, and makes the stream's GPU current while the result lives.
fn enter(stream: Option<&Stream>, options: &Options) -> Result<Option<impl Sized + use<>>> {
    let Options { min_time, max_time, precision, .. } = *options;
    for (name, value) in [("min_time", min_time), ("max_time", max_time), ("precision", precision)]
    {
        require!(value >= 0.0 && value.is_finite(), Value, "{name} is {value}; give 0 or more");
    }
    let gpu = stream.and_then(Stream::gpu);
    let may_capture = gpu.is_some() || options.graph != Some(true);
    require!(may_capture, Value, "graph=True needs a GPU; pass device=\"cuda\"");
    gpu.map(|stream| stream.context().enter()).transpose()
}

fn prepare<'a>(
    workload: &'a dyn Workload,
    stream: Option<&'a Stream>,
    options: &Options,
) -> Result<Box<dyn Sampler + 'a>> {
    let Some(stream) = stream.filter(|stream| stream.gpu().is_some()) else {
        return Ok(Box::new(HostSampler::new(workload, stream, options)?));
    };
    if let Some(sampler) = GpuSampler::new(workload, stream, options)? {
        return Ok(Box::new(sampler));
    }
    let device = stream.device();
    let problem = format!("The function queues nothing on the timed stream of {device}");
    if !options.or_host {
        fail!(Value, "{problem}. Pass the stream that it uses as stream=, or time it on the CPU");
    }
    let mut sampler = HostSampler::new(workload, None, options)?;
    sampler.warnings.push(format!(
        "{problem}, so it was timed on the host. Pass device=\"cpu\" if that is right, or the \
         stream that it uses as stream=."
    ));
    Ok(Box::new(sampler))
}

/// Takes samples until they are steady and precise, or time is up. While they still drift, the
/// older half is dropped as warm-up. Gives them with the drift that remains.
fn collect(
    options: &Options,
    mut take: impl FnMut() -> Result<f64>,
) -> Result<(Vec<f64>, Option<f64>)> {
    let (clock, mut samples) = (HostClock::new(), Vec::new());
    let mut next_look = options.min_time;
    loop {
        samples.push(take()?);
        let now = clock.seconds();
        if now < next_look || samples.len() < MIN_SAMPLES {
            continue;
        }
        let median = Quartiles::of(&samples).median;
        let drift = drift(&samples, DRIFT_TOLERANCE);
        let is_precise = options.is_precise(median, median_interval(&samples, median));
        if now >= options.max_time || is_precise && drift.is_none() {
            return Ok((samples, drift));
        }
        if drift.is_some() {
            samples.drain(..samples.len() / 2);
        }
        next_look = options.next_look(now);
    }
}

fn summarise(
    sampler: &dyn Sampler,
    samples: Vec<f64>,
    workload: &dyn Workload,
    options: &Options,
) -> Result<Measurement> {
    let method = sampler.method();
    let (kind, clock) = if method == Method::Clock { ("cpu_only", "CPU") } else { ("cold", "GPU") };
    let mut report = Report::default();
    report.add_sample_size(kind, samples.len());
    let Statistics { moments, quartiles, interval } =
        report.add_times(kind, clock, &samples, workload)?;
    let mut measurement = Measurement {
        median: quartiles.median,
        interval,
        mean: moments.mean,
        stdev: moments.stdev(),
        samples,
        launches_per_sample: sampler.launches(),
        method,
        cold: options.cold,
        warnings: Vec::new(),
        report,
    };
    sampler.annotate(&mut measurement);
    Ok(measurement)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_samples_are_dropped_until_the_times_settle() -> Result<()> {
        let options = Options { min_time: 0.0, max_time: 60.0, ..Options::default() };
        let falling = (0..40).map(|step| 8.0 - 0.05 * f64::from(step));
        let mut times = falling.chain(std::iter::repeat(6.0));
        let (samples, drift) = collect(&options, || Ok(times.next().unwrap()))?;
        assert_eq!((Quartiles::of(&samples).median, drift), (6.0, None));
        Ok(())
    }

    #[test]
    fn six_samples_are_taken_even_past_the_time_limit() -> Result<()> {
        let options = Options { min_time: 0.0, max_time: 0.0, ..Options::default() };
        assert_eq!(collect(&options, || Ok(2.0))?, (vec![2.0; 6], None));
        Ok(())
    }
}
