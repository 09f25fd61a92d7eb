//! The stopwatch for a GPU stream.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use hostline_runtime::gpu::{Context, Event, FreePause, GpuStream};
use hostline_runtime::threads::{pool, wait};
use hostline_runtime::{Buffer, Deadline, Stream, require};

use super::Properties;
use super::kernels::{self, Mailbox};
use crate::statistics::Quartiles;
use crate::workload::{HostClock, Sample, Stopwatch, Workload, idle};

/// What keeps the GPU from reaching the start event before the host has queued the work.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    /// Nothing: the host's delays are timed too.
    Open,
    /// A kernel that waits for the host, up to this long.
    Blocker(Duration),
    /// A kernel that waits this long, which is enough to launch a graph and cannot deadlock.
    Delay(Duration),
}

/// Times stretches of one stream. It belongs to one thread, and may be dropped with work queued.
pub struct StreamTimer<'a> {
    pub gate: Cell<Gate>,
    /// Whether each stretch starts with a cold L2 cache.
    pub flush: Cell<bool>,
    pub probe: Cell<bool>,
    pub properties: Properties,
    stream: &'a Stream,
    on_gpu: &'a GpuStream,
    workload: &'a dyn Workload,
    multiprocessors: u32,
    events: [Event; 2],
    mailbox: Buffer,
    scratch: OnceCell<Buffer>,
    /// Numbers the samples that block the stream, so that each is released by its own number.
    sample: Cell<u64>,
    host_clock: HostClock,
    /// A free would wait for the blocker, and could hold up the launches that the blocker waits for.
    _pause: FreePause,
}

impl<'a> StreamTimer<'a> {
    /// `stream` is a GPU's.
    pub fn new(stream: &'a Stream, workload: &'a dyn Workload) -> Result<Self> {
        require!(!stream.is_capturing()?, Value, "cannot time a stream that is being captured");
        let on_gpu = stream.gpu().expect("the stream is a GPU's");
        let context = on_gpu.context();
        let properties = Properties::of(context.index())?;
        let mailbox = context.staging(size_of::<Mailbox>(), true)?;
        // SAFETY: the block is host memory that is large enough, aligned, and in no other use.
        unsafe { (mailbox.address() as *mut Mailbox).write(Mailbox::default()) };
        Ok(Self {
            gate: Cell::new(Gate::Open),
            flush: Cell::new(false),
            probe: Cell::new(false),
            multiprocessors: properties.multiprocessors()? as u32,
            properties,
            stream,
            on_gpu,
            workload,
            events: [Event::new(context, true)?, Event::new(context, true)?],
            mailbox,
            scratch: OnceCell::new(),
            sample: Cell::new(0),
            host_clock: HostClock::new(),
            _pause: FreePause::begin(),
        })
    }

    pub fn stream(&self) -> &'a GpuStream {
        self.on_gpu
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: `new` initialised it, it lives as long as `self`, and it is all atomics.
        unsafe { &*(self.mailbox.address() as *const Mailbox) }
    }

    /// Lets the stream past the blocker.
    pub fn release(&self) {
        self.mailbox().released.store(self.sample.get(), Release);
    }

    /// Waits for the stream, without holding up the embedder.
    pub fn drain(&self) -> Result<()> {
        idle(self.workload, || self.stream.synchronize(Deadline::NEVER))
    }

    /// Empties the L2 cache, and waits for that.
    pub fn flush_now(&self) -> Result<()> {
        if self.scratch.get().is_none() {
            let nbytes = self.properties.l2_cache_size()? as usize;
            _ = self.scratch.set(self.on_gpu.context().staging(nbytes, false)?);
        }
        // SAFETY: `drop` keeps the buffer alive for the work that is still queued.
        unsafe { kernels::flush(&self.on_gpu.enqueue()?, self.scratch.get().expect("just set"))? };
        self.stream.synchronize(Deadline::NEVER)
    }

    /// Whether `time`, a typical sample, is what the timer reads with no work at all.
    pub fn timed_nothing(&self, time: f64) -> Result<bool> {
        const SHORTEST_KERNEL: f64 = 0.3e-6;
        const LONGEST_OVERHEAD: f64 = 50e-6;
        if time > LONGEST_OVERHEAD || self.gate.get() == Gate::Open {
            return Ok(false);
        }
        let empty = (0..5).map(|_| Ok(self.around(&mut || Ok(()))?.time));
        Ok(time < Quartiles::of(&empty.collect::<Result<Vec<_>>>()?).median + SHORTEST_KERNEL)
    }

    fn frequency(&self) -> Option<f64> {
        let [before, after] = &self.mailbox().readings;
        let [nanoseconds, cycles] =
            [0, 1].map(|i| after[i].swap(0, Relaxed).checked_sub(before[i].swap(0, Relaxed)));
        Some(1e9 * cycles? as f64 / nanoseconds.filter(|&time| time > 0)? as f64)
    }
}

impl Stopwatch for StreamTimer<'_> {
    fn start(&self) -> Result<()> {
        idle(self.workload, || {
            if self.flush.get() {
                self.flush_now()?;
            }
            self.host_clock.restart();
            self.sample.set(self.sample.get() + 1);
            let (work, mailbox) = (self.on_gpu.enqueue()?, self.mailbox());
            // SAFETY: the mailbox is pinned, and `drop` keeps it alive for the work still queued.
            unsafe {
                match self.gate.get() {
                    Gate::Open => {}
                    Gate::Blocker(limit) => {
                        kernels::block(&work, mailbox, self.sample.get(), limit)?
                    }
                    Gate::Delay(time) => kernels::spin(&work, time)?,
                }
                if self.probe.get() {
                    kernels::probe(&work, &mailbox.readings[0], self.multiprocessors)?;
                }
            }
            work.record(&self.events[0])
        })
    }

    fn stop(&self) -> Result<Sample> {
        idle(self.workload, || {
            let ([start, stop], work) = (&self.events, self.on_gpu.enqueue()?);
            work.record(stop)?;
            if self.probe.get() {
                // SAFETY: as in `start`.
                unsafe {
                    kernels::probe(&work, &self.mailbox().readings[1], self.multiprocessors)?
                };
            }
            self.release();
            // The stream's own wait naps, which would show in the host's time of short work.
            wait::spin(Duration::from_millis(20), || stop.is_reached().unwrap_or(true));
            self.stream.synchronize(Deadline::NEVER)?;
            Ok(Sample {
                host_time: self.host_clock.seconds(),
                time: stop.seconds_since(start)?,
                frequency: self.frequency(),
                stalled: self.mailbox().expired.load(Acquire) == self.sample.get(),
            })
        })
    }

    fn abandon(&self, cause: &anyhow::Error) {
        self.release();
        if !self.workload.is_interrupt(cause) {
            _ = self.drain();
        }
    }
}

impl Drop for StreamTimer<'_> {
    fn drop(&mut self) {
        self.release();
        if !self.stream.query().unwrap_or(false)
            && let Ok(mut work) = self.on_gpu.enqueue()
        {
            for buffer in self.scratch.get().into_iter().chain([&self.mailbox]) {
                _ = work.keep_buffer(buffer);
            }
        }
    }
}

/// Finds out whether launches leave work running on streams that the timed one did not wait for.
#[derive(Default)]
pub struct StrayWork {
    busy: u32,
    ruled_out: bool,
}

impl StrayWork {
    pub const WARNING: &'static str = "Other streams were still busy when the timed stream had \
        finished, and their work is not in the times. Launch on the timed stream, or make it wait \
        for the others.";
    pub const HOST_WARNING: &'static str = "The GPU was still busy when the function returned, and \
        its work is not in the times. Time the function on the GPU, or wait inside it.";
    const LOOKS: u32 = 3;

    /// Whether launches that were just timed on the host left a GPU busy. If so, `launch` is called
    /// some more to make sure.
    pub fn is_left_by(
        workload: &dyn Workload,
        launch: impl Fn() -> Result<Sample>,
    ) -> Result<bool> {
        /// Launches go on for this many seconds, so that short kernels add up to a long wait.
        const ROUND: f64 = 2e-3;
        const LONG_WAIT: Duration = Duration::from_micros(300);
        if workload.is_capturing() {
            return Ok(false);
        }
        // Timing on the host must work even where hostline cannot use the GPU.
        let gpu = idle(workload, || {
            Ok(hostline_runtime::gpu::gpu_in_use().and_then(|it| Context::open(it).ok()))
        })?;
        let Some(gpu) = gpu else { return Ok(false) };
        for look in 0..Self::LOOKS {
            let clock = HostClock::new();
            while look > 0 && launch().map(|_| clock.seconds())? < ROUND {}
            if !idle(workload, || is_busy(gpu, LONG_WAIT))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Call it after each of the first samples. It soon stops looking.
    pub fn look(&mut self, timer: &StreamTimer) -> Result<()> {
        if self.is_suspected() {
            let busy = idle(timer.workload, || {
                is_busy(timer.on_gpu.context(), Duration::from_micros(50))
            })?;
            self.busy += u32::from(busy);
            self.ruled_out = !busy;
        }
        Ok(())
    }

    /// Whether it takes another look to tell.
    pub fn is_suspected(&self) -> bool {
        !self.ruled_out && !self.found()
    }

    pub fn found(&self) -> bool {
        self.busy == Self::LOOKS
    }
}

/// No call queries a whole context, and its wait has no limit, so a worker times that wait.
fn is_busy(context: &'static Context, long_wait: Duration) -> Result<bool> {
    let (sender, waited) = mpsc::channel();
    pool::spawn(move || {
        let (entered, start) = (context.enter_relaxed(), Instant::now());
        _ = entered.and_then(|_entered| context.driver().synchronize());
        _ = sender.send(start.elapsed());
    });
    let mut took = None;
    wait::poll(Deadline::after(Duration::from_millis(100)), || {
        took = waited.try_recv().ok();
        Ok(took.is_some())
    })?;
    Ok(took.is_none_or(|time| time >= long_wait))
}
