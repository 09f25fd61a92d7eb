//! Traces of a device's work. Other modules report their work here, and this one uses none of them.
//!
//! Work is described by a [`Label`] and timed where it runs. While no device is profiled, all that
//! this costs is one load of a flag.

mod chrome;
mod session;
mod span;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;

pub(crate) use session::{CallTimes, Entry, Label, Session, Track};
pub use span::Span;
pub(crate) use span::{Range, in_span};

use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::threads::streams::StreamSet;
use crate::{fail, failure};

/// What a trace of a GPU shows. On the CPU device the host's times are the device's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProfileMode {
    /// Shows when the GPU ran the work, as measured by a timed event on each side of it.
    Device,
    /// Shows when the host queued the work. This mode adds nothing to a stream.
    Queue,
}

impl ProfileMode {
    pub fn parse(name: &str) -> Result<ProfileMode> {
        match name {
            "device" => Ok(ProfileMode::Device),
            "queue" => Ok(ProfileMode::Queue),
            _ => fail!(Value, "the mode {name:?} is unknown; use \"device\" or \"queue\""),
        }
    }
}

/// Whether any trace is open. It is all that work reads while none is.
static ANY: AtomicBool = AtomicBool::new(false);
/// The open traces, by the id of the [`StreamSet`] that each one records.
static SESSIONS: PerProcess<Mutex<HashMap<u64, Arc<Session>>>> = PerProcess::new();

#[inline]
pub(crate) fn session(streams: &StreamSet) -> Option<Arc<Session>> {
    ANY.load(Ordering::Relaxed).then(|| lock(SESSIONS.get()).get(&streams.id).cloned()).flatten()
}

/// Starts or ends the tracing of some streams.
pub(crate) fn set_session(streams: &StreamSet, session: Option<Session>) {
    let mut sessions = lock(SESSIONS.get());
    match session {
        Some(session) => sessions.insert(streams.id, Arc::new(session)),
        None => sessions.remove(&streams.id),
    };
    ANY.store(!sessions.is_empty(), Ordering::Relaxed);
}

/// Begins a span, if the streams are being traced.
#[inline]
pub(crate) fn open(streams: &StreamSet, track: impl FnOnce() -> Track) -> Option<Entry> {
    session(streams).map(|session| session.open(track()))
}

/// Traces what `work` does on this thread.
#[inline]
pub(crate) fn on_host<T>(
    streams: &StreamSet,
    label: impl FnOnce() -> (Track, Label),
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(session) = session(streams) else { return work() };
    let (track, label) = label();
    let (entry, start) = (session.open(track), Instant::now());
    let result = work();
    entry.close(label.with_error(result.as_ref().err()), start, Instant::now());
    result
}

fn all_sessions() -> Vec<Arc<Session>> {
    let all = || lock(SESSIONS.get()).values().cloned().collect();
    ANY.load(Ordering::Relaxed).then(all).unwrap_or_default()
}

/// Writes every open trace. The exit calls it, so that a trace that was never ended is not lost.
pub(crate) fn flush_all() {
    for error in all_sessions().iter().filter_map(|session| session.flush().err()) {
        failure::print(format!("{error:#}\n"), true);
    }
}
