//! The times that a trace shows for one run of a call.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::reason::Reason;
use super::site::Site;
use super::{Function, Mode};
use crate::View;
use crate::profile::{self, CallTimes, Entry, Label, Track};
use crate::threads::lock;
use crate::threads::streams::StreamState;

/// Collects the moments of one run from whichever threads reach them.
pub(super) struct Probe(Mutex<Moments>);

#[derive(Default)]
struct Moments {
    entry: Option<Entry>,
    nbytes: usize,
    stall_began: Option<Instant>,
    stall_ended: Option<Instant>,
    started: Option<Instant>,
    got_gil: Option<Instant>,
    returned: Option<Instant>,
    /// The CPU clock of the function's thread, and its reading when the function started.
    cpu_clock: Option<(CpuClock, Duration)>,
    cpu: Option<Duration>,
}

impl Probe {
    /// `None` unless the call's device is being traced.
    #[inline]
    pub fn new(site: &Site, stream: &StreamState) -> Option<Box<Probe>> {
        let is_beside = site.on_gpu || site.options.mode != Mode::Blocking;
        let track = if is_beside { Track::Functions } else { Track::Stream };
        let entry = Some(profile::open(&stream.set, || track(stream.id))?);
        Some(Box::new(Probe(Mutex::new(Moments { entry, ..Moments::default() }))))
    }

    pub fn count<'a>(&self, arrays: impl Iterator<Item = &'a View>) {
        lock(&self.0).nbytes = arrays.map(View::nbytes).sum();
    }

    pub fn stall_began(&self) {
        lock(&self.0).stall_began.get_or_insert_with(Instant::now);
    }

    pub fn stall_ended(&self) {
        lock(&self.0).stall_ended.get_or_insert_with(Instant::now);
    }

    /// The function's thread calls this and the next two.
    pub fn started(&self, function: &dyn Function) {
        let mut moments = lock(&self.0);
        moments.started = Some(Instant::now());
        let clock = CpuClock::of_this_thread().filter(|_| !function.is_remote());
        moments.cpu_clock = clock.and_then(|clock| Some((clock, clock.read()?)));
    }

    pub fn got_gil(&self) {
        let mut moments = lock(&self.0);
        moments.got_gil = Some(Instant::now());
        moments.cpu_clock = moments.cpu_clock.and_then(|(clock, _)| Some((clock, clock.read()?)));
    }

    pub fn returned(&self) {
        lock(&self.0).stop_function();
    }

    /// Adds the run's span to the trace.
    pub fn finish(&self, site: &Site, run: u64, failure: Option<&Reason>) {
        let mut moments = lock(&self.0);
        moments.stop_function();
        let Moments { nbytes, stall_began, stall_ended, started, got_gil, returned, cpu, .. } =
            *moments;
        let (entry, end) = (moments.entry.take(), Instant::now());
        drop(moments);
        let between = |from: Option<Instant>, to: Option<Instant>| Some(to.unwrap_or(end) - from?);
        let needs_gil = site.task.needs_gil;
        let times = CallTimes {
            run,
            stall: between(stall_began, stall_ended).unwrap_or_default(),
            gil_wait: between(started.filter(|_| needs_gil), got_gil).unwrap_or_default(),
            wall: between(if needs_gil { got_gil } else { started }, returned),
            cpu,
        };
        let label = Label::new("call", &site.task.name).moving(nbytes).with_error(failure);
        let start = if site.options.mode == Mode::Blocking { stall_began } else { started };
        if let Some(entry) = entry {
            entry.close(
                label.of_call(times).within(site.task.span.as_ref()),
                start.unwrap_or(end),
                end,
            );
        }
    }
}

impl Moments {
    /// Stops the function's clocks when it returns or the run settles, whichever comes first.
    fn stop_function(&mut self) {
        if let Some((clock, start)) = self.cpu_clock.take() {
            self.cpu = clock.read().map(|now| now.saturating_sub(start));
        }
        self.returned.get_or_insert_with(Instant::now);
    }
}

/// Counts the time that one thread has spent on a CPU. Any thread can read it.
#[derive(Clone, Copy)]
struct CpuClock(libc::clockid_t);

impl CpuClock {
    fn of_this_thread() -> Option<CpuClock> {
        let mut id = 0;
        // SAFETY: this thread is alive, and `id` is a local.
        (unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut id) } == 0)
            .then_some(CpuClock(id))
    }

    fn read(self) -> Option<Duration> {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is a local. The call fails if the clock's thread has ended.
        (unsafe { libc::clock_gettime(self.0, &mut time) } == 0)
            .then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
}
