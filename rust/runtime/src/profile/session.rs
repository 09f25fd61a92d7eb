//! One trace: the spans that have been recorded, and those still to come.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use smallvec::SmallVec;

use super::ProfileMode;
use super::chrome::Writer;
use crate::Deadline;
use crate::threads::lock;
use crate::threads::wait::Notifier;

/// The most spans that wait for a flush. Later ones are only counted.
pub(super) const MAX_SPANS: usize = 1 << 20;

/// A row of the trace. A stream is known by its id.
#[derive(Clone, Copy)]
pub(crate) enum Track {
    Stream(u64),
    /// The functions that run beside a stream.
    Functions(u64),
    /// The queue operations that the host runs.
    Queue,
    /// Signals from the host.
    Host,
    /// The user's own spans.
    Spans,
}

/// A semaphore's id and a value.
pub(crate) type Point = (u64, u64);

/// What a span shows besides its times.
#[derive(Clone, Default)]
pub(crate) struct Label {
    pub(super) name: Arc<str>,
    pub(super) category: &'static str,
    /// The path of the user's span in which the work was queued.
    pub(super) within: Option<Arc<str>>,
    pub(super) nbytes: Option<usize>,
    pub(super) waits: SmallVec<[Point; 1]>,
    pub(super) signals: SmallVec<[Point; 1]>,
    /// When a queue operation was queued.
    pub(super) queued: Option<Instant>,
    pub(super) call: Option<CallTimes>,
    pub(super) error: Option<String>,
}

#[derive(Clone)]
pub(crate) struct CallTimes {
    pub run: u64,
    pub stall: Duration,
    pub gil_wait: Duration,
    /// The function's wall time, from its start to its return.
    pub wall: Option<Duration>,
    /// How much of that its thread spent on a CPU.
    pub cpu: Option<Duration>,
}

impl Label {
    pub fn new(category: &'static str, name: &str) -> Label {
        Label { name: name.into(), category, ..Label::default() }
    }

    pub fn moving(self, nbytes: usize) -> Label {
        Label { nbytes: Some(nbytes), ..self }
    }

    pub fn within(self, span: Option<&Arc<str>>) -> Label {
        Label { within: span.cloned(), ..self }
    }

    pub fn queued_now(self) -> Label {
        Label { queued: Some(Instant::now()), ..self }
    }

    pub fn ordered(
        self,
        waits: impl Iterator<Item = Point>,
        signals: impl Iterator<Item = Point>,
    ) -> Label {
        Label { waits: waits.collect(), signals: signals.collect(), ..self }
    }

    pub fn of_call(self, times: CallTimes) -> Label {
        Label { call: Some(times), ..self }
    }

    pub fn with_error(self, error: Option<impl std::fmt::Display>) -> Label {
        Label { error: error.map(|error| format!("{error:#}")), ..self }
    }
}

pub(super) struct Span {
    pub track: Track,
    pub label: Label,
    pub start: Instant,
    pub end: Instant,
}

pub(crate) struct Session {
    /// The finished spans, and how many were not kept.
    spans: Mutex<(Vec<Span>, u64)>,
    writer: Mutex<Writer>,
    open: AtomicUsize,
    closed: Notifier,
}

/// A span that the end of the trace waits for. Dropping it records nothing.
pub(crate) struct Entry {
    session: Arc<Session>,
    track: Track,
}

impl Session {
    pub fn new(uri: &str, name: &str, path: &Path, mode: ProfileMode) -> Result<Session> {
        let writer = Mutex::new(Writer::create(path, uri, name, mode)?);
        let (spans, open, closed) = Default::default();
        Ok(Session { spans, writer, open, closed })
    }

    pub fn open(self: &Arc<Self>, track: Track) -> Entry {
        self.open.fetch_add(1, Ordering::Relaxed);
        Entry { session: self.clone(), track }
    }

    /// Waits until no span is open. Returns false at the deadline.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.closed.wait(deadline, || self.open.load(Ordering::Acquire) == 0)
    }

    pub fn flush(&self) -> Result<()> {
        let mut writer = lock(&self.writer);
        let (spans, dropped) = std::mem::take(&mut *lock(&self.spans));
        writer.write(spans, dropped)
    }
}

impl Entry {
    pub fn close(self, label: Label, start: Instant, end: Instant) {
        let (spans, dropped) = &mut *lock(&self.session.spans);
        match spans.len() {
            MAX_SPANS.. => *dropped += 1,
            _ => spans.push(Span { track: self.track, label, start, end }),
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.session.open.fetch_sub(1, Ordering::Release) == 1 {
            self.session.closed.notify();
        }
    }
}
