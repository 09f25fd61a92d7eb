//! Samples on the host's clock.

use std::hint::black_box;

use anyhow::Result;
use hostline_runtime::{Deadline, Stream};

use super::{Measurement, Method, Options, Sampler};
use crate::Workload;
use crate::gpu::StrayWork;
use crate::host::{HostStopwatch, Load, shifted};
use crate::workload::{Sample, Stopwatch, idle};

/// Launches are grouped into samples this long, so that reading the clock does not count.
const SHORTEST_SAMPLE: f64 = 50e-6;
const CACHE_LINE: usize = 64;
/// Bytes evicted between two looks for an interrupt.
const EVICTION_STEP: usize = 4 << 20;

pub struct HostSampler<'a> {
    workload: &'a dyn Workload,
    stream: Option<&'a Stream>,
    stopwatch: HostStopwatch<'a>,
    launches: usize,
    /// What pushes everything else out of the caches. Empty for a warm cache.
    scratch: Vec<u8>,
    load: Load,
    pub warnings: Vec<String>,
}

impl<'a> HostSampler<'a> {
    /// With a `stream` of the CPU device, each sample ends when that has drained.
    pub fn new(
        workload: &'a dyn Workload,
        stream: Option<&'a Stream>,
        options: &Options,
    ) -> Result<Self> {
        let mut sampler = Self {
            workload,
            stream,
            stopwatch: HostStopwatch::new(workload),
            launches: 1,
            scratch: vec![0; if options.cold { 2 * largest_cache() } else { 0 }],
            load: Load::new(),
            warnings: Vec::new(),
        };
        sampler.sample()?;
        while !options.cold && sampler.launches < 1 << 20 && !sampler.is_long_enough()? {
            sampler.launches *= 2;
        }
        if StrayWork::is_left_by(workload, || sampler.sample())? {
            sampler.warnings.push(StrayWork::HOST_WARNING.into());
        }
        sampler.load = Load::new();
        Ok(sampler)
    }

    /// Asks twice, so that one slow sample does not end the search.
    fn is_long_enough(&self) -> Result<bool> {
        let first = self.sample()?.time;
        Ok(first > 0.02 || first.min(self.sample()?.time) >= SHORTEST_SAMPLE)
    }

    fn sample(&self) -> Result<Sample> {
        let workload = self.workload;
        workload.check_interrupt()?;
        self.stopwatch.around(&mut || {
            (0..self.launches).try_for_each(|_| workload.launch(None))?;
            self.stream.map_or(Ok(()), |it| idle(workload, || it.synchronize(Deadline::NEVER)))
        })
    }
}

impl Sampler for HostSampler<'_> {
    fn method(&self) -> Method {
        Method::Clock
    }

    fn launches(&self) -> usize {
        self.launches
    }

    fn prefer_launches(&mut self, launches: usize) {
        self.launches = launches;
    }

    fn take(&mut self) -> Result<f64> {
        let step = self.load.watch();
        for part in self.scratch.chunks_mut(EVICTION_STEP) {
            // Reading and writing each line: a plain fill would bypass the cache.
            part.iter_mut().step_by(CACHE_LINE).for_each(|byte| *byte = byte.wrapping_add(1));
            black_box(part);
            self.workload.check_interrupt()?;
        }
        Ok(shifted(step, || self.sample())?.time / self.launches as f64)
    }

    fn annotate(&self, measurement: &mut Measurement) {
        self.load.add_to(&mut measurement.report);
        measurement.warnings.extend(self.stopwatch.warning().map(String::from));
        measurement.warnings.extend_from_slice(&self.warnings);
    }
}

/// In bytes. Linux reports each cache as one core sees it, such as `32768K`.
fn largest_cache() -> usize {
    let kibibytes = (0..5).filter_map(|level| {
        let path = format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size");
        std::fs::read_to_string(path).ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()
    });
    1024 * kibibytes.max().unwrap_or(64 * 1024)
}
