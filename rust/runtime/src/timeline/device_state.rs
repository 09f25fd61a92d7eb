//! The workers and streams that a device keeps for its queue operations.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::stream_pool::{StreamPool, streams_of_a_kind};
use super::workers::Workers;
use crate::backend::StreamBackend;
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::{Device, DeviceKind, Stream};

/// A large copy has threads of its own, so these are only to let small ones pass it.
const HOST_COPIES_AT_ONCE: usize = 2;
const CPU_CALLS_AT_ONCE: usize = 64;

/// A forked child finds it empty.
#[derive(Default)]
pub(crate) struct Queues(pub(super) PerProcess<State>);

pub(super) struct State {
    pub backlog: AtomicUsize,
    pub copiers: Arc<Workers>,
    pub callers: Arc<Workers>,
    pub issuer: Arc<Workers>,
    pub streams: Mutex<StreamPool>,
    idle_streams: Mutex<Vec<Arc<dyn StreamBackend>>>,
}

impl Device {
    pub(super) fn queue_state(&self) -> &State {
        self.queues().0.get_or(|| State {
            backlog: AtomicUsize::new(0),
            copiers: Workers::new(HOST_COPIES_AT_ONCE),
            callers: Workers::new(match self.kind() {
                DeviceKind::Cpu => CPU_CALLS_AT_ONCE,
                // Each parks a stream, and more would hold up the others.
                DeviceKind::Cuda => streams_of_a_kind(),
            }),
            issuer: Workers::new(1),
            streams: Mutex::default(),
            idle_streams: Mutex::default(),
        })
    }

    /// Lends `body` a stream that nothing else is using.
    pub(crate) fn with_idle_stream(&self, body: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let idle = &self.queue_state().idle_streams;
        let backend = lock(idle).pop();
        let stream = match backend {
            Some(backend) => Stream::new(self.clone(), backend),
            None => self.create_stream()?,
        };
        let result = body(&stream);
        lock(idle).push(stream.into_backend());
        result
    }
}
