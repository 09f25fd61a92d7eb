//! The kinds of device. What they are given is plain data that is already valid, and any thread
//! may call any method.

mod bad_index;
pub(crate) mod cpu;
mod cuda;
mod devices;
mod drivers;
pub mod gpu;
mod uri;

use std::sync::Arc;

use anyhow::Result;

pub use drivers::{DeviceInfo, Driver};

use crate::failure::Divert;
use crate::threads::streams::StreamState;
use crate::{Backed, Deadline, Transfer};

/// The makers of GPUs. A process uses the first whose driver starts.
const VENDORS: &[gpu::Vendor] = &[cuda::VENDOR];

pub(crate) trait StreamBackend {
    fn state(&self) -> &Arc<StreamState>;

    /// Queues it after all earlier work, and keeps its arrays until it ends.
    fn transfer(&self, transfer: &Backed<Transfer>, divert: Option<&Divert>) -> Result<()>;

    /// Waits for the work queued so far, but not for the background. Returns false at the deadline.
    fn wait(&self, deadline: Deadline) -> Result<bool>;
}
