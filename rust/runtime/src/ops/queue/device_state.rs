//! The workers and streams that a device keeps for its queue.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use super::own_streams::OwnStreams;
use super::shared_streams::{SharedStreams, streams_of_a_kind};
use super::workers::Workers;
use crate::threads::streams::add_exit_timeline;
use crate::threads::timeline::Timeline;
use crate::{Device, DeviceKind};

/// A large copy has threads of its own, so the second worker only lets small copies pass it.
const HOST_COPIES_AT_ONCE: usize = 2;
const CPU_CALLS_AT_ONCE: usize = 64;

/// A forked child starts with a new one.
pub(super) struct QueueState {
    /// How many operations are unfinished, the held ones included.
    pub backlog: AtomicUsize,
    /// How many operations have failed, or were skipped because a wait of theirs had failed.
    pub failed: AtomicUsize,
    /// Each operation is on this timeline from the end of its waits until its signals.
    pub active: Arc<Timeline>,
    /// Each operation is on this timeline from when it is submitted.
    pub all: Arc<Timeline>,
    pub copiers: Arc<Workers>,
    /// The one worker that issues operations to the shared streams.
    pub issuer: Arc<Workers>,
    pub shared_streams: Mutex<SharedStreams>,
    pub own_streams: Arc<OwnStreams>,
}

impl Device {
    pub(super) fn queue_state(&self) -> &QueueState {
        let make = || QueueState {
            backlog: AtomicUsize::new(0),
            failed: AtomicUsize::new(0),
            active: self.streams().add_timeline(),
            all: add_exit_timeline(),
            copiers: Workers::new(HOST_COPIES_AT_ONCE),
            issuer: Workers::new(1),
            shared_streams: Mutex::default(),
            own_streams: OwnStreams::new(match self.kind() {
                DeviceKind::Cpu => CPU_CALLS_AT_ONCE,
                // Each call parks a stream, and more parked streams would hold up the others.
                DeviceKind::Gpu => streams_of_a_kind(),
            }),
        };
        self.queue_slot()
            .get_or(|| Box::new(make()))
            .downcast_ref::<QueueState>()
            .expect("only this sets it")
    }
}
