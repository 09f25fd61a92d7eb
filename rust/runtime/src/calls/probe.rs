//! The host's times for one run of a call, replays included.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::Mode;
use super::arrays::Arrays;
use super::reason::Reason;
use super::site::Site;
use crate::View;
use crate::profile::{self, CallTimes, Entry, Label, Track};
use crate::threads::lock;
use crate::threads::streams::StreamState;

/// Each moment is stamped once, by whichever thread gets there.
pub(super) struct Probe {
    entry: Mutex<Option<Entry>>,
    pub stall_began: OnceLock<Instant>,
    pub stall_ended: OnceLock<Instant>,
    pub started: OnceLock<Instant>,
    pub got_gil: OnceLock<Instant>,
}

impl Probe {
    /// `None` unless the call's device is being profiled.
    #[inline]
    pub fn new(site: &Site, stream: &StreamState) -> Option<Box<Probe>> {
        let is_beside = site.on_gpu || site.options.mode != Mode::Blocking;
        let track = if is_beside { Track::Functions } else { Track::Stream };
        let entry = Mutex::new(Some(profile::open(&stream.set, || track(stream.id))?));
        let (stall_began, stall_ended, started, got_gil) = Default::default();
        Some(Box::new(Probe { entry, stall_began, stall_ended, started, got_gil }))
    }

    pub fn finish(&self, site: &Site, arrays: &Arrays, run: u64, failure: Option<&Reason>) {
        let end = Instant::now();
        let between = |from: &OnceLock<Instant>, to: &OnceLock<Instant>| {
            from.get().map_or(Duration::ZERO, |from| *to.get().unwrap_or(&end) - *from)
        };
        let stall = between(&self.stall_began, &self.stall_ended);
        let gil_wait = if site.task.needs_gil {
            between(&self.started, &self.got_gil)
        } else {
            Duration::ZERO
        };
        let start =
            if site.options.mode == Mode::Blocking { &self.stall_began } else { &self.started };
        let nbytes = arrays.args.iter().chain(&arrays.outs).map(View::nbytes).sum();
        let label = Label::new("call", &site.task.name).moving(nbytes).with_error(failure);
        let label =
            label.of_call(CallTimes { run, stall, gil_wait }).within(site.task.span.as_ref());
        if let Some(entry) = lock(&self.entry).take() {
            entry.close(label, *start.get().unwrap_or(&end), end);
        }
    }
}
