//! The few driver calls that only a benchmark needs.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use hostline_runtime::gpu::Attribute::{self, *};
use hostline_runtime::gpu::{self, Context};
use hostline_runtime::{Device, Stream};

/// What NVBench records about a GPU. Reading it creates no context.
pub struct Properties {
    index: usize,
}

impl Properties {
    pub fn of(index: usize) -> Result<Self> {
        gpu::driver().map(|_| Self { index })
    }

    fn attribute(&self, attribute: Attribute) -> Result<u64> {
        gpu::driver()?.attribute(self.index, attribute)
    }

    /// In Hz.
    pub fn default_clock_rate(&self) -> Result<u64> {
        Ok(1000 * self.attribute(ClockKhz)?)
    }

    pub fn multiprocessors(&self) -> Result<u64> {
        self.attribute(Multiprocessors)
    }

    pub fn l2_cache_size(&self) -> Result<u64> {
        self.attribute(L2Bytes)
    }

    /// In bytes a second. The bus moves data on both edges of its clock.
    pub fn peak_bandwidth(&self) -> Result<u64> {
        let bits = self.attribute(MemoryBusBits)?;
        Ok(2 * self.memory_clock_rate()? * bits / 8)
    }

    fn memory_clock_rate(&self) -> Result<u64> {
        Ok(1000 * self.attribute(MemoryClockKhz)?)
    }

    /// All of them, under the keys of NVBench's JSON.
    pub fn all(&self) -> Result<Vec<(&'static str, u64)>> {
        let get = |attribute| self.attribute(attribute);
        let version = 100 * get(ComputeMajor)? + 10 * get(ComputeMinor)?;
        let shared_per_sm = get(SharedBytesPerMultiprocessor)?;
        Ok(vec![
            ("sm_version", version),
            ("ptx_version", version),
            ("sm_default_clock_rate", self.default_clock_rate()?),
            ("number_of_sms", self.multiprocessors()?),
            ("max_blocks_per_sm", get(BlocksPerMultiprocessor)?),
            ("max_threads_per_sm", get(ThreadsPerMultiprocessor)?),
            ("max_threads_per_block", get(ThreadsPerBlock)?),
            ("registers_per_sm", get(RegistersPerMultiprocessor)?),
            ("registers_per_block", get(RegistersPerBlock)?),
            ("global_memory_size", get(MemoryBytes)?),
            ("global_memory_bus_peak_clock_rate", self.memory_clock_rate()?),
            ("global_memory_bus_width", get(MemoryBusBits)?),
            ("global_memory_bus_bandwidth", self.peak_bandwidth()?),
            ("l2_cache_size", self.l2_cache_size()?),
            ("shared_memory_per_sm", shared_per_sm),
            ("shared_memory_per_block", get(SharedBytesPerBlock)?),
            ("ecc_state", get(HasEcc)?),
        ])
    }
}

/// The stream that is timed on a GPU unless the user names another.
///
/// It synchronises with the legacy default stream, so work queued there is timed too. It is never
/// destroyed: frameworks remember a stream, and cache memory for each.
pub fn timed_stream(index: usize) -> Result<Stream> {
    static STREAMS: Mutex<BTreeMap<usize, Stream>> = Mutex::new(BTreeMap::new());
    let device = Device::gpu(index)?;
    let context = Context::open(index)?;
    let _entered = context.enter()?;
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stream) = streams.get(&index) {
        return Ok(stream.clone());
    }
    let handle = context.driver().create_stream(true)?;
    // SAFETY: the stream lives for good.
    let stream = unsafe { Stream::from_handle(handle.get(), Some(&device), Some(Box::new(())))? };
    Ok(streams.entry(index).or_insert(stream).clone())
}

/// Runs `body` between the profiler's start and stop. A context is current.
pub fn profiled<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let driver = gpu::driver()?;
    driver.switch_profiler(true)?;
    let (outcome, stopped) = (body(), driver.switch_profiler(false));
    outcome.and_then(|value| stopped.map(|()| value))
}
