//! Samples on a GPU.

use std::time::Duration;

use anyhow::Result;
use hostline_runtime::Stream;
use hostline_runtime::gpu::Graph;

use super::{Measurement, Method, Options, Sampler};
use crate::Workload;
use crate::gpu::{Gate, StrayWork, StreamTimer};
use crate::statistics::{Moments, Quartiles};
use crate::workload::{Sample, Stopwatch, duration, idle, sample};

/// A graph gets as many launches as fill this time, so that the events' own cost vanishes...
const GRAPH_TIME: f64 = 2e-3;
/// ...but no more than this, since each is captured at the host's pace.
const MAX_GRAPH_LAUNCHES: usize = 128;
/// Time enough for the host to launch a graph.
const GRAPH_DELAY: Duration = Duration::from_micros(100);
const THROTTLED: f64 = 0.75;

pub struct GpuSampler<'a> {
    workload: &'a dyn Workload,
    /// What is replayed, and how many launches it has.
    graph: Option<(Graph, usize)>,
    timer: StreamTimer<'a>,
    clock_rate: Moments,
    default_clock_rate: f64,
    warnings: Vec<String>,
}

impl<'a> GpuSampler<'a> {
    /// `None` if the workload queues nothing on `stream`, whose GPU is current.
    pub fn new(
        workload: &'a dyn Workload,
        stream: &'a Stream,
        options: &Options,
    ) -> Result<Option<Self>> {
        let timer = StreamTimer::new(stream, workload)?;
        let launch = || sample(&timer, workload, false);
        // The first launch may compile, load and allocate, which neither a gate nor a capture allows.
        let (mut strays, mut unblocked) = (StrayWork::default(), launch()?);
        while strays.is_suspected() {
            unblocked = launch()?;
            strays.look(&timer)?;
        }
        let mut warnings = Vec::from_iter(strays.found().then(|| StrayWork::WARNING.to_owned()));
        let fitting = ((GRAPH_TIME / unblocked.time) as usize).clamp(1, MAX_GRAPH_LAUNCHES);
        let launches = if options.cold { 1 } else { fitting };
        let mut graph = None;
        if options.graph.unwrap_or(!options.cold) {
            match capture(&timer, workload, launches) {
                Ok(None) => return Ok(None),
                Ok(Some(captured)) => graph = Some((captured, launches)),
                Err(error) if options.graph.is_some() || workload.is_interrupt(&error) => {
                    return Err(error);
                }
                Err(error) => warnings.push(format!(
                    "The function cannot be captured in a graph ({error:#}), so single launches \
                     were timed, which adds a few microseconds. Pass graph=False to do so without \
                     this warning."
                )),
            }
        }
        timer.flush.set(options.cold);
        timer.probe.set(true);
        if graph.is_some() {
            timer.gate.set(Gate::Delay(GRAPH_DELAY));
        } else {
            timer.gate.set(Gate::Blocker(duration((4.0 * unblocked.host_time).max(0.1))));
            if launch()?.stalled && launch()?.stalled {
                timer.gate.set(Gate::Open);
                warnings
                    .push("The function waits for the GPU, so its host time counts too.".into());
            } else if timer.timed_nothing(typical_time(launch)?)? {
                return Ok(None);
            }
        }
        let default_clock_rate = timer.properties.default_clock_rate()? as f64;
        let clock_rate = Moments::default();
        let sampler = Self { workload, graph, timer, clock_rate, default_clock_rate, warnings };
        if sampler.graph.is_some() {
            // The first replay uploads the graph.
            sampler.sample()?;
        }
        Ok(Some(sampler))
    }

    fn sample(&self) -> Result<Sample> {
        let (timer, workload) = (&self.timer, self.workload);
        let Some((graph, _)) = &self.graph else { return sample(timer, workload, false) };
        workload.check_interrupt()?;
        timer.around(&mut || idle(workload, || graph.launch(timer.stream())))
    }
}

impl Sampler for GpuSampler<'_> {
    fn method(&self) -> Method {
        if self.graph.is_some() { Method::Graph } else { Method::Events }
    }

    fn launches(&self) -> usize {
        self.graph.as_ref().map_or(1, |(_, launches)| *launches)
    }

    fn take(&mut self) -> Result<f64> {
        let sample = self.sample()?;
        sample.frequency.into_iter().for_each(|rate| self.clock_rate.add(rate));
        Ok(sample.time / self.launches() as f64)
    }

    fn annotate(&self, measurement: &mut Measurement) {
        measurement.warnings.extend_from_slice(&self.warnings);
        let share = self.clock_rate.mean / self.default_clock_rate;
        if self.clock_rate.count > 0 && share < THROTTLED {
            let warning =
                format!("The GPU throttled to {:.0}% of its default clock.", 100.0 * share);
            measurement.warnings.push(warning);
        }
    }
}

/// The median of enough samples to tell the shortest kernel from none.
fn typical_time(launch: impl Fn() -> Result<Sample>) -> Result<f64> {
    let mut times = vec![launch()?.time];
    while times.len() < 15 && times.iter().any(|&time| time < GRAPH_TIME) {
        times.push(launch()?.time);
    }
    Ok(Quartiles::of(&times).median)
}

/// A graph of `launches` launches, or `None` if the first records nothing.
fn capture(timer: &StreamTimer, workload: &dyn Workload, launches: usize) -> Result<Option<Graph>> {
    let mut is_empty = false;
    let graph = Graph::capture(timer.stream(), || {
        workload.launch(None)?;
        is_empty = timer.stream().enqueue()?.captured_nodes()? == 0;
        (1..if is_empty { 1 } else { launches }).try_for_each(|_| workload.launch(None))
    })?;
    Ok((!is_empty).then_some(graph))
}
