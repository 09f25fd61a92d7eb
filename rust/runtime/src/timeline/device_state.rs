//! The workers and streams that a device keeps for its queue operations.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::stream_pool::{StreamPool, streams_of_a_kind};
use super::workers::Workers;
use crate::stream::Backend;
use crate::threads::lock;
use crate::{Device, DeviceKind, Stream};

/// A large copy has threads of its own, so these are only to let small ones pass it.
const HOST_COPIES_AT_ONCE: usize = 2;
const CPU_CALLS_AT_ONCE: usize = 64;

/// A forked child finds it afresh.
pub(super) struct State {
    pub backlog: AtomicUsize,
    pub copiers: Arc<Workers>,
    pub callers: Arc<Workers>,
    pub issuer: Arc<Workers>,
    pub streams: Mutex<StreamPool>,
    idle_streams: Mutex<Vec<Backend>>,
}

impl Device {
    pub(super) fn queue_state(&self) -> &State {
        let make = || State {
            backlog: AtomicUsize::new(0),
            copiers: Workers::new(HOST_COPIES_AT_ONCE),
            callers: Workers::new(match self.kind() {
                DeviceKind::Cpu => CPU_CALLS_AT_ONCE,
                // Each parks a stream, and more would hold up the others.
                DeviceKind::Gpu => streams_of_a_kind(),
            }),
            issuer: Workers::new(1),
            streams: Mutex::default(),
            idle_streams: Mutex::default(),
        };
        self.queue_slot()
            .get_or(|| Box::new(make()))
            .downcast_ref::<State>()
            .expect("only this sets it")
    }

    /// Lends `body` a stream that nothing else is using.
    pub(super) fn with_idle_stream(&self, body: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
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
